"""Arrays that carry their own rounding error, so that one NumPy function gives both an op's result and its noise.

Given these in the place of plain arrays, a formula is a plain implementation: it rounds after every step. Errors are
taken to be independent, and are passed on to first order.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

Values = Any  # an array, or Rounded

# The derivatives of each function by its arguments, from them and its result.
_SLOPES: dict[Any, Callable[..., tuple[Any, ...]]] = {
    np.add: lambda a, b, y: (1, 1),
    np.subtract: lambda a, b, y: (1, 1),
    np.multiply: lambda a, b, y: (b, a),
    np.divide: lambda a, b, y: (1 / b, y / b),
    np.power: lambda a, b, y: (b * y / a, y * np.log(np.abs(a))),
    np.logaddexp: lambda a, b, y: (np.exp(a - y), np.exp(b - y)),
    np.exp: lambda a, y: (y,),
    np.expm1: lambda a, y: (y + 1,),
    np.log: lambda a, y: (1 / a,),
    np.log1p: lambda a, y: (1 / (1 + a),),
    np.sqrt: lambda a, y: (0.5 / y,),
    np.square: lambda a, y: (2 * a,),
    np.tanh: lambda a, y: (1 - y * y,),
    np.sin: lambda a, y: (np.cos(a),),
    np.cos: lambda a, y: (np.sin(a),),
    np.negative: lambda a, y: (1,),
    np.absolute: lambda a, y: (1,),
    np.maximum: lambda a, b, y: (a >= b, b > a),
    np.minimum: lambda a, b, y: (a <= b, b < a),
}
_EXACT = (np.negative, np.absolute, np.maximum, np.minimum)
_BASIC = (np.add, np.subtract, np.multiply, np.divide, np.square)
_NEGLIGIBLE = 1e-30
_ERF_STEPS, _ERF_END = 4096, 6  # nodes a unit: three terms of Taylor's series are then exact in float64


class Arithmetic(NamedTuple):
    tiny: float  # the least normal number: below it, the error is that of this number
    is_narrow: bool  # it has 16 bits or fewer, so sums are kept in float32
    has_wide_scores: bool  # a fused attention keeps its scores in a finer precision

    @property
    def of_library(self) -> int:
        """The roundings that a function such as erf is worth. In float32, libraries are up to four units off."""
        return 1 if self.is_narrow else 64

    def rounding(self, values: Any) -> Any:
        """Return the square of the size that one rounding of the values is relative to."""
        return np.maximum(values * values, self.tiny**2) if self.tiny > _NEGLIGIBLE else values * values

    def summing(self, count: int, squares: Any, total: Any, running: int = 1) -> Any:
        """Return the same for a sum. A running sum is rounded at every term: in 16 bits, only for `running` of them."""
        return self.rounding(total) + ((running if self.is_narrow else count) - 1) * (squares / 2 + total * total / 3)


class Rounded(NDArrayOperatorsMixin):
    """`spread` is the variance of each value's error, over that of a relative rounding."""

    def __init__(self, value: Any, spread: Any, arithmetic: Arithmetic) -> None:
        self.value, self.arithmetic = value, arithmetic
        self.spread = spread if np.shape(spread) == value.shape else np.broadcast_to(spread, value.shape)

    def __array_ufunc__(self, function: Any, _method: str, *inputs: Any) -> Any:
        values = [value_of(each) for each in inputs]
        result = function(*values)
        if function is np.matmul:
            return self._product(inputs[0], inputs[1], result)
        if result.dtype == bool:
            return result
        scales = function in (np.multiply, np.divide) and any(map(_is_power_of_two, inputs))
        roundings = 0 if scales or function in _EXACT else 1 if function in _BASIC else self.arithmetic.of_library
        return self.through(result, inputs, _SLOPES[function](*values, result), roundings)

    def __array_function__(self, function: Any, _types: Any, inputs: Any, _keywords: Any) -> Any:
        assert function is np.where
        values = list(map(value_of, inputs))
        return self.through(np.where(*values), inputs[1:], (values[0] != 0, values[0] == 0), 0)

    def through(self, result: Any, inputs: Any, slopes: Any, roundings: int) -> "Rounded":
        """Return a result, with the errors of its inputs times their slopes, and so many roundings of its own."""
        spread = roundings and self.arithmetic.rounding(result)
        spread = spread * roundings if roundings > 1 else spread
        for each, slope in zip(inputs, slopes, strict=True):
            if isinstance(each, Rounded) and isinstance(slope, int):
                spread = spread + each.spread
            elif isinstance(each, Rounded):
                passed = each.spread * (slope * slope)
                # A mask's error is beyond the range, and its slope is zero. fmax makes 0 of their product.
                spread = spread + (passed if np.ndim(slope) == 0 else np.fmax(passed, 0, out=passed))
        return Rounded(result, spread, self.arithmetic)

    def sum(self, axis: Any, keepdims: bool) -> "Rounded":
        total, squares = self.value.sum(axis, keepdims=keepdims), np.square(self.value).sum(axis, keepdims=keepdims)
        own = self.arithmetic.summing(self.value.size // total.size, squares, total)
        return Rounded(total, self.spread.sum(axis, keepdims=keepdims) + own, self.arithmetic)

    def mean(self, axis: Any, keepdims: bool) -> "Rounded":
        total = self.sum(axis, keepdims)
        count = self.value.size // total.value.size
        return Rounded(total.value / count, total.spread / count**2, self.arithmetic)

    def max(self, axis: Any, keepdims: bool) -> Any:
        return self.value.max(axis, keepdims=keepdims)

    def __getitem__(self, index: Any) -> "Rounded":
        return Rounded(self.value[index], self.spread[index], self.arithmetic)

    @property
    def mT(self) -> "Rounded":  # noqa: N802 - NumPy's name
        return Rounded(self.value.mT, self.spread.mT, self.arithmetic)

    def _product(self, a: "Rounded", b: "Rounded", result: Any) -> "Rounded":
        a_squared, b_squared = np.square(a.value), np.square(b.value)
        own = self.arithmetic.summing(a.value.shape[-1], a_squared @ b_squared, result)
        return Rounded(result, a.spread @ b_squared + a_squared @ b.spread + own, self.arithmetic)


def value_of(x: Values) -> Any:
    return x.value if isinstance(x, Rounded) else x


def kept_wide(x: Values) -> Values:
    """Return a step of a fused attention, without its error if the kernel keeps it in float32."""
    return Rounded(x.value, 0, x.arithmetic) if isinstance(x, Rounded) and x.arithmetic.has_wide_scores else x


def erf(x: Values) -> Values:
    """Return the error function, which NumPy lacks. Importing SciPy for it would add a fifth of a second a worker."""
    if isinstance(x, Rounded):
        return x.through(
            erf(x.value), [x], [2 / math.sqrt(math.pi) * np.exp(-np.square(x.value))], x.arithmetic.of_library
        )
    size = np.minimum(np.abs(x), _ERF_END)
    nodes = np.rint(size * _ERF_STEPS)
    at, index = nodes / _ERF_STEPS, nodes.astype(np.intp)
    step, (values, slopes) = size - at, (table.take(index, mode="clip") for table in _erf_tables(x.dtype))
    return np.copysign(values + slopes * step * (1 - at * step + (2 * at * at - 1) / 3 * step * step), x)


@cache
def _erf_tables(dtype: Any) -> tuple[Any, Any]:
    nodes = np.arange(_ERF_END * _ERF_STEPS + 1) / _ERF_STEPS
    values, slopes = np.array(list(map(math.erf, nodes.tolist()))), 2 / math.sqrt(math.pi) * np.exp(-nodes * nodes)
    return values.astype(dtype), slopes.astype(dtype)


def _is_power_of_two(number: object) -> bool:
    return isinstance(number, int | float) and abs(math.frexp(number)[0]) == 0.5
