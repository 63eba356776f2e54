"""The `record` context manager: named arrays of any framework, in the order in which they were added."""

from __future__ import annotations

import os
import sys
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from . import environment
from .writer import CODES, Snapshot, StepWriter, Stored, check_unused, local_folder

T = TypeVar("T")


class Recording:
    """A recording in progress, as `record` yields it."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._step, self._code = folder, 0, environment.of_code()
        self._rank, self._world_size = environment.place()
        self._wrote = self._ended = False
        check_unused(folder, 0, self._rank)
        self._begin(None)

    def add(self, name: str, array: T) -> T:
        """Return the array, having stored it as it is now. A dict, list or tuple is stored item by item."""
        self._require_open()
        if not isinstance(name, str) or not name:
            raise TypeError(f"add takes a name and then an array, and was given {name!r:.40} as the name.")
        for path, leaf in _leaves(name, array):
            stored = self._writer.put(_snapshot(path, leaf))
            self._counts[path] += 1
            again = f"#{self._counts[path]}" if self._counts[path] > 1 else ""
            self._arrays.append({"name": path + again, **stored})
        return array

    def step(self) -> None:
        """Finish this step and begin the next."""
        self._finish()
        self._step += 1
        self._begin(self._writer)

    def _begin(self, earlier: StepWriter | None) -> None:
        self._writer: StepWriter = StepWriter(self._folder, self._step, self._rank, earlier)
        self._arrays: list[Stored] = []
        self._counts: Counter[str] = Counter()

    def _finish(self) -> None:
        self._require_open()
        if hasattr(jax := sys.modules.get("jax"), "effects_barrier"):  # callbacks may still be on their way
            jax.effects_barrier()  # type: ignore[union-attr]
        if self._arrays:
            found = {**self._code, **environment.of_libraries()}
            self._writer.publish({"world_size": self._world_size, "environment": found, "arrays": self._arrays})
            self._wrote = True

    def _require_open(self) -> None:
        if self._ended:
            raise RuntimeError("This recording has ended. Call add() and step() inside its `with` block.")


@contextmanager
def record(folder: str | os.PathLike[str]) -> Iterator[Recording]:
    """Yield a recording, whose `add(name, array)` stores an array of any framework in its own dtype.

        with record("dumps/target") as run:
            hidden = run.add("embed", embed(ids))

    Raises FileExistsError if `folder` holds an earlier recording or capture.
    """
    run = Recording(local_folder(folder))
    try:
        yield run
        run._finish()
    finally:
        run._ended = True
    if not run._wrote:
        warnings.warn(f"Nothing was recorded in {folder}: call add() inside the `with` block.", stacklevel=3)


def _leaves(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping):
        items = list(value.items())
    elif isinstance(value, (list, tuple)) and not all(isinstance(item, (int, float)) for item in value):
        items = list(zip(getattr(value, "_fields", range(len(value))), value))
    else:
        yield from [] if value is None else [(name, value)]
        return
    for key, item in items:
        yield from _leaves(f"{name}.{key}", item)


def _snapshot(name: str, value: Any) -> Snapshot:
    if "torch" in sys.modules and sys.modules["torch"].is_tensor(value):
        from .snapshots import snapshot

        return snapshot(value)
    import numpy as np

    try:
        array = np.asarray(value.get() if type(value).__module__.startswith("cupy") else value)
    except Exception as error:  # each framework has errors of its own
        raise TypeError(
            f"{name} has no values that NumPy can read ({type(error).__name__}). Inside jax.jit, write "
            f"jax.debug.callback(functools.partial(run.add, {name!r}), array, ordered=True)."
        ) from error
    if array.dtype.name == "complex128":
        array = np.stack([array.real, array.imag], -1)
    elif array.dtype.name.startswith(("float4", "float6", "int4", "uint4", "float8")) and array.dtype.name not in CODES:
        array = array.astype("float32" if "float" in array.dtype.name else "int8")
    # A framework may hand NumPy a narrow float's bits as integers.
    own = str(getattr(value, "dtype", "")).rpartition(".")[2].lower()
    is_bits = array.dtype.kind in "iu" and own.startswith({1: "float8", 2: "bfloat16"}.get(array.itemsize, " "))
    dtype = own if is_bits else array.dtype.name
    if dtype not in CODES:
        raise TypeError(f"{name} holds {dtype}, and not numbers that can be stored. Convert it to float32.")
    content = (array.byteswap() if array.dtype.byteorder == ">" else array).tobytes()
    return Snapshot(dtype, array.shape, memoryview(content))
