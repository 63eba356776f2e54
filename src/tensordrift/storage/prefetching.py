"""Requesting the bytes that the next items of a loop will read: from S3, or from a disk."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import TypeVar

from tensordrift.storage import disks
from tensordrift.storage.blocks import HEAD, REQUESTS
from tensordrift.storage.records import Extent
from tensordrift.storage.runs import held_sources, is_remote
from tensordrift.storage.sources import Sources

T = TypeVar("T")
Extents = Callable[[T], Iterable[Extent]]

_AHEAD_ITEMS, _AHEAD_BYTES = 4 * REQUESTS, 48 << 20
_MOST_REQUESTED = 4 << 20  # of one extent: only a part of a longer one may be wanted, and blocks follow a reader


def ahead(items: Iterable[T], extents: Extents[T]) -> Iterator[T]:
    """Yield the items, with requests under way for the bytes that the next ones will read."""
    if held := held_sources():
        return _behind(items, extents, partial(_request, held), _AHEAD_BYTES)
    return _of_local_files(iter(items), extents)


def head(path: str) -> list[Extent]:
    """Return the extent of a file's header, for `ahead`."""
    return [(path, 0, HEAD)]


def _of_local_files(items: Iterator[T], extents: Extents[T]) -> Iterator[T]:
    """Requests for cached files would only cost time, so they begin when an item has had to wait for the disk."""
    before = disks.blocks_read()
    for item in items:
        if disks.blocks_read() == before:
            yield item
            continue
        beside = ThreadPoolExecutor(1)
        try:
            yield from _behind(chain([item], items), extents, partial(disks.request, beside), disks.MOST_FETCHED)
        finally:
            beside.shutdown(wait=False, cancel_futures=True)


def _behind(items: Iterable[T], extents: Extents[T], request: Callable[[str, int, int], int], most: int) -> Iterator[T]:
    """Yield each item once those that follow it have been requested, up to `most` bytes."""
    waiting, size = deque[tuple[T, int]](), 0
    for item in items:
        waiting.append((item, sum(request(*extent) for extent in extents(item))))
        size += waiting[-1][1]
        while len(waiting) > _AHEAD_ITEMS or size > most:
            size -= waiting[0][1]
            yield waiting.popleft()[0]
    yield from (item for item, _ in waiting)


def _request(held: Sources, path: str, start: int, count: int) -> int:
    with suppress(OSError):  # reading it will report that
        if is_remote(path) and count <= _MOST_REQUESTED and is_remote((place := held.place(path)).holder):
            return held.blocks.request(place.holder, place.version, place.start + start, min(count, place.size - start))
    return 0
