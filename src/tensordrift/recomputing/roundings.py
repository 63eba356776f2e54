"""The ways in which a kernel may round more coarsely than its dtypes say, each carried out so that it can be proved."""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache, partial

import numpy as np

from tensordrift.ops.calls import Call
from tensordrift.recomputing.measuring import Bound
from tensordrift.recomputing.precision import TFLOAT32, TRUNCATED, Precision
from tensordrift.recomputing.steps import largest
from tensordrift.tensors import dtypes
from tensordrift.tensors.boxes import Box
from tensordrift.tensors.transforms import Derived
from tensordrift.tensors.views import Array, View

_FLOATS = (TFLOAT32, "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2")
_QUANTISED = {"float8_e4m3fn": 448.0, "float8_e5m2": 57344.0, "int8": 127.0}  # each with its largest code
_TF32_BITS = 10
_UNLIKE = 50  # times its round-off, or that many times less: an error that no rounding is tried for
_FINEST_CODES = 2e-3  # the least relative error that 8 bits give
_BLOCKS = tuple(1 << power for power in range(11))  # terms that a kernel may add in float32, before it rounds
_EQUAL = 0.75  # of the elements: a last bit that differs in one partial sum changes the rest of that sum


@dataclass(frozen=True)
class _Rounded(Derived):
    to: str
    truncates: bool = False
    largest: Array | None = field(default=None, compare=False)  # which the largest code stands for. It broadcasts

    def read(self, box: Box) -> Array:
        values = self.source.read(box).astype(np.float32)
        if self.to == TFLOAT32:
            return with_bits(values, _TF32_BITS, self.truncates)
        if self.largest is None:
            return values.astype(dtypes.to_numpy(self.to)).astype(np.float32)
        own = tuple(side if size > 1 else slice(None) for side, size in zip(box, self.largest.shape, strict=True))
        step = np.maximum(self.largest[own], 1e-30) / np.float32(_QUANTISED[self.to])
        codes = np.rint(values / step) if self.to == "int8" else (values / step).astype(dtypes.to_numpy(self.to))
        real: Array = codes.astype(np.float32) * step
        return real


def with_bits(values: Array, bits: int, truncates: bool = False) -> Array:
    """Return the values with so many bits of fraction."""
    fraction, exponent = np.frexp(values)
    kept: Array = np.ldexp((np.trunc if truncates else np.rint)(np.ldexp(fraction, bits + 1)), exponent - bits - 1)
    return kept


def of_operands(bound: Bound, error: float) -> Iterator[tuple[Call, str, str]]:
    """Yield the call with one operand, or all, rounded in each way that could give this relative error.

    With it come a few words on that way, and the name of its precision.
    """
    call, multiplies = bound.call, bound.formula.rounds_operands
    views = {"gradient": call.arriving} if call.arriving and call.arriving.shape else {}
    views |= {name: view for name, view in call.tensors.items() if "float" in view.dtype and len(view.shape) > 1}
    choices = {"factors" if multiplies else "operands": list(views)} if len(views) > 1 else {}
    choices |= {name: [name] for name in list(views)[: 3 if multiplies else 2]}
    reach = cache(lambda name: largest(views[name]))
    for (to, truncates, scaling), (whom, chosen) in itertools.product(_ways(bound.precision, error), choices.items()):
        scales = {id(views[name]): None if scaling is None else reach(name)[scaling] for name in chosen}
        how = "" if scaling is None else (", scaled as a whole", ", scaled row by row")[scaling]
        rounded = call.with_views(partial(_rounded, scales, to, truncates))
        words = f"{'truncates' if truncates else 'rounds'} its {whom} to {to}{how}"
        yield rounded, words, TRUNCATED if truncates else to


def _rounded(scales: Mapping[int, Array | None], to: str, truncates: bool, view: View) -> View:
    return _Rounded(view.dtype, view.shape, view, to, truncates, scales[id(view)]) if id(view) in scales else view


def _ways(own: Precision, error: float) -> Iterator[tuple[str, bool, int | None]]:
    """Yield each dtype; whether it is truncated to; and how it is scaled, if at all: as a whole (0), or by row (1)."""
    for to in _FLOATS:
        if (round_off := Precision.of(to).round_off) > own.round_off and 1 / _UNLIKE < error / round_off < _UNLIKE:
            yield from ((to, truncates, None) for truncates in (False, True)[: 1 + (to == TFLOAT32)])
    if error > _FINEST_CODES:
        yield from itertools.product(_QUANTISED, [False], (0, 1))


def of_result(observed: Array, expected: Array, precision: Precision) -> Iterator[tuple[Array, str]]:
    """Yield how far each right value is from all that would be rounded, or truncated, to the observed one."""
    own = round(-math.log2(precision.round_off)) - 1
    bits = next((bits for bits in range(1, own) if (with_bits(observed, bits) == observed).all()), own)
    step = np.ldexp(1.0, np.frexp(observed)[1] - bits - 1)
    beyond, fraction = (expected - observed) * np.where(observed < 0, -1, 1), f"{bits} bits of fraction"
    if bits < own:
        name = {2: "float8_e5m2", 3: "float8_e4m3fn", 7: "bfloat16"}.get(bits, fraction)
        yield np.maximum(np.abs(beyond) - step / 2, 0), f"rounds its result to {name}"
    yield beyond - np.clip(beyond, 0, step), f"truncates its result to {fraction}"


def accumulator(left: Array, right: Array, bias: Array, observed: Array) -> str | None:
    """Return the 16-bit dtype in which a running sum of the terms, a block at a time, gives the observed values."""
    left, right, bias, observed = left[0, :8], right[0, :, :32], bias[0, :8, :32], observed[0, :8, :32]
    terms = left.T[:, :, None] * right[:, None, :]
    for name in "bfloat16", "float16":
        dtype = dtypes.to_numpy(name)
        if (observed.astype(dtype) != observed).any():
            continue
        for block in dict.fromkeys([*_BLOCKS, *(-(-len(terms) // count) for count in (8, 16, 32, 64))]):
            parts = np.add.reduceat(terms, np.arange(0, len(terms), block)).astype(np.float32)
            # Each part may be rounded too, and the bias comes first or last.
            parts = np.stack([parts, parts.astype(dtype).astype(np.float32)], 1)[:, None]
            total, last = (np.stack(pair)[:, None].astype(np.float32) for pair in ((bias, 0 * bias), (0 * bias, bias)))
            for part in (*parts, last):
                total = (total + part).astype(dtype).astype(np.float32)
            if len(parts) > 1 and (total == observed).mean((2, 3)).max() >= _EQUAL:
                return name
    return None
