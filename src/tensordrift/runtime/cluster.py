"""The workers of a Dask cluster, in place of our own. They share our file system, so calls pass the same paths.

A call is tied to one worker. Dask would otherwise move it when that worker dies, in silence and to the next victim;
this way the loss is raised, and is retried as any other.
"""

import logging
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypeVar

from tensordrift import startup, storage
from tensordrift.errors import InputError, WorkerLostError
from tensordrift.formats.folders import walk
from tensordrift.runtime.budget import WORKER_BYTES, Budget
from tensordrift.runtime.workers import Pool
from tensordrift.stamps import Stamp

T = TypeVar("T")

_CONNECT_SECONDS = 10
_RETURN_SECONDS = 60.0  # for a nanny to restart the last worker
_POLL_SECONDS = 0.25


class Cluster(Pool):
    """A worker gets one call at a time, whatever its threads: readers keep state that threads cannot share."""

    def __init__(self, address: str, timeout: float, scratch: Path, dumps: Sequence[str]) -> None:
        self._address, self._scratch = address, scratch
        self._first_files = {path: _first_file(path) for path in dumps}
        self._busy: set[str] = set()
        self._hung: set[str] = set()  # Dask cannot stop a call, so one that takes too long keeps its worker
        self._vetted: set[str] = set()
        self._lock = threading.Lock()
        self._closed = False
        self._client = _connect(address)
        with self._scheduler():
            workers = self._client.scheduler_info(n_workers=-1)["workers"].values()
        if not workers:
            self.close()
            raise InputError(f"The Dask scheduler at {address} has no workers. Start some with `dask worker`.")
        super().__init__(len(workers), timeout)
        self.budget = Budget(len(workers), sum((worker["memory_limit"] or 4 * WORKER_BYTES) // 2 for worker in workers))

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        worker = self._claim()
        try:
            if worker not in self._vetted:
                self._vet(worker)
            return self._run(worker, storage.carried(function), *arguments)
        finally:
            self._busy.discard(worker)

    def close(self) -> None:
        self._closed = True
        self._client.close()

    def _claim(self) -> str:
        deadline = time.monotonic() + _RETURN_SECONDS
        while True:
            alive = self._alive() - self._hung
            with self._lock:
                if free := alive - self._busy:
                    self._busy.add(worker := min(free))
                    return worker
            if alive:
                deadline = time.monotonic() + _RETURN_SECONDS
            elif time.monotonic() > deadline:
                raise InputError(f"The Dask scheduler at {self._address} has no working worker left. See their logs.")
            time.sleep(_POLL_SECONDS)

    def _run(self, worker: str, function: Callable[..., T], *arguments: Any) -> T:
        deadline = time.monotonic() + self._timeout
        with self._scheduler():
            future = self._client.submit(_outcome, function, *arguments, workers=[worker], pure=False)
        try:
            while (outcome := self._await(future)) is None:
                if worker not in self._alive():
                    raise WorkerLostError(f"the worker {worker} died")
                if time.monotonic() > deadline:
                    self._hung.add(worker)
                    raise WorkerLostError(f"the worker {worker} took more than {self._timeout:g} s")
        finally:
            future.release()
        result: T = outcome[0]
        if outcome[1] is not None:
            raise outcome[1]
        return result

    def _await(self, future: Any) -> tuple[Any, Exception | None] | None:
        from distributed import KilledWorker

        with self._scheduler(), suppress(TimeoutError, KilledWorker):
            outcome: tuple[Any, Exception | None] = future.result(_POLL_SECONDS)
            return outcome
        return None

    def _alive(self) -> set[str]:
        with self._scheduler():
            return set(self._client.nthreads())

    def _vet(self, worker: str) -> None:
        """Raise unless the worker sees our files. One with no mount would report them all as missing."""
        release, can_write, first_files = self._run(worker, _inspect, self._scratch, list(self._first_files))
        if release != version("tensordrift"):
            raise InputError(f"The Dask worker {worker} has tensordrift {release}. Install {version('tensordrift')}.")
        causes = [
            f"cannot see {path}" if theirs is None else f"sees other files in {path} than we do"
            for (path, ours), theirs in zip(self._first_files.items(), first_files, strict=True)
            if theirs != ours
        ]
        if causes or not can_write:
            raise InputError(
                f"The Dask worker {worker} {causes[0] if causes else f'cannot see or write to {self._scratch}'}. "
                "The dumps and the store must lie on a file system that every worker mounts at the same path."
            )
        self._vetted.add(worker)

    @contextmanager
    def _scheduler(self) -> Iterator[None]:
        """Turn an error of the client into a message. What a call itself raises comes back as a value."""
        try:
            yield
        except Exception as error:
            if self._closed:
                raise CancelledError from error
            raise InputError(
                f"The Dask cluster at {self._address} failed: {error!r}. Check that its scheduler is running, "
                "and that it and the workers have tensordrift installed."
            ) from error


def _connect(address: str) -> Any:
    try:
        from distributed import Client
    except ImportError as error:
        raise InputError("--dask needs Dask. In tensordrift's folder, run: pip install '.[dask]'") from error
    logging.getLogger("distributed.client").disabled = True  # it prints tracebacks of what we report in a line
    try:
        return Client(address, timeout=_CONNECT_SECONDS, set_as_default=False, name="tensordrift")
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"No Dask scheduler answers at {address}: {error}. Give one as tcp://HOST:8786.") from error


def _outcome(function: Callable[..., Any], *arguments: Any) -> tuple[Any, Exception | None]:
    startup.keep_freed_memory()  # Dask has malloc trim at once, which halves the speed of reading
    try:
        return function(*arguments), None
    except Exception as error:
        return None, error


def _inspect(scratch: Path, dumps: Sequence[str]) -> tuple[str, bool, list[object]]:
    return version("tensordrift"), os.access(scratch, os.W_OK), [_first_file(path) for path in dumps]


def _first_file(path: str) -> object:
    """Return a dump's first file, size and time: enough to tell an empty mount point, or a stale local copy."""
    with suppress(OSError, InputError, StopIteration):
        path = storage.archive_of(path) or path
        if os.path.isdir(path):
            path = next(f"{folder.path}/{name}" for folder in walk(path) for name in folder.files)
        found = Stamp.of(path)
        return path, found.size, found.modified // 10**9
    return None
