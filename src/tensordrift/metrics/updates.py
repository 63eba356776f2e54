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
# One side did not move, and holds only 16-bit numbers, as a weight of ones does. It is wrong unless it was saved wider.
TARGET_STILL, GOLDEN_STILL = "target still", "golden still"
ROUNDED_AWAY = "rounded away"  # the target did not move, and its dtype could not have shown the golden's step

_NEVER_MOVED, _MOVED = "this weight never moved", "this weight moved, and the golden's did not"

_SAMPLE = 1 << 16  # of the elements that moved
_TAILS = (1 / 2, 1 / 4, 1 / 8, 1 / 16)  # shares of a matrix's movement. A third of a fused bias may be pure noise
_EXPLAINS = 4  # times: by how much undoing a cause must lessen the error
_SURELY = 0.8  # of a step: what a healthy one surely reaches
_FEWEST, _MANY = 8, 1 / 4  # elements, and their share: so many do not all lie at the edge of a rounding
_NOISY, _SMALL = 0.1, 0.25  # an element of a gradient may be noise if it is so far off, and so small against the RMS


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
    update_noise: float | None = None  # the L2 error of the change, in the elements whose gradient is far off


class _Side(NamedTuple):
    """A sample of one side's weight."""

    before: Array
    after: Array
    dtype: str

    def narrowest(self) -> "_Side":
        """Return it with the 16-bit dtype that holds its values, if one does. It may have been saved wider."""
        for narrow in ("bfloat16", "float16") if dtypes.itemsize(self.dtype) > 2 else ():
            if all((_rounded(each, narrow) == each).all() for each in (self.before, self.after)):
                return self._replace(dtype=narrow)
        return self

    def spacing(self) -> Array:
        """Return the widest gap that there can be between neighbouring floats at each weight."""
        sizes = np.maximum(np.maximum(np.abs(self.before), np.abs(self.after)), dtypes.limits(self.dtype)["tiny"])
        spacing: Array = 2 * dtypes.round_off(self.dtype) * sizes
        return spacing

    def would_show(self, other: "_Side") -> bool:
        """Return whether the other side's step would have changed these weights, as they are stored."""
        step = other.after - other.before
        if (np.abs(step) > self.spacing() + other.narrowest().spacing()).any():
            return True
        # A step is added to the weight itself, or to a wider copy of it that is near the other side's.
        starts = self.before, other.before
        shows = [_rounded(each + _SURELY * step, self.dtype) != _rounded(each, self.dtype) for each in starts]
        return bool(np.count_nonzero(shows[0] & shows[1]) >= max(_FEWEST, _MANY * len(step)))


class _Sample(NamedTuple):
    weights: Array  # the golden's, before the step
    ours: Array  # the changes
    theirs: Array
    rounding: Array  # the most that storing the weights can add to their difference
    counts: Array  # of the elements that each stands for


def update_error(target: Change, golden: Change, gradients: tuple[View, View] | None = None) -> UpdateError | None:
    """Return the error of the target's change, with its cause if one fits; or None if a weight is not finite.

    `gradients` are the target's and the golden's. They tell which elements were moved by noise alone.
    """
    chunks, has_moved, parts = Chunks.of(target.after.shape), False, []
    for box, _ in chunks:
        values = [np.asarray(view.read(box)).ravel() for view in (*target, *golden)]
        ours_moved = values[0] != values[1]
        moved = np.flatnonzero(ours_moved | (values[2] != values[3]))
        stride = len(moved) // max(_SAMPLE // chunks.count, 256) | 1  # odd, so that it visits every column
        values += [np.asarray(view.read(box)).ravel() for view in gradients or ()]
        taken = [each[moved[::stride]].astype(np.float64) for each in values]
        parts.append([np.full(len(taken[0]), stride), *taken])
        has_moved = has_moved or bool(ours_moved.any())
    counts, t0, t1, g0, g1, *of_gradients = map(np.concatenate, zip(*parts, strict=True))
    ours, theirs = _Side(t0, t1, target.after.dtype), _Side(g0, g1, golden.after.dtype)
    sample = _Sample(g0, t1 - t0, g1 - g0, ours.narrowest().spacing() + theirs.narrowest().spacing(), counts)
    if not np.isfinite(sample.ours + sample.theirs).all():
        return None
    distance, size = (math.sqrt(sample.counts @ each**2) for each in (sample.ours - sample.theirs, sample.theirs))
    rel_l2 = distance / size if size else math.inf if distance else 0.0
    if size and not has_moved:
        if ours.narrowest().would_show(theirs):
            return UpdateError(rel_l2, size, 1.0, NEVER_MOVED, _NEVER_MOVED)
        if ours.would_show(theirs):
            return UpdateError(rel_l2, size, 0.0, TARGET_STILL, _NEVER_MOVED)
        return UpdateError(rel_l2, size, 0.0, ROUNDED_AWAY)
    if distance and not size and theirs.would_show(ours) and not theirs.narrowest().would_show(ours):
        return UpdateError(rel_l2, size, 0.0, GOLDEN_STILL, _MOVED)
    sample, noise = _less_noise(sample, *of_gradients) if of_gradients and size else (sample, None)
    tails = _TAILS if sum(size > 1 for size in target.after.shape) > 1 else _TAILS[:1]
    if not (error := _typical_error(sample, sample.ours, tails)):
        return UpdateError(rel_l2, size, 0.0, update_noise=noise)
    kind, cause = _cause(sample, error, tails) or (None, None)
    return UpdateError(rel_l2, size, error, kind, cause, noise)


def _rounded(values: Array, dtype: str) -> Array:
    with np.errstate(over="ignore"):
        return values.astype(dtypes.to_numpy(dtype)).astype(np.float64)


def _less_noise(sample: _Sample, ours: Array, theirs: Array) -> tuple[_Sample, float]:
    """Return the sample less the elements whose gradient may be zero but for rounding, and the error that noise made.

    Adam steps such elements at random. `ours` and `theirs` are the gradients.
    """
    with np.errstate(all="ignore"):
        sizes = np.abs(theirs)
        is_noisy, is_small = np.abs(ours - theirs) > _NOISY * sizes, sizes < _SMALL * np.sqrt(np.mean(sizes**2))
    distance = math.sqrt(sample.counts[is_noisy] @ (sample.ours - sample.theirs)[is_noisy] ** 2)
    return _Sample(*(each[~(is_noisy & is_small)] for each in sample)), distance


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
        return MOVED, _MOVED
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
