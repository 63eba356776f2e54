"""ZIP archives, as torch.save and numpy.savez write them."""

import os
import struct
import zipfile
from typing import BinaryIO

from tensordrift.errors import UnreadableError
from tensordrift.tensors.regions import CompressedRegion, FileRegion, Region

MAGIC = b"PK\x03\x04"
_LOCAL_HEADER = struct.Struct("<4s22xHH")  # magic, then the lengths of the name and of the extra field


class Archive:
    """The members of an archive that begins `start` bytes into the file at `path`. `file` holds just the archive."""

    def __init__(self, file: BinaryIO, path: str, start: int = 0) -> None:
        self._file, self._path, self._start = file, path, start
        try:
            self._members = {member.filename: member for member in zipfile.ZipFile(file).infolist()}
        except (zipfile.BadZipFile, ValueError, NotImplementedError, struct.error) as error:
            raise UnreadableError(
                f"{path}: the file is cut short or damaged: its ZIP directory cannot be read. Dump or copy it again."
            ) from error
        self.names = list(self._members)

    def region(self, name: str) -> Region:
        member = self._members.get(name)
        if member is None:
            raise UnreadableError(f"{self._path}: the archive is damaged: it lacks the member {name!r}")
        if member.compress_type != zipfile.ZIP_STORED:
            return CompressedRegion(self._path, name, member.file_size)
        # The local header pads the data, so its lengths differ from the directory's.
        self._file.seek(min(max(member.header_offset, 0), 1 << 40), os.SEEK_SET)
        header = self._file.read(_LOCAL_HEADER.size)
        if member.header_offset < 0 or len(header) < _LOCAL_HEADER.size or not header.startswith(MAGIC):
            raise UnreadableError(f"{self._path}: the archive is damaged: the member {name!r} is not where it says")
        _, name_length, extra_length = _LOCAL_HEADER.unpack(header)
        data = member.header_offset + _LOCAL_HEADER.size + name_length + extra_length
        if data + member.file_size > self._file.seek(0, os.SEEK_END):
            raise UnreadableError(f"{self._path}: the archive is damaged: the member {name!r} runs past its end")
        return FileRegion(self._path, self._start + data, member.file_size)

    def read(self, name: str) -> bytes:
        region = self.region(name)
        return region.read(0, region.size).tobytes()
