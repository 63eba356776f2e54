"""Objects in S3, read in blocks: many requests are under way at once, and the latest blocks stay in memory."""

import threading
import time
from collections import OrderedDict
from concurrent.futures import Future, ThreadPoolExecutor

from tensordrift.errors import InputError
from tensordrift.storage import s3
from tensordrift.storage.records import Stat

REQUESTS = 64  # under way, in one process
HEAD = 64 << 10  # an object's first block is short, as planning reads only headers
_BLOCK = 1 << 20
_KEPT_BYTES = 128 << 20
_AHEAD = 16  # blocks, of an object that is read in order
_OVERHEAD = 4 << 10  # bytes of memory, of a block's future
_PATIENCE_SECONDS = 300  # of waiting for requests that fail


class Blocks:
    def __init__(self) -> None:
        self._kept: OrderedDict[tuple[str, int], tuple[Future[bytes], int]] = OrderedDict()
        self._bytes, self._wasted_seconds = 0, 0.0
        self._streaks: OrderedDict[tuple[str, int], int] = OrderedDict()  # how many blocks in a row led up to one
        self._lock = threading.Lock()
        self._threads = ThreadPoolExecutor(REQUESTS, "s3")

    def read(self, url: str, version: Stat, start: int, count: int) -> bytes:
        """Return bytes that lie inside the object. If it is no longer that version, raise."""
        pieces, numbers = [], _numbers(start, count)
        for number in numbers:
            block, first = self._block(url, version, number), _start(number)
            if version.size > HEAD and (url, number) not in self._streaks:
                self._read_ahead(url, version, number, numbers.stop)
            pieces.append(memoryview(self._result(block, url, number))[max(start - first, 0) : start + count - first])
        return b"".join(pieces)

    def request(self, url: str, version: Stat, start: int, count: int) -> int:
        """Begin to fetch bytes that will soon be read. Return how many more bytes are held for that."""
        numbers = _numbers(start, count)
        added = sum(_size(version, number) for number in numbers if (url, number) not in self._kept)
        for number in numbers:
            self._block(url, version, number)
        return added

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _read_ahead(self, url: str, version: Stat, number: int, stop: int) -> None:
        """Request the rest of this read; and the further beyond it, the longer the reader has gone on in order."""
        with self._lock:
            streak = self._streaks[url, number] = self._streaks.get((url, number - 1), -1) + 1
            if len(self._streaks) > _KEPT_BYTES // _BLOCK:
                self._streaks.popitem(last=False)
        ahead = min(max(stop - number - 1, 2 * (streak - 1)), _AHEAD)
        for later in range(number + 1, min(number + 1 + ahead, _numbers(0, version.size).stop)):
            self._block(url, version, later)

    def _block(self, url: str, version: Stat, number: int) -> Future[bytes]:
        with self._lock:
            if found := self._kept.get((url, number)):
                self._kept.move_to_end((url, number))
                return found[0]
            size = _size(version, number)
            block = self._threads.submit(s3.read_range, url, _start(number), size, version.etag)
            self._kept[url, number] = block, size + _OVERHEAD
            self._bytes += size + _OVERHEAD
            while self._bytes > _KEPT_BYTES:
                self._bytes -= self._kept.popitem(last=False)[1][1]
            return block

    def _result(self, block: Future[bytes], url: str, number: int) -> bytes:
        began = time.monotonic()
        try:
            return block.result()
        except OSError as error:
            with self._lock:  # so that the next attempt asks again
                self._bytes -= self._kept.pop((url, number), (None, 0))[1]
                self._wasted_seconds += time.monotonic() - began
            if self._wasted_seconds > _PATIENCE_SECONDS:
                raise InputError(
                    f"Requests to S3 keep failing, such as for {url}: {error.strerror}. "
                    "Run again when it is well: what was measured is kept."
                ) from error
            raise


def _numbers(start: int, count: int) -> range:
    first, last = (0 if at < HEAD else at // _BLOCK + 1 for at in (start, start + count - 1))
    return range(first, last + 1 if count > 0 else first)


def _start(number: int) -> int:
    return number and max((number - 1) * _BLOCK, HEAD)


def _size(version: Stat, number: int) -> int:
    return min(_start(number + 1), version.size) - _start(number)
