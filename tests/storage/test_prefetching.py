"""Local files that are not in the page cache are fetched ahead of their reader."""

import ctypes
import mmap
import os
import time

import numpy as np
import pytest

from tensordrift import storage
from tensordrift.storage import disks

pytestmark = pytest.mark.skipif(not hasattr(os, "posix_fadvise"), reason="needs Linux")


def evict(path):
    with path.open("rb") as file:
        os.fdatasync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def is_cached(path):
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped:
        pages = np.zeros(len(mapped) // mmap.PAGESIZE, np.uint8)
        start = ctypes.c_void_p(np.frombuffer(mapped, np.uint8).ctypes.data)
        assert ctypes.CDLL(None).mincore(start, ctypes.c_size_t(len(mapped)), ctypes.c_void_p(pages.ctypes.data)) == 0
    return bool((pages & 1).all())


def cold_files(folder, size):
    paths = [folder / f"{number}.bin" for number in range(5)]
    for path in paths:
        path.write_bytes(os.urandom(size))
        evict(path)
    before = disks.blocks_read()
    paths.pop().read_bytes()
    if disks.blocks_read() == before or any(map(is_cached, paths)):
        pytest.skip("this file system keeps its files in memory")
    return paths


@pytest.mark.parametrize("size", [1 << 16, 1 << 22])
def test_after_one_cold_file_the_next_are_fetched_unread(tmp_path, size):
    paths = cold_files(tmp_path, size)
    items = storage.ahead(paths, lambda path: [(str(path), 0, size)])
    next(items).read_bytes()
    assert next(items) == paths[1]
    deadline = time.monotonic() + 60
    while not is_cached(paths[-1]) and time.monotonic() < deadline:
        time.sleep(0.01)
    assert is_cached(paths[-1])
    assert list(items) == paths[2:]


def test_what_cannot_be_fetched_is_left_to_the_reader(tmp_path):
    first, *_ = cold_files(tmp_path, 1 << 16)
    os.mkfifo(tmp_path / "pipe")
    others = [tmp_path / "pipe", tmp_path / "missing", tmp_path, tmp_path / "nul\0", first]
    items = storage.ahead([first, *others], lambda path: [(str(path), n, n) for n in (1, 1 << 20, 1 << 70)])
    next(items).read_bytes()
    assert list(items) == others
