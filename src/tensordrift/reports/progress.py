"""Progress on standard error: a bar in a terminal, and a plain line now and then anywhere else."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext

Advance = Callable[[int], None]  # takes the work done since the last call
Progress = Callable[[str, int], AbstractContextManager[Advance]]  # takes what is being done, and all its work

READING = "Reading tensors"
_LINE_SECONDS = 5.0
_QUIET_SECONDS = 0.5  # a shorter stage shows nothing


def no_progress(_what: str, _total: int) -> AbstractContextManager[Advance]:
    return nullcontext(lambda _: None)


@contextmanager
def terminal_progress(what: str, total: int) -> Iterator[Advance]:
    with ExitStack() as stack:
        began, done, shown = time.monotonic(), 0, None

        def advance(size: int) -> None:
            nonlocal done, shown
            done += size
            if not shown and done < total and time.monotonic() - began >= _QUIET_SECONDS:
                shown = stack.enter_context(_bar(what, total)) if sys.stderr.isatty() else _lines(what, total, began)
            if shown:
                shown(done)

        yield advance


@contextmanager
def _bar(what: str, total: int) -> Iterator[Callable[[int], None]]:
    from rich import progress
    from rich.console import Console

    parts = progress.BarColumn(), progress.TaskProgressColumn(), progress.TimeRemainingColumn()
    with progress.Progress(what, *parts, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("", total=total)
        yield lambda done: bar.update(task, completed=done)


def _lines(what: str, total: int, began: float) -> Callable[[int], None]:
    printed = began

    def show(done: int) -> None:
        nonlocal printed
        if (now := time.monotonic()) - printed >= _LINE_SECONDS:
            printed = now
            print(f"{what}: {100 * done // total}% after {now - began:.0f} s", file=sys.stderr)

    return show
