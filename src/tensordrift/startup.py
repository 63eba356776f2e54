"""Shorter starts for the processes that are ours alone: the command line and the workers. Never a caller's."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager


def tune_collector() -> None:
    """Imports and plans make millions of small objects, few in cycles; collecting them takes a third of the time."""
    gc.set_threshold(200_000, 50, 100)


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
