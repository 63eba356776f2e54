"""Pooling, over a view of the input's windows."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from tensordrift.ops.calls import Call, require
from tensordrift.ops.computations import Computation, blockwise
from tensordrift.ops.formula import Formula
from tensordrift.ops.rounded import Values
from tensordrift.ops.spec import OpSpec, Trait
from tensordrift.tensors.taken import held, take
from tensordrift.tensors.transforms import reshape
from tensordrift.tensors.views import Array


def largest(windows: Values, taps: tuple[int, ...]) -> Values:
    return windows.max(taps, keepdims=True)


def share(windows: Values, *counts: Values) -> Values:
    for count in counts:
        windows = windows / count
    return windows


@dataclass(frozen=True)
class Pooling(Formula):
    is_max: bool
    axes: int  # the last ones
    size: tuple[int, ...] = ()  # none: adaptive
    stride: tuple[int, ...] = ()
    padding: tuple[int, ...] = ()
    dilation: tuple[int, ...] = ()
    counts_padding: bool = True

    @property
    def name(self) -> str:
        return f"{'max' if self.is_max else 'average'} pooling"

    def __str__(self) -> str:
        if not self.size:
            return f"adaptive {self.name}"
        counted = "" if self.is_max else f", {'counted' if self.counts_padding else 'not counted'}"
        return f"{self.name} over {self.size} with stride {self.stride} and padding {self.padding}{counted}"

    def forward(self, call: Call) -> Sequence[Computation]:
        windows, shape = call.real("input"), call.result.shape
        first = len(shape) - self.axes
        require(call.output == 0 and first >= 0 and len(windows.shape) == len(shape))
        counts = []
        for axis in reversed(range(self.axes)):
            index, count = self._windows(axis, windows.shape[first + axis], shape[first + axis])
            windows = take(windows, first + axis, index, -np.inf if self.is_max else 0)
            counts.append(held(count.reshape(-1, *[1] * (2 * (self.axes - axis) - 1))))
        result = reshape(call.result, (*shape[:first], *(each for size in shape[first:] for each in (size, 1))))
        taps = tuple(range(first + 1, len(windows.shape), 2))
        if self.is_max:
            return [blockwise(largest, [windows], result, whole=taps, taps=taps)]
        return [blockwise(share, [windows, *counts], result, summed=taps)]

    def neighbours(self, call: Call) -> Iterator[Formula]:
        yield from (replace(self, counts_padding=not self.counts_padding), replace(self, is_max=not self.is_max))

    def _windows(self, axis: int, large: int, small: int) -> tuple[Array, Array]:
        """Return the index of each place's taps, and the number that an average of them divides by."""
        places = np.arange(small)[:, None]
        if not self.size:
            starts, ends = places * large // small, -(-(places + 1) * large // small)
            index = starts + np.arange((ends - starts).max())
            return np.where(index < ends, index, -1), ends - starts
        padding = self.padding[axis]
        require(0 < self.size[axis] <= large + 2 * padding + self.stride[axis] <= 4 * large + self.stride[axis])
        index = places * self.stride[axis] + np.arange(self.size[axis]) * self.dilation[axis] - padding
        return index, (index < large + padding if self.counts_padding else (index >= 0) & (index < large)).sum(1)


def _axes(call: Call) -> int:
    """Return the number of axes that the name gives, as in max_pool2d."""
    return int(call.type.lower().rstrip("_d")[-1])


def _windowed(call: Call, is_max: bool) -> Iterator[Formula]:
    axes = _axes(call)
    require(call.get("divisor_override") is None)
    size, padding = call.integers("kernel_size", axes), call.integers("padding", axes, 0)
    stride = call.integers("stride", axes) if call.get("stride") else size
    dilation = call.integers("dilation", axes, 1) if is_max else (1,) * axes
    yield Pooling(is_max, axes, size, stride, padding, dilation, bool(call.get("count_include_pad", True)))


def _adaptive(call: Call, is_max: bool) -> Iterator[Formula]:
    yield Pooling(is_max, _axes(call))


def guesses(call: Call) -> Iterator[Formula]:
    large, small = call.real("input").shape, call.result.shape
    axes = len(large) - 2
    require(0 < axes <= 3 and len(small) == len(large) and large[:2] == small[:2] and len(call.tensors) == 1)
    for size, stride, pads in itertools.product((2, 3, 4, 5, 7, 9, 13), (2, 1, 3, 4), (True, False)):
        padding = size // 2 * pads
        reach = [(length + 2 * padding - size) / stride + 1 for length in large[2:]]
        if all(abs(exact - length) < 1 for exact, length in zip(reach, small[2:], strict=True)):
            found = Pooling(True, axes, (size,) * axes, (stride,) * axes, (padding,) * axes, (1,) * axes)
            yield from (found, replace(found, is_max=False), replace(found, is_max=False, counts_padding=False))
    if small != large:
        yield from (Pooling(False, axes), Pooling(True, axes))


def _spec(name: str, class_name: str, settings: str, formulas: Values) -> OpSpec:
    is_max = "max" in name
    names, classes = (" ".join(f"{stem}{axes}d" for axes in (1, 2, 3)) for stem in (name, class_name))
    found: Values = {"signature": f"input {settings}", "formulas": partial(formulas, is_max=is_max), "guesses": guesses}
    return OpSpec("pooling", Trait.KINKED if is_max else Trait.CANCELS, names, classes=classes, **found)


SPECS = (
    _spec("max_pool", "MaxPool", "kernel_size stride padding dilation ceil_mode return_indices", _windowed),
    _spec("avg_pool", "AvgPool", "kernel_size stride padding ceil_mode count_include_pad divisor_override", _windowed),
    _spec("adaptive_max_pool", "AdaptiveMaxPool", "output_size return_indices", _adaptive),
    _spec("adaptive_avg_pool", "AdaptiveAvgPool", "output_size", _adaptive),
    OpSpec("pooling", Trait.CANCELS, words="avgpool avgpooling", guesses=guesses),
    OpSpec("pooling", Trait.KINKED, words="maxpool maxunpool pooling", guesses=guesses),
)
