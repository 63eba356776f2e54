"""Convolutions, as products of the weight with a view of the input's windows."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tensordrift.ops import products
from tensordrift.ops.calls import Call, require
from tensordrift.ops.computations import Computation, Contraction, Labelled, contraction
from tensordrift.ops.formula import Formula, summed_to
from tensordrift.ops.spec import OpSpec
from tensordrift.tensors.taken import take
from tensordrift.tensors.transforms import permute, reshape
from tensordrift.tensors.views import Array, View

# Axes: n samples, g groups, c and o the channels of the large and of the small side, then taps and places.
_TAPS, _PLACES = "tuv", "pqr"
_MODES = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}
_DILATIONS = (1, 2, 3, 4, 5, 6, 8, 9, 12, 16, 18, 24, 32, 36)


@dataclass(frozen=True)
class Convolution(Formula):
    """A transposed one maps the small side to the large, as the gradient of a plain one does."""

    stride: tuple[int, ...]
    padding: tuple[int, ...]  # before the first place. What follows the last is known from the shapes
    dilation: tuple[int, ...]
    is_transposed: bool = False
    is_depthwise: bool = False
    is_pointwise: bool = False
    mode: str = "zeros"
    channels_last: bool = False  # NHWC, with HWIO weights
    rounds_operands = True

    @property
    def name(self) -> str:
        kind = "depthwise " * self.is_depthwise or "pointwise " * self.is_pointwise
        return f"{kind}{'transposed ' * self.is_transposed}convolution"

    def __str__(self) -> str:
        padding = f"{self.mode} padding {self.padding}"
        return f"a {self.name} with stride {self.stride}, dilation {self.dilation} and {padding}"

    def forward(self, call: Call) -> Sequence[Computation]:
        require(call.output == 0)
        large, weight, small = self._sides(call.real("input"), call.real("weight"), call.result)
        bias = call.optional("bias")
        added = Labelled(reshape(bias, (weight.shape[0], -1)), "gc" if self.is_transposed else "go") if bias else None
        return (self._to_large if self.is_transposed else self._to_small)(large, weight, small, added)

    def backward(self, call: Call, arriving: View, operand: str) -> Sequence[Computation]:
        x, weight = (call.result if name == operand else call.real(name) for name in ("input", "weight"))
        large, weight, small = self._sides(x, weight, arriving)
        if operand == "input":
            return (self._to_small if self.is_transposed else self._to_large)(large, weight, small, None)
        if operand == "weight":
            found = contraction(self._windows(large, weight, small), self._places(small, "o"), self._taps(weight))
            return [self._marked(found, weight)]
        require(operand == "bias" and not self.channels_last)
        return [summed_to(arriving, call.result, (math.prod(call.result.shape), *[1] * len(self.stride)))]

    def neighbours(self, call: Call) -> Iterator[Formula]:
        return (replace(self, mode=mode) for mode in ("zeros", *_MODES))

    def _sides(self, x: View, weight: View, y: View) -> tuple[View, View, View]:
        """Return the large side as [n, g, c, ...], the weight as [g, o, c, ...], the small as [n, g, o, ...]."""
        axes = len(self.stride)
        require(len(weight.shape) == axes + 2 and len(x.shape) == len(y.shape) > axes)
        require(min(*self.stride, *self.dilation) > 0)
        if self.channels_last:
            x, weight, y = _channels_first(x, weight, y)
        large, small = (y, x) if self.is_transposed else (x, y)
        outputs, inputs, *taps = weight.shape
        groups = large.shape[-axes - 1] // inputs
        require(groups and large.shape[-axes - 1] == groups * inputs and small.shape[-axes - 1] == outputs)
        large, small = (
            reshape(v, (-1, groups, v.shape[-axes - 1] // groups, *v.shape[-axes:])) for v in (large, small)
        )
        return large, reshape(weight, (groups, -1, inputs, *taps)), small

    def _to_small(self, large: View, weight: View, small: View, bias: Labelled | None) -> list[Contraction]:
        windows = self._windows(large, weight, small)
        return [self._marked(contraction(windows, self._taps(weight), self._places(small, "o"), bias), weight)]

    def _to_large(self, large: View, weight: View, small: View, bias: Labelled | None) -> list[Contraction]:
        """Return a product for each phase of the stride: the places of one phase are reached by the same taps."""
        require(self.mode == "zeros")
        parts = []
        for phases in itertools.product(*map(range, map(min, self.stride, large.shape[3:]))):
            windows, kernel, result = small, weight, large
            for axis, phase in reversed(list(enumerate(phases))):
                stride, at = self.stride[axis], 3 + axis
                places = np.arange(phase, large.shape[at], stride)
                reach = places + self.padding[axis] - self.dilation[axis] * np.arange(weight.shape[at])[:, None]
                taps = np.flatnonzero(reach[:, 0] % stride == 0)
                windows = take(windows, at, reach[taps] // stride if len(taps) else np.full((1, len(places)), -1))
                if stride > 1:
                    kernel, result = take(kernel, at, taps if len(taps) else np.array([-1])), take(result, at, places)
            part = contraction(self._of_windows(windows, "o"), self._taps(kernel), self._places(result, "c"), bias)
            # PyTorch's plain kernel adds the taps up in the result's dtype.
            parts.append(replace(self._marked(part, weight), partials=math.prod(kernel.shape[3:])))
        return parts

    def _windows(self, large: View, weight: View, small: View) -> Labelled:
        for axis in reversed(range(len(self.stride))):
            taps, places = np.arange(weight.shape[3 + axis])[:, None], np.arange(small.shape[3 + axis])
            index = places * self.stride[axis] + taps * self.dilation[axis] - self.padding[axis]
            large = take(large, 3 + axis, self._padded(index, large.shape[3 + axis]))
        return self._of_windows(large, "c")

    def _padded(self, index: Array, size: int) -> Array:
        if self.mode == "zeros":
            return index
        require(self.mode in _MODES and (width := int(max(-index.min(), index.max() - size + 1, 0))) <= size)
        padded: Array = np.pad(np.arange(size), width, _MODES[self.mode])  # type: ignore[call-overload]
        return padded.take(index + width)

    def _marked(self, found: Contraction, weight: View) -> Contraction:
        return replace(found, is_transformed=math.prod(weight.shape[3:]) > 1 and max(self.stride) == 1)

    def _of_windows(self, view: View, channels: str) -> Labelled:
        return Labelled(view, f"ng{channels}" + "".join(map(str.__add__, _TAPS, _PLACES[: len(self.stride)])))

    def _taps(self, weight: View) -> Labelled:
        return Labelled(weight, "goc" + _TAPS[: len(self.stride)])

    def _places(self, view: View, channels: str) -> Labelled:
        return Labelled(view, f"ng{channels}" + _PLACES[: len(self.stride)])


def _channels_first(x: View, weight: View, y: View) -> tuple[View, View, View]:
    last = len(weight.shape) - 1
    order = (0, last, *range(1, last))
    return permute(x, order), permute(weight, (last, last - 1, *range(last - 1))), permute(y, order)


def _recorded(call: Call, is_transposed: bool = False) -> Iterator[Formula]:
    _, inputs, *taps = call.tensor("weight").shape
    if not taps:
        yield from products.linear_of_transposed(call)  # Hugging Face's Conv1D
        return
    stride, dilation = call.integers("stride", len(taps), 1), call.integers("dilation", len(taps), 1)
    if isinstance(word := call.setting("padding"), str):
        padding = tuple((word == "same") * apart * (size - 1) // 2 for apart, size in zip(dilation, taps, strict=True))
    else:
        padding = call.integers("padding", len(taps), 0)
    kinds = inputs == 1 and call.number("groups", 1) > 1, max(taps) == 1
    yield Convolution(stride, padding, dilation, is_transposed, *kinds, str(call.get("padding_mode", "zeros")))


def _transposed(call: Call) -> Iterator[Formula]:
    return _recorded(call, is_transposed=True)


def guesses(call: Call) -> Iterator[Formula]:
    """Yield the usual geometries that give the shapes."""
    x, weight, y = call.real("input"), call.real("weight"), call.arriving or call.result
    axes = len(weight.shape) - 2
    require(0 < axes <= len(_TAPS) and len(x.shape) == len(y.shape) == axes + 2)
    for dilation, channels_last, is_transposed in itertools.product(_DILATIONS, (False, True), (False, True)):
        first, kernel, last = _channels_first(x, weight, y) if channels_last else (x, weight, y)
        large, small = (last, first) if is_transposed else (first, last)
        if small.shape[1] != kernel.shape[0] or large.shape[1] % kernel.shape[1]:
            continue
        spans = [dilation * (taps - 1) + 1 for taps in kernel.shape[2:]]
        apart = tuple(dilation if span > 1 else 1 for span in spans)
        of_axes = [list(_geometries(*each)) for each in zip(large.shape[2:], small.shape[2:], spans, strict=True)]
        kinds = kernel.shape[1] == 1 < large.shape[1], max(spans) == 1
        for chosen in itertools.islice(itertools.product(*of_axes), 64):
            stride, padding = zip(*chosen, strict=True)
            yield Convolution(stride, padding, apart, is_transposed, *kinds, channels_last=channels_last)


def _geometries(large: int, small: int, span: int) -> Iterator[tuple[int, int]]:
    """Yield each stride and padding that gives the small side's length: even, none, TensorFlow's, or causal."""
    for stride in range(1, max(span, 4) + 1):
        needed = max((small - 1) * stride + span - large, 0)
        for before, both in (span // 2, span // 2 * 2), (0, 0), (-(-needed // 2), needed), (needed // 2, needed):
            if both <= span and (large + both - span) // stride + 1 == small:
                yield stride, before
        for both in span - 1, 2 * span - 2:
            if (large + both - span) // stride + 1 == small:
                yield stride, span - 1


SPECS = (
    OpSpec(
        "convolution",
        names="conv1d conv2d conv3d",
        classes="Conv1d Conv2d Conv3d Conv1D",
        signature="input weight bias stride padding dilation groups",
        formulas=_recorded,
        guesses=guesses,
    ),
    OpSpec(
        "convolution",
        names="conv_transpose1d conv_transpose2d conv_transpose3d",
        classes="ConvTranspose1d ConvTranspose2d ConvTranspose3d",
        signature="input weight bias stride padding output_padding groups dilation",
        formulas=_transposed,
        guesses=guesses,
    ),
    OpSpec(
        "convolution",
        words="convtranspose conv2dtranspose conv3dtranspose conv2dbackprop conv3dbackprop",
        last_words="conv1d conv2d conv3d",
        signature="input weight bias",
        guesses=guesses,
    ),
)
