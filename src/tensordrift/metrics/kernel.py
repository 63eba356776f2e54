"""Measuring the chunks of a pair of views: the one path that every format's values take."""

import math
import threading
from functools import lru_cache

import numpy as np

from tensordrift.metrics import fills, native
from tensordrift.metrics.sums import BFLOAT16, BLOCK, FLOAT16, FLOAT32, SUMS, Sums, combine
from tensordrift.tensors import dtypes
from tensordrift.tensors.boxes import Chunks, Shape
from tensordrift.tensors.views import Array, View

MIN_ROW = 64  # a shorter row says little about its own error, and does not fill the vector loops
_CACHE_LINE = 64

_KINDS = {
    np.dtype(np.float32): FLOAT32,
    dtypes.to_numpy("bfloat16"): BFLOAT16,
    np.dtype(np.float16): FLOAT16,
}


class _Scratch(threading.local):
    """The fast pass's running sums, and its four blocks."""

    def __init__(self) -> None:
        self._memory = np.empty(5 * BLOCK + _CACHE_LINE, np.float32)
        start = self._memory.ctypes.data
        self.address = start + -start % _CACHE_LINE  # so that no vector straddles two lines


_SCRATCH = _Scratch()


def measure(target: View, golden: View, chunks: Chunks, which: range) -> Sums:
    """Return a record for each of the chosen chunks of two views of one shape."""
    records = np.zeros(len(which), SUMS)
    row, floors = row_length(target.shape), (dtypes.lowest(target.dtype), dtypes.lowest(golden.dtype))
    for at, index in enumerate(which):
        box, start = chunks.box(index)
        t, g = target.read(box).ravel(), golden.read(box).ravel()
        assert t.size == g.size, "the compiled passes check no bounds"
        _scan(t, g, row, floors, records[at:])
        if fills.may_hold_fills(records[at]) and (rest := fills.masked(t, g, target, golden)):
            differing, records[at] = records["n_diff"][at], 0
            _scan(*rest, row, floors, records[at:])
            records["n_diff"][at] = differing  # fills that are only nearly equal are not identical
        if start:
            records["worst_index"][at] += start
    return records


def measure_alone(view: View) -> Sums:
    """Return one record, of a tensor against itself: its own statistics."""
    chunks = Chunks.of(view.shape)
    return combine(measure(view, view, chunks, range(chunks.count)), np.zeros(1, np.intp))


@lru_cache(maxsize=1024)
def row_length(shape: Shape) -> int:
    """Return the last axis, with as many of those before it as make a row of at least MIN_ROW elements."""
    lengths = (math.prod(shape[axis:]) for axis in reversed(range(len(shape))))
    return next((length for length in lengths if length >= MIN_ROW), MIN_ROW)


def _scan(t: Array, g: Array, row: int, floors: tuple[float, float], out: Sums) -> None:
    if not _scan_fast(t, g, row, floors, out):
        out[0] = 0
        _scan_exactly(t, g, row, floors, out)


def _scan_fast(t: Array, g: Array, row: int, floors: tuple[float, float], out: Sums) -> bool:
    if not (t.size and _fits_float32(t) and _fits_float32(g)):
        return False
    t, g = _readable(t), _readable(g)
    chunks = _address(t), _KINDS[t.dtype], _address(g), _KINDS[g.dtype]
    return bool(native.entry("fast")(*chunks, _SCRATCH.address, t.size, row, *floors, _address(out)))


def _scan_exactly(t: Array, g: Array, row: int, floors: tuple[float, float], out: Sums) -> None:
    arrays = *_widen(t, g), np.zeros(t.size, bool)
    scan = native.entry("exact_complex" if arrays[0].dtype.kind == "c" else "exact_real")
    scan(*map(_address, arrays), t.size, row, *floors, _address(out))


def _fits_float32(chunk: Array) -> bool:
    return chunk.itemsize <= 2 or chunk.dtype == np.float32


def _readable(chunk: Array) -> Array:
    return chunk if chunk.dtype in _KINDS and chunk.flags.aligned else chunk.astype(np.float32)


def _address(array: Array) -> int:
    return array.ctypes.data


def _widen(t: Array, g: Array) -> tuple[Array, Array, Array]:
    """Return both chunks and their difference, in float64 or complex128."""
    wide = np.complex128 if "c" in (t.dtype.kind, g.dtype.kind) else np.float64
    with np.errstate(all="ignore"):
        t_wide, g_wide = t.astype(wide), g.astype(wide)
        difference = t_wide - g_wide
        difference += _lost(t, t_wide) - _lost(g, g_wide)
    return t_wide, g_wide, difference


def _lost(chunk: Array, wide: Array) -> Array | float:
    """Return what rounding to float64 took from 64-bit integers."""
    if chunk.dtype.kind not in "iu" or chunk.itemsize < 8:
        return 0.0
    low = chunk & 0xFFFF
    lost: Array = ((chunk - low).astype(np.float64) - wide.real) + low
    return lost
