"""A step's change of a weight, against the golden's change.

Adam turns the noise in a tiny gradient into a whole step, so a few elements of a healthy update are wholly wrong, and
its L2 error says little. A wrong optimizer moves most elements a little. So this is a typical element's error.
"""

import math
from typing import NamedTuple

import numpy as np

from tensordrift.tensors import dtypes
from tensordrift.tensors.boxes import Chunks
from tensordrift.tensors.views import Array, View

NEVER_MOVED, MOVED, SCALED, DECAY = "never moved", "moved", "scaled", "decay"

_SAMPLE = 1 << 16  # of the elements that moved
_TAILS = (1 / 2, 1 / 4, 1 / 8, 1 / 16)  # shares of a matrix's movement. A third of a fused bias may be pure noise
_EXPLAINS = 4  # times: by how much undoing a cause must lessen the error


class Change(NamedTuple):
    """One side's weight, before and after a step."""

    before: View
    after: View


class UpdateError(NamedTuple):
    """The columns of `tensors` that have these names."""

    update_rel_l2: float
    update_size: float  # the L2 norm of the golden's change
    update_err: float
    update_kind: str | None = None
    update_cause: str | None = None


class _Sample(NamedTuple):
    weights: Array  # the golden's, before the step
    ours: Array  # the changes
    theirs: Array
    rounding: Array  # the most that storing the weights can add to their difference
    counts: Array  # of the elements that each stands for


def update_error(target: Change, golden: Change) -> UpdateError | None:
    """Return the error of the target's change, with its cause if one fits; or None if a weight is not finite."""
    chunks, has_moved, parts = Chunks.of(target.after.shape), False, []
    for box, _ in chunks:
        values = [np.asarray(view.read(box)).ravel() for view in (*target, *golden)]
        moved = np.flatnonzero((values[0] != values[1]) | (values[2] != values[3]))
        stride = len(moved) // max(_SAMPLE // chunks.count, 256) | 1  # odd, so that it visits every column
        t0, t1, g0, g1 = (each[moved[::stride]].astype(np.float64) for each in values)
        rounding = _spacing(t0, t1, target.after.dtype) + _spacing(g0, g1, golden.after.dtype)
        parts.append(_Sample(g0, t1 - t0, g1 - g0, rounding, np.full(len(g0), stride)))
        has_moved = has_moved or not np.array_equal(values[0], values[1])
    sample = _Sample(*map(np.concatenate, zip(*parts, strict=True)))
    if not np.isfinite(sample.ours + sample.theirs).all():
        return None
    distance, size = (math.sqrt(sample.counts @ each**2) for each in (sample.ours - sample.theirs, sample.theirs))
    rel_l2 = distance / size if size else math.inf if distance else 0.0
    if not has_moved and (np.abs(sample.theirs) > sample.rounding).any():
        return UpdateError(rel_l2, size, 1.0, NEVER_MOVED, "this weight never moved")
    tails = _TAILS if sum(size > 1 for size in target.after.shape) > 1 else _TAILS[:1]
    if not (error := _typical_error(sample, sample.ours, tails)):
        return UpdateError(rel_l2, size, 0.0)
    return UpdateError(rel_l2, size, error, *_cause(sample, error, tails) or ())


def _spacing(before: Array, after: Array, dtype: str) -> Array:
    """Return the gap between neighbouring floats at each weight. A 16-bit one may have been saved wider."""
    for narrow in ("bfloat16", "float16") if dtypes.itemsize(dtype) > 2 else ():
        with np.errstate(over="ignore"):
            if all((each.astype(dtypes.to_numpy(narrow)).astype(np.float64) == each).all() for each in (before, after)):
                dtype = narrow
                break
    sizes = np.maximum(np.maximum(np.abs(before), np.abs(after)), dtypes.limits(dtype)["tiny"])
    spacing: Array = 2 * dtypes.round_off(dtype) * sizes
    return spacing


def _typical_error(sample: _Sample, ours: Array, tails: tuple[float, ...]) -> float:
    """Return the largest 2p × e(p), where a share p of the movement lies in elements whose error is over e(p).

    Noise of relative size e gives about e for every p, since it gives e / p to the share p with the smallest gradients.
    """
    sizes = np.maximum(np.abs(ours), np.abs(sample.theirs))
    if not sizes.any():
        return 0.0
    errors = np.maximum(np.abs(ours - sample.theirs) - sample.rounding, 0) / np.where(sizes > 0, sizes, 1)
    found = np.quantile(errors, 1 - np.array(tails), weights=sizes * sample.counts, method="inverted_cdf")
    return float((2 * np.array(tails) * found).max())


def _cause(sample: _Sample, error: float, tails: tuple[float, ...]) -> tuple[str, str] | None:
    ours, theirs, weights = sample.ours, sample.theirs, sample.weights
    if not theirs.any():
        return MOVED, "this weight moved, and the golden's did not"
    factor, kept = _ratio(ours, theirs), _ratio(ours - theirs, weights)
    after_scale = _typical_error(sample, ours / factor, tails) if factor else math.inf
    after_decay = _typical_error(sample, ours - kept * weights, tails) if kept else math.inf
    if _EXPLAINS * min(after_scale, after_decay) > error:
        return None
    if after_scale < after_decay:
        digits = max(3, 2 - math.floor(math.log10(abs(factor - 1) or 1)))
        return SCALED, f"its update is {factor:#.{digits}g} times the golden's, as with another learning rate"
    if kept > 0:
        return DECAY, f"no weight decay, or too little: the golden's step takes {kept:.1e} more of the weight off"
    return DECAY, f"too much weight decay: its step takes {-kept:.1e} more of the weight off than the golden's"


def _ratio(above: Array, below: Array) -> float:
    """Return the median of above / below, where the larger divisors count for more; 0 if all are 0."""
    if not (known := below != 0).any():
        return 0.0
    return float(np.quantile(above[known] / below[known], 0.5, weights=np.abs(below[known]), method="inverted_cdf"))
