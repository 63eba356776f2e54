"""Values that are no tensors: an op's arguments, and the plain numbers that some ops return."""

import math

import numpy as np

from tensordrift.diagnosis.arrays import Flags, Numbers
from tensordrift.diagnosis.calls import Calls
from tensordrift.diagnosis.rows import Rows
from tensordrift.tensors import dtypes
from tensordrift.vocabulary import Status

_FLOATS = ("float16", "bfloat16", "float32", "float64")
_MASK = -1e4  # the mildest number in use for "masked out"


def errors(rows: Rows, differing: Flags) -> Numbers:
    """The relative error of a number, and 1 for any other value that differs."""
    found, where = np.zeros(len(rows), np.float32), np.flatnonzero(differing)
    found[where] = list(map(_error, rows.take("target_value", where), rows.take("golden_value", where)))
    return found


def have_no_effect(rows: Rows, calls: Calls, identical: Flags) -> Flags:
    """Plain values that are no fault by themselves: sizes, axes and switches, and any that leave the outputs equal."""
    is_real = rows.among("dtype", "float") | rows.among("golden_dtype", "float")
    is_setting = ~is_real & calls.any(rows.has("shape"))[calls.of_row]
    outputs_differ = calls.any(rows.is_output & ~identical & ~rows.among("status", Status.SKIPPED))
    return rows.is_scalar & (is_setting | (rows.is_input & ~outputs_differ[calls.of_row]))


def _error(target: str | None, golden: str | None) -> float:
    try:
        t, g = float(target or ""), float(golden or "")
    except ValueError:
        return 1.0
    if t == g or max(t, g) <= _MASK or _constant(t) & _constant(g):
        return 0.0
    if not (math.isfinite(t) and math.isfinite(g)):
        return math.inf
    return min(abs(t - g) / abs(g), 1.0) if g else 1.0


def _constant(number: float) -> set[str]:
    """The limits of a dtype that a number is, or nearly: code picks them by the precision that it runs in."""
    limits = (entry for dtype in _FLOATS for entry in dtypes.limits(dtype).items())
    return {name for name, limit in limits if math.isclose(number, limit, rel_tol=0.02)}
