"""Worker processes. Each slot is an executor of one worker, so a death fails only the call that it was serving."""

import contextvars
import math
import multiprocessing
import os
import queue
import signal
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, CancelledError, Future, ThreadPoolExecutor
from contextlib import contextmanager
from importlib import import_module
from typing import Any, TypeVar

from loky import ProcessPoolExecutor, process_executor

from tensordrift import startup, storage
from tensordrift.errors import WorkerLostError
from tensordrift.metrics import native

T = TypeVar("T")
Start = Callable[..., Future[Any]]

# Workers do no linear algebra, and BLAS would start a thread a core in each.
_ENVIRONMENT = {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}
_SPARES: list[ProcessPoolExecutor] = []


class Pool(ABC):
    """Where a run's work is done: in processes of its own, or on a cluster."""

    def __init__(self, count: int, timeout: float) -> None:
        self._count, self._timeout = count, timeout

    @abstractmethod
    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        """Return the function's result, from the next free worker. Raises WorkerLostError if that worker is lost."""

    @abstractmethod
    def close(self) -> None:
        """Stop the workers. Calls that are under way, and any later ones, raise CancelledError."""

    @contextmanager
    def threads(self) -> Iterator[Start]:
        """Yield a function that starts calls in threads, as many at a time as there are workers.

        Each runs in a copy of the caller's context, where Prefect keeps its flow run. A failure ends all workers.
        """
        with ThreadPoolExecutor(max(self._count, 1)) as pool:
            try:
                yield lambda function, *arguments: pool.submit(contextvars.copy_context().run, function, *arguments)
            except BaseException:
                pool.shutdown(wait=False, cancel_futures=True)
                self.close()
                raise


class Workers(Pool):
    """Up to `count` processes, started when first needed. With 0, calls run in the calling thread."""

    def __init__(self, count: int, timeout: float, preload: str) -> None:
        super().__init__(count, timeout)
        self._preload = preload  # a module, which each worker imports before it is given work
        self._idle: queue.LifoQueue[ProcessPoolExecutor | None] = queue.LifoQueue()
        self._alive: set[ProcessPoolExecutor] = set()
        self._lock = threading.Lock()
        self._closed = False
        for _ in range(count):
            self._idle.put(None)

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        if not self._count:
            return function(*arguments)
        slot = self._idle.get()
        try:
            slot = slot or self._start()
            future: Future[T] = slot.submit(storage.carried(function), *arguments)
            try:
                future.exception(self._timeout)
            except TimeoutError as error:
                raise BrokenExecutor(f"took more than {self._timeout:g} s") from error
            return future.result()
        except RuntimeError as error:
            if self._closed:
                raise CancelledError from error
            if not isinstance(error, BrokenExecutor):
                raise
            self._stop(slot)
            slot = None
            raise WorkerLostError("the worker " + (str(error) if type(error) is BrokenExecutor else "died")) from error
        finally:
            self._idle.put(slot)

    def warm_up(self) -> None:
        """Start workers now, side by side, and not each when it is first needed: all if they can be forked, or two."""
        fork = startup.may_fork()
        slots = [self._idle.get() or self._start(fork) for _ in range(self._count if fork else min(self._count, 2))]
        for slot in reversed(slots):
            self._idle.put(slot)

    def close(self) -> None:
        with self._lock:
            self._closed = True
        for slot in list(self._alive):
            self._stop(slot)

    def _start(self, fork: bool = False) -> ProcessPoolExecutor:
        with self._lock:
            if self._closed:
                raise CancelledError
            slot = _SPARES.pop() if _SPARES else _new_slot(fork, self._preload)
            self._alive.add(slot)
            return slot

    def _stop(self, slot: ProcessPoolExecutor) -> None:
        slot.shutdown(wait=True, kill_workers=True)
        self._alive.discard(slot)


@contextmanager
def spares(count: int, preload: str) -> Iterator[None]:
    """Fork workers ahead of a flow, whose threads would forbid it. The next run takes them over."""
    _SPARES.extend(_new_slot(True, preload) for _ in range(count * startup.may_fork()))
    for slot in _SPARES:
        slot.submit(_load_kernel)  # they have nothing else to do while Prefect is imported
    try:
        yield
    finally:
        while _SPARES:
            _SPARES.pop().shutdown(wait=True, kill_workers=True)


def _new_slot(fork: bool, preload: str) -> ProcessPoolExecutor:
    """Return an executor of one worker. A forked worker has nothing to import, and is ready at once."""
    if fork:
        import_module(preload)
    context = multiprocessing.get_context("fork") if fork else None
    slot = ProcessPoolExecutor(
        1, context=context, initializer=_prepare, initargs=(os.getpid(), preload), env=_ENVIRONMENT
    )
    slot.submit(int)  # an executor starts its process with its first call
    return slot


def _prepare(parent: int, preload: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_exit_with, args=(parent,), daemon=True).start()
    process_executor._MAX_MEMORY_LEAK_SIZE = math.inf  # a large plan is no leak, and loky would restart us for it
    startup.tune_collector()
    startup.keep_freed_memory()
    startup.spare_pandas()
    import_module(preload)


def _load_kernel() -> None:
    native.entry("fast")


def _exit_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)
