"""Bringing local files into the page cache ahead of their reader, so that it computes while the disk works."""

import os
import resource
from concurrent.futures import Executor
from contextlib import suppress

MOST_FETCHED = 256 << 20  # bytes ahead of the reader
_ADVISED = 128 << 10  # Linux takes advice for no more than the disk's read-ahead, and this is its default


def blocks_read() -> int:
    """Return how much this process has read that was not in the page cache; 0 where nothing can be fetched ahead."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_inblock if hasattr(os, "posix_fadvise") else 0


def request(beside: Executor, path: str, start: int, count: int) -> int:
    """Return how many of these bytes are now on their way into the page cache."""
    if count <= _ADVISED:
        _fetch(path, start, count)
    else:
        beside.submit(_fetch, path, start, count := min(count, MOST_FETCHED))
    return count


def _fetch(path: str, start: int, count: int) -> None:
    """Ask for a few bytes and return at once; or wait for many, which are sent nowhere and so are not copied."""
    with suppress(OSError, ValueError, OverflowError):  # reading it will report that
        source = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            if count <= _ADVISED:
                os.posix_fadvise(source, start, count, os.POSIX_FADV_WILLNEED)
                return
            with open(os.devnull, "wb", buffering=0) as nowhere:
                os.sendfile(nowhere.fileno(), source, start, count)
        finally:
            os.close(source)
