"""Where in a pair of tensors the error lies. It reads them once more, a chunk at a time."""

import math
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tensordrift.diagnosis.arrays import Indices, Numbers
from tensordrift.diagnosis.rows import Row
from tensordrift.metrics import fills
from tensordrift.metrics.masks import is_mask
from tensordrift.tensors import dtypes
from tensordrift.tensors.boxes import Box, Chunks, unravel
from tensordrift.tensors.views import Array, View

DECADES = range(-8, 2)  # the histogram's edges, as powers of ten of a typical element

_KEPT = 1000  # worst elements
_LONGEST_AXIS = 1 << 20
_LOWEST = -64000  # no mask lies above this
STANDS_OUT = 3  # times the error at other indices
_FEWEST_BEFORE = 4  # indices: a causal model's first few have little error anyway


class Element(NamedTuple):
    place: tuple[int, ...]
    target: complex
    golden: complex
    error: float  # inf where a NaN or Inf is not matched


class AxisErrors(NamedTuple):
    """Sums of squares for each index along one axis."""

    errors: Numbers
    goldens: Numbers

    def relative(self) -> Numbers:
        """Return the relative error at each index. A slice that is nearly zero is measured against the average one."""
        errors: Numbers = np.sqrt(self.errors / np.maximum(self.goldens, self.goldens.mean() or 1))
        return errors

    def standing_out(self) -> Indices:
        """Return the indices whose error is several times the median."""
        errors = self.relative()
        return np.flatnonzero(errors > STANDS_OUT * np.sort(errors)[(len(errors) - 1) // 2])

    def onset(self) -> int | None:
        """Return the index at which the error leaps, if it is higher from there on than anywhere before."""
        errors = self.relative()
        before, after = np.maximum.accumulate(errors)[:-1], np.minimum.accumulate(errors[::-1])[::-1][1:]
        leaps = np.flatnonzero((errors[1:] > STANDS_OUT * before) & (after > before)) + 1
        return next((int(at) for at in leaps if _FEWEST_BEFORE <= at < len(errors) - 1), None)

    def outliers(self, noise: float) -> Indices:
        """Return the fewest indices without which the relative error is within `noise`, worst first."""
        order = np.argsort(noise**2 * self.goldens - self.errors, kind="stable")
        errors, goldens = (np.append(np.cumsum(sums[order][::-1])[::-1], 0) for sums in self)
        enough = int(np.argmax(errors <= noise**2 * goldens))
        # And with them all that are as plainly off, so that a block is named whole.
        plain = self.errors > 4 * noise**2 * np.maximum(self.goldens, self.goldens.mean())
        return order[: max(enough, int(plain.sum()))]


@dataclass(frozen=True)
class ErrorProfile:
    worst: list[Element]
    histogram: list[int]  # equal elements, those below each of DECADES, those above, and unmatched NaN or Inf
    axes: dict[int, AxisErrors]
    error: float  # the sums of squares over the whole
    golden: float
    scale: float  # a typical element; all sums are relative to it, so that none overflows


def error_profile(target: View, golden: View, row: Row) -> ErrorProfile:
    """Return the pair's worst elements, a histogram of its error, and its error along each axis."""
    shape, scale = target.shape, typical_size(row)
    axes = {axis: AxisErrors(*np.zeros((2, size))) for axis, size in enumerate(shape) if 1 < size <= _LONGEST_AXIS}
    edges = [np.nextafter(0, 1), *(10.0**decade for decade in DECADES), np.inf]
    histogram, worst, totals = np.zeros(len(edges) + 1, int), list[Element](), np.zeros(2)
    for box, start, t, g, errors in differences(target, golden):
        with np.errstate(all="ignore"):
            flat = errors.ravel()
            histogram += np.bincount(np.searchsorted(edges, flat / scale, "right"), minlength=len(histogram))
            top = np.argpartition(-flat, min(_KEPT, flat.size - 1))[:_KEPT] if flat.size else np.zeros(0, int)
            top = np.sort(top[flat[top] > (worst[-1].error if len(worst) == _KEPT else 0)])
            places = [unravel(start + at, shape) for at in top.tolist()]
            worst += map(Element, places, *(values.ravel()[top].tolist() for values in (t, g, errors)))
            worst = sorted(worst, key=lambda element: -element.error)[:_KEPT]
        squared = squares(errors, g, scale)
        totals += [each.sum() for each in squared]
        for axis, sums in axes.items():
            others = tuple(other for other in range(len(shape)) if other != axis)
            for total, each in zip(sums, squared, strict=True):
                total[box[axis]] += each.sum(others)
    return ErrorProfile(worst, histogram.tolist(), axes, float(totals[0]), float(totals[1]), scale)


def typical_size(row: Row) -> float:
    """Return the RMS of the golden, or of the error if that is larger."""
    norm: float = min(max(row["golden_norm"] or 0, row["l2_dist"] or 0), sys.float_info.max)
    return norm / math.sqrt(row["n"] or 1) or 1.0


def squares(errors: Array, golden: Array, scale: float) -> list[Array]:
    """Return the squares of a chunk's errors and of its golden, in units of `scale`: 0 for masks, NaN and Inf."""
    with np.errstate(all="ignore"):
        counted = np.isfinite(errors) & np.isfinite(golden) & ((golden.real > _LOWEST) | (errors > 0))
        return [np.where(counted, np.abs(values) / scale, 0) ** 2 for values in (errors, golden)]


def differences(
    target: View, golden: View, only: Iterable[tuple[Box, int]] | None = None
) -> Iterator[tuple[Box, int, Array, Array, Array]]:
    """Yield each chunk's box, flat start, values of both sides, and abs(t - g): 0 for masks and matched NaN or Inf."""
    floors = dtypes.lowest(target.dtype), dtypes.lowest(golden.dtype)
    for box, start in only or Chunks.of(target.shape):
        chunks = np.asarray(target.read(box)), np.asarray(golden.read(box))
        t, g = map(widened, (chunks[0].ndim and fills.masked(*chunks, target, golden)) or chunks)
        with np.errstate(all="ignore"):
            errors = np.array(np.abs(t - g), float)
            errors[~np.isfinite(errors)] = np.inf
            errors[(t == g) | (np.isnan(t) & np.isnan(g))] = 0
            low = (t.real <= _LOWEST) & (g.real <= _LOWEST) & (errors > 0)
        if low.any():
            pairs, which = np.unique(np.stack([t.real[low], g.real[low]], 1), axis=0, return_inverse=True)
            masks = np.array([is_mask(ours, theirs, *floors) for ours, theirs in pairs.tolist()])
            errors[low] = np.where(masks[which.ravel()], 0, errors[low])
        yield box, start, t, g, errors


def excess(target: View, golden: View, rtol: float) -> float:
    """Return the largest abs(t - g) - rtol * abs(g): the atol that the pair needs beside this rtol."""
    needed = 0.0
    for *_, g, errors in differences(target, golden):
        allowed = rtol * np.abs(np.nan_to_num(g, posinf=0, neginf=0))
        needed = float(np.max(errors - allowed, initial=needed))
    return needed


@np.errstate(invalid="ignore")  # of a signalling NaN
def widened(chunk: Array) -> Array:
    return chunk.astype(np.complex128 if chunk.dtype.kind == "c" else np.float64)
