"""A compressed member of a ZIP archive, as a region."""

import zlib
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tensordrift.errors import UnreadableError
from tensordrift.tensors.regions import Bytes, Region

_PACKED_STEP = 1 << 18
_INFLATED_STEP = 1 << 22
_WORTH_KEEPING = 1 << 14  # a header is cheap to inflate again, and an archive may have thousands


class _Stream:
    def __init__(self) -> None:
        self.inflater, self.taken, self.position, self.crc = zlib.decompressobj(-zlib.MAX_WBITS), 0, 0, 0


@dataclass(frozen=True)
class DeflatedRegion:
    """Reading on is cheap; going back inflates it again from its start. No file stays open."""

    packed: Region
    member: str
    size: int
    crc: int

    @property
    def path(self) -> str:
        return self.packed.path

    def read(self, offset: int, count: int, *, sparse: bool = False) -> Bytes:
        stream = self._kept.pop() if self._kept else _Stream()
        if stream.position > offset:
            stream = _Stream()
        while stream.position < offset:
            self._inflate(stream, offset)
        pieces = []
        while stream.position < offset + count:
            pieces.append(self._inflate(stream, offset + count))
        if stream.position == self.size and stream.crc != self.crc:
            raise self._damaged("its checksum is wrong")
        if _WORTH_KEEPING < stream.position < self.size:
            self._kept.append(stream)
        return np.frombuffer(b"".join(pieces), np.uint8)

    def _inflate(self, stream: _Stream, stop: int) -> bytes:
        """Some more bytes, and none past `stop`."""
        wanted = min(stop - stream.position, _INFLATED_STEP)
        packed = self.packed.read(stream.taken, min(self.packed.size - stream.taken, wanted + 1024, _PACKED_STEP))
        try:
            piece = b"" if stream.inflater.eof else stream.inflater.decompress(packed.data, wanted)
        except zlib.error as error:
            raise self._damaged(str(error)) from error
        if not piece and (stream.inflater.eof or not len(packed)):
            raise self._damaged(f"it ends after {stream.position:,} bytes of {self.size:,}")
        stream.taken += len(packed) - len(stream.inflater.unconsumed_tail)
        stream.position += len(piece)
        stream.crc = zlib.crc32(piece, stream.crc)
        return piece

    def _damaged(self, cause: str) -> UnreadableError:
        return UnreadableError(f"{self.path}: the member {self.member} is damaged ({cause}). Dump or copy it again.")

    @cached_property
    def _kept(self) -> list[_Stream]:
        return []

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in self.__dict__.items() if name != "_kept"}
