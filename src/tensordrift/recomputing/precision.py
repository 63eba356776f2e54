"""The precision that an op is held to."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from tensordrift.ops.rounded import Arithmetic
from tensordrift.tensors import dtypes
from tensordrift.tensors.views import Array

TFLOAT32 = "tfloat32"  # as a precision: 10 bits of fraction in every operand and step, and float32's range
TRUNCATED = "truncated tfloat32"
INT8_BY_TENSOR = "int8 by tensor"
WITHIN_INT8 = "within int8"  # an error that is too small to show such a rounding, as beside a huge outlier

_RELATIVE = 0.1803  # the variance of a relative rounding error, over the round-off squared: 1 / (8 ln 2)
_WIDE = 8  # round-offs: libraries' float32 functions are not rounded exactly, and may be a few units off
_EXPONENT: dict[int, Any] = {4: np.uint32(0x7F80_0000), 8: np.uint64(0x7FF0 << 48)}


@dataclass(frozen=True)
class Precision:
    dtype: str
    round_off: float
    arithmetic: Arithmetic
    wide: Any  # the NumPy type that is fine enough to compute in

    @staticmethod
    @cache
    def of(dtype: str) -> "Precision":
        is_tf32 = dtype == TFLOAT32
        round_off = dtypes.round_off("float16" if is_tf32 else dtype)
        is_narrow = round_off > dtypes.round_off("float32")
        arithmetic = Arithmetic(0 if is_tf32 else dtypes.limits(dtype)["tiny"], is_narrow, is_narrow and not is_tf32)
        return Precision(dtype, round_off, arithmetic, np.float32 if is_narrow else np.float64)

    def steps(self, values: Array) -> Array:
        """Return the square of what each value's rounding is relative to. Times `once`, it is the variance."""
        if not self.arithmetic.is_narrow:
            return np.square(values)
        mask = _EXPONENT[values.itemsize]
        powers: Array = (values.view(mask.dtype) & mask).view(values.dtype)
        if self.arithmetic.tiny > np.finfo(np.float32).tiny:
            np.maximum(powers, self.arithmetic.tiny, out=powers)
        return np.square(powers, out=powers)

    @property
    def once(self) -> float:
        """A step is two round-offs of a power of two, and an error within it has the variance step² / 12."""
        return self.round_off**2 / 3 if self.arithmetic.is_narrow else (_WIDE * self.round_off) ** 2

    @property
    def relative(self) -> float:
        """The variance of one relative rounding, which `Rounded.spread` counts in."""
        return _RELATIVE * self.round_off**2
