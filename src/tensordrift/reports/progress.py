"""Progress on standard error: a bar in a terminal, and a plain line now and then anywhere else."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

Advance = Callable[[int], None]  # takes the bytes done since the last call
Progress = Callable[[int], AbstractContextManager[Advance]]  # takes the total bytes

_LINE_SECONDS = 5.0


def no_progress(_total: int) -> AbstractContextManager[Advance]:
    return nullcontext(lambda _: None)


@contextmanager
def terminal_progress(total: int) -> Iterator[Advance]:
    if not total:
        yield lambda _: None
    elif sys.stderr.isatty():
        with _bar(total) as advance:
            yield advance
    else:
        yield _Lines(total).advance


@contextmanager
def _bar(total: int) -> Iterator[Advance]:
    from rich import progress
    from rich.console import Console

    parts = progress.BarColumn(), progress.DownloadColumn(), progress.TransferSpeedColumn()
    remaining = progress.TimeRemainingColumn()
    with progress.Progress("Reading", *parts, remaining, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("", total=total)
        yield lambda size: bar.advance(task, size)


class _Lines:
    def __init__(self, total: int) -> None:
        self._total, self._done = total, 0
        self._began = self._printed = time.monotonic()

    def advance(self, size: int) -> None:
        from rich.filesize import decimal

        self._done += size
        now = time.monotonic()
        if not self._done or (now - self._printed < _LINE_SECONDS and not (size and self._done == self._total)):
            return
        self._printed, rate = now, self._done / (now - self._began)
        left = f", {(self._total - self._done) / rate:.0f} s left"
        print(f"Read {decimal(self._done)} of {decimal(self._total)}, {decimal(int(rate))}/s{left}", file=sys.stderr)
