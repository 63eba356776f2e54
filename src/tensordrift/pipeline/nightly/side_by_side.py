"""Jobs in threads of their own. Commands overlap; comparisons take turns, as each uses the whole machine."""

import contextvars
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import TypeVar

from tensordrift.pipeline.run import Run

T = TypeVar("T")


@dataclass
class _Stops:
    """How to stop what the threads are waiting for, since Ctrl-C reaches only the main one."""

    functions: list[Callable[[], None]] = field(default_factory=list)
    is_interrupted: bool = False


_STOPS: contextvars.ContextVar[_Stops] = contextvars.ContextVar("stops")
_COMPARING = threading.Lock()


def each(run_job: Callable[[str], T], names: Sequence[str], limit: int) -> list[T]:
    """Return the result of each job, with up to `limit` of them under way at a time."""
    if min(limit, len(names)) == 1:
        return [run_job(name) for name in names]
    _STOPS.set(stops := _Stops())
    with ThreadPoolExecutor(limit) as pool:
        try:
            futures = [pool.submit(contextvars.copy_context().run, run_job, name) for name in names]
            return [future.result() for future in futures]
        except BaseException:
            pool.shutdown(wait=False, cancel_futures=True)
            stops.is_interrupted = True
            for stop in list(stops.functions):
                stop()
            raise
        finally:
            _STOPS.set(_Stops())


@contextmanager
def stoppable(stop: Callable[[], None]) -> Iterator[None]:
    """Have `stop` called if the main thread is interrupted meanwhile. This thread then gets a KeyboardInterrupt too."""
    stops = _STOPS.get(_Stops())
    stops.functions.append(stop)
    try:
        if stops.is_interrupted:
            raise KeyboardInterrupt
        yield
    finally:
        stops.functions.remove(stop)
        if stops.is_interrupted:
            raise KeyboardInterrupt


@contextmanager
def in_turn(opening: AbstractContextManager[Run]) -> Iterator[Run]:
    """Yield the run, once no other job is comparing."""
    with _COMPARING, opening as run, stoppable(run.workers.close):
        yield run
