"""A region as a file of its own, for an archive that lies inside another file."""

import io
from typing import Any, BinaryIO

from tensordrift.tensors.regions import Region


def as_file(region: Region) -> BinaryIO:
    return io.BufferedReader(_Stream(region))


class _Stream(io.RawIOBase):
    def __init__(self, content: Region) -> None:
        self._content, self._at = content, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = max(offset + (0, self._at, self._content.size)[whence], 0)
        return self._at

    def readinto(self, buffer: Any) -> int:
        count = max(min(len(buffer), self._content.size - self._at), 0)
        buffer[:count] = self._content.read(self._at, count).data if count else b""
        self._at += count
        return count
