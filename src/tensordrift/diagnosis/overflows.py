"""Overflows that do no harm: an op soon after takes the Inf, and gives what the golden gives."""

import numpy as np

from tensordrift.diagnosis.arrays import Flags
from tensordrift.diagnosis.measured import Measured

# They bring an Inf back in range, as the tanh of a GELU does with the cube before it.
_SATURATING = ("*tanh*", "*sigmoid*", "*softmax*", "*clamp*", "*.clip*")
_SOON = 6  # ops


def absorbed(run: Measured) -> Flags:
    rows, calls, off = run.rows, run.calls, run.off
    broken = np.isinf(off.total) & ~rows.is_scalar & rows.is_ordered
    if not broken.any():
        return broken
    has_nan = (rows["target_nan"] > 0) | np.isnan(rows["target_max"])
    outputs = rows.is_output & ~rows.is_scalar & rows.compared
    heals = calls.any(rows.like("op_type", _SATURATING) & broken & rows.is_input) & calls.any(outputs)
    heals &= ~calls.any((outputs & (off.total > run.noise.bound)) | (broken & has_nan))
    healer = np.minimum.accumulate(np.where(heals, np.arange(len(calls)), np.inf)[::-1])[::-1]
    soon = broken & ~has_nan & (healer - np.arange(len(calls)) <= _SOON)[calls.of_row]
    # A backward op that works on the saved Inf makes NaN of it. Then it did harm after all.
    return soon & ~calls.in_unit_of(broken & ~soon)
