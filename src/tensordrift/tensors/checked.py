"""A stored member of a ZIP archive, as a region that is held against its checksum."""

import zlib
from dataclasses import dataclass
from functools import cached_property

from tensordrift.errors import UnreadableError
from tensordrift.tensors.regions import Bytes, FileRegion

_STEP = 1 << 22
_HEADER = 1 << 16  # a reader that begins this far in has only passed over a header


@dataclass
class _Sum:
    position: int = 0
    crc: int = 0

    def add(self, content: Bytes) -> None:
        self.position, self.crc = self.position + len(content), zlib.crc32(content.data, self.crc)


@dataclass(frozen=True)
class CheckedRegion:
    """Bytes that are read in order are summed on their way. The reader of the last byte reads what it has not seen."""

    stored: FileRegion
    member: str
    crc: int

    @property
    def path(self) -> str:
        return self.stored.path

    @property
    def size(self) -> int:
        return self.stored.size

    def read(self, offset: int, count: int, *, sparse: bool = False) -> Bytes:
        content, seen = self.stored.read(offset, count, sparse=sparse), self._seen
        if offset + count == self.size or offset <= _HEADER:
            while seen.position < offset:
                seen.add(self.stored.read(seen.position, min(offset - seen.position, _STEP)))
        if offset <= seen.position:
            seen.add(content[seen.position - offset :])
        if seen.position == self.size and seen.crc != self.crc:
            raise UnreadableError(
                f"{self.path}: the member {self.member} is damaged (its checksum is wrong). Dump or copy it again."
            )
        return content

    @cached_property
    def _seen(self) -> _Sum:
        return _Sum()

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in self.__dict__.items() if name != "_seen"}
