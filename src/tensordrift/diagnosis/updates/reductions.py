"""The allowance `narrow_reduction`: float32 gradients that were reduced over the ranks in 16 bits."""

from typing import NamedTuple

import numpy as np

from tensordrift.diagnosis.arrays import Indices, Numbers
from tensordrift.diagnosis.measures.working_precision import NARROW, fits
from tensordrift.diagnosis.rows import Rows
from tensordrift.settings import Rules
from tensordrift.tensors import dtypes
from tensordrift.vocabulary import Phase, Side

NAME = "narrow_reduction"

_MOST_SUBNORMAL = 0.03  # if a typical gradient loses more below float16's normal range, the run needs a loss scale


class Reductions(NamedTuple):
    errors: Numbers  # for each row, what rounding adds to a reduced gradient; 0 for any other
    round_off: float  # the largest of their dtypes'
    notes: list[str]


def narrow_reductions(rows: Rows, rules: Rules, weights: Indices) -> Reductions:
    """Return the rounding of the reduced gradients that hold 16-bit numbers, though the rank's own do not."""
    errors, round_off, notes = np.zeros(len(rows)), 0.0, list[str]()
    gradients = rows.is_gradient & rows.is_real & rows.by_values
    reduced = rows.named(gradients & rows.among("phase", Phase.UPDATE), r"\.reduced_grad\.\d+\.")
    if not reduced.any() or rules.precision in ("float32", "float64"):
        return Reductions(errors, round_off, notes)
    own, sizes = gradients & rows.among("phase", Phase.BACKWARD), rows["golden_norm"] / np.sqrt(rows.size)
    for side in Side:
        varies = rows[f"{side}_min"] < rows[f"{side}_max"]
        wide = reduced & ~rows.among("dtype" if side is Side.TARGET else "golden_dtype", *NARROW)
        held = {
            dtype: fits(rows, side, dtype, wide) & np.isin(weights, weights[own & ~fits(rows, side, dtype, own)])
            for dtype in NARROW
        }
        # Some numbers of either dtype fit the other, but most do not.
        dtype = max(held, key=lambda dtype: np.count_nonzero(held[dtype]))
        if not (held[dtype] & varies).any():
            continue
        half_step = dtypes.limits(dtype)["tiny"] * dtypes.round_off(dtype)
        most = np.inf if half_step < _MOST_SUBNORMAL * np.median(sizes[reduced]) else _MOST_SUBNORMAL
        of_rows = dtypes.round_off(dtype) + np.minimum(half_step / sizes, most)
        errors = np.where(held[dtype] & (sizes > 0), np.maximum(errors, of_rows), errors)
        round_off = max(round_off, dtypes.round_off(dtype))
        notes.append(
            f"The {side}'s gradients were reduced over the ranks in {dtype}, and that rounding is allowed for. "
            "Set rules.precision to float32 to hold the run to that."
        )
    return Reductions(errors, round_off, notes)
