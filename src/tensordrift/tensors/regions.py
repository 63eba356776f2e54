"""Regions: runs of bytes in a file or in memory."""

import mmap
import os
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from tensordrift import storage
from tensordrift.errors import UnreadableError
from tensordrift.files import RandomAccess, open_descriptor

Bytes = NDArray[np.uint8]


class Region(Protocol):
    @property
    def path(self) -> str: ...

    @property
    def size(self) -> int: ...

    def read(self, offset: int, count: int, *, sparse: bool = False) -> Bytes:
        """`count` bytes from `offset`. `sparse` says that the caller will look at only a few of them."""


@dataclass(frozen=True)  # with slots it would take five times as long to pickle
class FileRegion:
    path: str
    start: int
    size: int

    def read(self, offset: int, count: int, *, sparse: bool = False) -> Bytes:
        if storage.source_of(self.path):
            file = RandomAccess(self.path)
            if file.size < self.start + offset + count:
                raise cut_short(self.path, file.size, self.start + self.size)
            return np.frombuffer(file.read(self.start + offset, count), np.uint8)
        descriptor, _ = open_descriptor(self.path)
        try:
            return (self._map if sparse else self._copy)(descriptor, self.start + offset, count)
        finally:
            os.close(descriptor)

    def _copy(self, descriptor: int, position: int, count: int) -> Bytes:
        content = np.empty(count, np.uint8)
        filled = 0
        while filled < count:
            got = os.preadv(descriptor, [(content[filled:] if filled else content).data], position + filled)
            if not got:
                raise self._cut(descriptor)
            filled += got
        return content

    def _map(self, descriptor: int, position: int, count: int) -> Bytes:
        if os.fstat(descriptor).st_size < position + count:
            raise self._cut(descriptor)
        slack = position % mmap.ALLOCATIONGRANULARITY
        mapped = mmap.mmap(descriptor, slack + count, access=mmap.ACCESS_READ, offset=position - slack)
        return np.frombuffer(mapped, np.uint8, count, slack)

    def _cut(self, descriptor: int) -> UnreadableError:
        return cut_short(self.path, os.fstat(descriptor).st_size, self.start + self.size)


@dataclass(frozen=True)
class MemoryRegion:
    path: str  # where the bytes came from
    content: bytes

    @property
    def size(self) -> int:
        return len(self.content)

    def read(self, offset: int, count: int, *, sparse: bool = False) -> Bytes:
        return np.frombuffer(self.content, np.uint8, count, offset)


def whole_file(path: str) -> FileRegion:
    with RandomAccess(path) as file:
        return FileRegion(path, 0, file.size)


def cut_short(path: str, size: int, needed: int) -> UnreadableError:
    return UnreadableError(
        f"{path}: the file is cut short: it has {size:,} bytes of {needed:,}. Dump or copy it again."
    )
