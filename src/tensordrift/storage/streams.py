"""Bytes that are read by ranges, as a file."""

import io
from collections.abc import Callable
from typing import Any, BinaryIO


def as_file(read: Callable[[int, int], Any], size: int) -> BinaryIO:
    """Return a file of `size` bytes. `read` takes a position and a count that lie inside it."""
    return io.BufferedReader(_Stream(read, size))


class _Stream(io.RawIOBase):
    def __init__(self, read: Callable[[int, int], Any], size: int) -> None:
        self._read, self._size, self._at = read, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = max(offset + (0, self._at, self._size)[whence], 0)
        return self._at

    def readinto(self, buffer: Any) -> int:
        content = self._next(len(buffer))
        buffer[: len(content)] = content
        return len(content)

    def readall(self) -> bytes:
        return bytes(self._next(self._size))

    def _next(self, most: int) -> Any:
        count = max(min(most, self._size - self._at), 0)
        content = self._read(self._at, count) if count else b""
        self._at += count
        return content
