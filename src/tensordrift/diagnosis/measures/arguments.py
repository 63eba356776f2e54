"""Values that are no tensors: an op's arguments, and the plain numbers that some ops return."""

import math

import numpy as np

from tensordrift.diagnosis.arrays import Flags, Numbers
from tensordrift.diagnosis.rows import Rows
from tensordrift.tensors import dtypes

_FLOATS = ("float16", "bfloat16", "float32", "float64")
_MASK = -1e4  # the mildest number in use for "masked out"


def errors(rows: Rows, differing: Flags) -> Numbers:
    """Return the relative error of each number, and 1 for any other value that differs."""
    found, where = np.zeros(len(rows), np.float32), np.flatnonzero(differing)
    found[where] = list(map(_error, rows.take("target_value", where), rows.take("golden_value", where)))
    return found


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
    """Return which limits of a dtype the number is, such as its epsilon. Code picks those by its own precision."""
    limits = (entry for dtype in _FLOATS for entry in dtypes.limits(dtype).items())
    return {name for name, limit in limits if math.isclose(number, limit, rel_tol=0.02)}
