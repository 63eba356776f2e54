"""ZIP archives, as torch.save and numpy.savez write them."""

import errno
import os
import struct
import zipfile
from typing import BinaryIO

from tensordrift.errors import UnreadableError
from tensordrift.tensors.checked import CheckedRegion
from tensordrift.tensors.deflated import DeflatedRegion
from tensordrift.tensors.regions import FileRegion, Region

MAGIC = b"PK\x03\x04"
MAX_INFLATED = 256 << 20  # of a member that is read whole; tensors are read in chunks
_DEFLATES_BY = 1032  # at best
_LOCAL_HEADER = struct.Struct("<4s22xHH")  # magic, then the lengths of the name and of the extra field


class Archive:
    """The members of an archive that begins `start` bytes into the file at `path`. `file` holds just the archive.

    A compressed member is always held against its checksum, and a stored one if `checked`.
    """

    def __init__(self, file: BinaryIO, path: str, start: int = 0, *, checked: bool = False) -> None:
        self._file, self._path, self._start, self._checked = file, path, start, checked
        try:
            self._members = {member.filename: member for member in zipfile.ZipFile(file).infolist()}
        except (zipfile.BadZipFile, ValueError, NotImplementedError, struct.error) as error:
            if isinstance(cause := error.__context__, OSError) and cause.errno == errno.EIO:  # no damage
                raise cause from None
            raise UnreadableError(
                f"{path}: the file is cut short or damaged: its ZIP directory cannot be read. Dump or copy it again."
            ) from error
        self.names = list(self._members)

    def region(self, name: str) -> Region:
        member = self._members.get(name)
        if member is None:
            raise UnreadableError(f"{self._path}: the archive is damaged: it lacks the member {name!r}")
        deflated = member.compress_type == zipfile.ZIP_DEFLATED
        if member.flag_bits & 1 or not (deflated or member.compress_type == zipfile.ZIP_STORED):
            raise UnreadableError(f"{self._path}: the member {name!r} is encrypted, or not compressed by deflate")
        # The local header pads the data, so its lengths differ from the directory's.
        self._file.seek(min(max(member.header_offset, 0), 1 << 40), os.SEEK_SET)
        header = self._file.read(_LOCAL_HEADER.size)
        if member.header_offset < 0 or len(header) < _LOCAL_HEADER.size or not header.startswith(MAGIC):
            raise UnreadableError(f"{self._path}: the archive is damaged: the member {name!r} is not where it says")
        _, name_length, extra_length = _LOCAL_HEADER.unpack(header)
        data = member.header_offset + _LOCAL_HEADER.size + name_length + extra_length
        size = member.compress_size if deflated else member.file_size
        if data + size > self._file.seek(0, os.SEEK_END) or member.file_size > size * _DEFLATES_BY:
            raise UnreadableError(f"{self._path}: the archive is damaged: the member {name!r} runs past its end")
        region = FileRegion(self._path, self._start + data, size)
        if deflated:
            return DeflatedRegion(region, name, member.file_size, member.CRC)
        # torch.save writes 0 where it was told to compute no checksums.
        return CheckedRegion(region, name, member.CRC) if self._checked and member.CRC else region

    def read(self, name: str) -> bytes:
        region = self.region(name)
        if type(region) is DeflatedRegion and region.size > MAX_INFLATED:
            raise UnreadableError(f"{self._path}: the member {name!r} inflates to over {MAX_INFLATED >> 20} MB")
        return region.read(0, region.size).tobytes()
