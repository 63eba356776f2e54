"""Shorter starts for the processes that are ours alone: the command line and the workers. Never a caller's."""

import gc
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_MMAP_THRESHOLD, _TRIM_THRESHOLD = -3, -1  # glibc's numbers for them
_BLAS, _BLAS_IS_OURS = "OPENBLAS_NUM_THREADS", "_TENSORDRIFT_SET_BLAS"
LOCK_FREE = "lock-free"  # the name of a thread that holds no lock which a forked worker could need
_is_ours = _is_abandoned = False


def claim_process() -> None:
    """For the command line."""
    global _is_ours
    _is_ours = True
    if _BLAS not in os.environ:  # we do no linear algebra, and its threads slow the start
        os.environ[_BLAS] = os.environ[_BLAS_IS_OURS] = "1"
    tune_collector()


def explain_wait(work: str) -> None:
    """Tell the user of the command line why a first run takes longer."""
    if _is_ours:
        print(f"{work}. This is done once, and takes some 10 s.", file=sys.stderr, flush=True)


def users_environment() -> dict[str, str]:
    """Return the environment for a user's command, whose numbers and speed depend on its threads."""
    ours = (_BLAS, _BLAS_IS_OURS) if _BLAS_IS_OURS in os.environ else ()
    return {key: value for key, value in os.environ.items() if key not in ours}


def abandon() -> None:
    """Have the command line end without its exit handlers, which would wait for a server that is gone."""
    global _is_abandoned
    _is_abandoned = True


def is_abandoned() -> bool:
    return _is_abandoned


def may_fork() -> bool:
    """Only where we know all that is loaded, no other thread could hold a lock, and the system's libraries allow it."""
    threads = [thread for thread in threading.enumerate() if thread.name != LOCK_FREE]
    is_alone = len(threads) == 1 and "obstore" not in sys.modules  # its threads are not Python's
    return _is_ours and is_alone and sys.platform == "linux"


def keep_freed_memory() -> None:
    """glibc would hand each chunk's memory back to the system, and fault it in again for the next."""
    import ctypes

    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_MMAP_THRESHOLD, 32 << 20)
        mallopt(_TRIM_THRESHOLD, 64 << 20)


def tune_collector() -> None:
    """Imports and plans make millions of small objects, few in cycles; collecting them takes a third of the time."""
    gc.set_threshold(2_000_000, 50, 100)


def spare_pandas() -> None:
    """pyarrow imports pandas, in a third of a second, to ask if its first input is a Series. It asks only once."""
    import pyarrow as pa

    with _hidden("pandas"):
        pa.array([0], pa.int64())


@contextmanager
def _hidden(module: str) -> Iterator[None]:
    class Finder:
        def find_spec(self, name: str, *_: object) -> None:
            if name == module:
                raise ModuleNotFoundError(name)

    sys.meta_path.insert(0, finder := Finder())
    try:
        yield
    finally:
        sys.meta_path.remove(finder)
