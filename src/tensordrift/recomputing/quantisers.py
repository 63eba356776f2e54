"""The error of an op that rounds an activation to codes and gives it back as real values.

That error is expected, as far as it follows from the op's scale, and the scale fits the values.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tensordrift.ops.calls import Call, require
from tensordrift.recomputing.precision import Precision
from tensordrift.tensors import dtypes
from tensordrift.tensors.boxes import Chunks
from tensordrift.tensors.quantised import Codes, block_along, dequantised, grid_of
from tensordrift.tensors.taken import held
from tensordrift.tensors.views import Array, View
from tensordrift.vocabulary import Kind

# These count as rounding. A fault begins at `rules.margins.local` times as much.
_WIDER = 4  # times the values' range that the codes may span
_CLIPPED = 0.05  # of the tensor's norm: what clipping may take
_MOST = 1 / 6  # of the tensor's norm, in all
_RELU6 = 6


class Cost(NamedTuple):
    """Both errors are relative to the input."""

    error: float
    rounding: float
    kind: Kind | None = None
    cause: str | None = None


@dataclass
class _Sums:
    size: float = 0
    rounded: float = 0
    clipped: float = 0
    beyond: float = 0  # what the output is further off than the nearest code is
    along: float = 0  # the output times the right one
    right: float = 0
    clips: int = 0  # elements
    span: float = 0  # of the codes, at most


@np.errstate(all="ignore")
def cost(call: Call) -> Cost:
    """Return the error that the op adds, and how much of it is expected. Raise ValueError if that cannot be said."""
    x, kind = call.real("input"), str(call.setting("codes"))
    require(x.shape == call.result.shape)
    low, high = _extremes(x)
    sums, count, steps = _Sums(), math.prod(x.shape), 2.0 ** _codes(kind).bits - 1
    for values, nearest, within, observed, span in _blocks(call, kind, low, high):
        beyond = np.maximum(np.abs(observed - within) - np.abs(nearest - within), 0)
        sums.size += _squares(values)
        sums.rounded += _squares(nearest - within)
        sums.clipped += _squares(within - values)
        sums.beyond += _squares(beyond)
        sums.along += float(np.vdot(observed, nearest))
        sums.right += _squares(nearest)
        sums.clips += int(np.count_nonzero(within != values))
        sums.span = max(sums.span, span)
    require(math.isfinite(sums.size + sums.rounded + sums.beyond))
    size = math.sqrt(sums.size) or 1
    rounded, clipped, beyond = (math.sqrt(each) / size for each in (sums.rounded, sums.clipped, sums.beyond))
    of_dtype = 4 * math.sqrt(Precision.of(call.result.dtype).once)  # of the quotient, the product, and the scale
    if beyond > 3 * of_dtype:
        times = sums.along / (sums.right or 1)
        words = "dequantises with another scale or zero point than it quantises with"
        is_scaled = math.isclose(abs(times - 1), beyond, rel_tol=0.5)
        return Cost(
            beyond, of_dtype, *(Kind.SCALED, f"{words}: scaled by {times:.4g}") if is_scaled else (Kind.ARGUMENT, words)
        )
    fitting = _WIDER * (high - low) / steps * math.sqrt(count / 12) / size if steps else math.inf
    error, expected = math.hypot(rounded, clipped), math.hypot(min(rounded, fitting), min(clipped, _CLIPPED))
    if error <= (expected := max(min(expected, _MOST), of_dtype)):
        return Cost(error, expected)
    if clipped > rounded:
        cause = f"its scale is too small: it clips {sums.clips:,} of {count:,} elements"
    else:
        cause = f"its scale is too coarse: its codes span {sums.span:.3g}, and the values {high - low:.3g}"
    return Cost(error, expected, Kind.PRECISION, cause)


def _blocks(call: Call, kind: str, low: float, high: float) -> Iterator[tuple[Array, Array, Array, Array, float]]:
    """Yield blocks of the input, its nearest codes as real values, the input clipped, the output, the codes' span."""
    x, codes = call.real("input"), _codes(kind)
    least = 0 if kind.startswith("u") else -codes.largest - bool(codes.bits)
    most = least + 2**codes.bits - 1 if codes.bits else codes.largest
    scales, zeros = (call.tensor("scale"), call.optional("zero_point")) if call.has("scale") else _dynamic(low, high)
    block = block_along(x.shape, scales.shape, call.integers("axis", 1, 1)[0], call.integers("block_size", 1, 0)[0])
    grid = grid_of(dequantised(x, scales, zeros, block=block, kind=kind))
    assert grid
    assert grid.scales
    for box, _ in Chunks.of(x.shape):
        values, observed, scale = (view.read(box).astype(float) for view in (x, call.result, grid.scales))
        zero = grid.zero_points.read(box).astype(float) if grid.zero_points else 0
        first, last = (least - zero) * scale, (most - zero) * scale
        within = np.clip(values, first - scale / 2, last + scale / 2)
        # Quantisers leave out a ReLU or a ReLU6 if the codes' range does its work. The golden shows if there was one.
        is_activation = (first == 0) & (within != values) & ((values < 0) | np.isclose(last, _RELU6, 1e-3))
        values, within = (np.where(is_activation, np.clip(values, first, last), each) for each in (values, within))
        quotient = np.nan_to_num(np.clip(values, first, last) / scale)
        nearest = np.rint(quotient) if codes.bits else quotient.astype(dtypes.to_numpy(kind)).astype(float)
        yield values, nearest * scale, within, observed, float(np.max(last - first))


def _dynamic(low: float, high: float) -> tuple[View, View]:
    """Return the scale and the zero point that DynamicQuantizeLinear chooses."""
    scale = (np.float32(high) - np.float32(low)) / np.float32(255) or np.float32(1)
    return held(np.array(scale)), held(np.array(np.rint(np.float32(-low) / scale)))


def _extremes(x: View) -> tuple[float, float]:
    """Return the range of the values, with 0 in it."""
    ends = [(float(values.min()), float(values.max())) for values in (x.read(box) for box, _ in Chunks.of(x.shape))]
    return float(np.min(ends, initial=0)), float(np.max(ends, initial=0))


def _codes(kind: str) -> Codes:
    if not (codes := Codes.of(kind)):
        raise ValueError(f"{kind} are no known codes")
    return codes


def _squares(values: Array) -> float:
    return float(np.vdot(values, values))
