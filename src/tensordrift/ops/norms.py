"""Norms: layer, RMS, group and batch."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import partial

import numpy as np

from tensordrift.ops.calls import Call, require
from tensordrift.ops.computations import Blockwise, Computation, blockwise
from tensordrift.ops.formula import Formula, Offer, spelled, summed_to
from tensordrift.ops.rounded import Values
from tensordrift.ops.spec import OpSpec
from tensordrift.tensors import dtypes
from tensordrift.tensors.boxes import Shape, squeezed
from tensordrift.tensors.transforms import reshape
from tensordrift.tensors.views import View
from tensordrift.vocabulary import Kind

_EPSILONS = (1e-5, 1e-6, 1e-12, 1e-8, 1e-7, 1e-3, 1e-4)  # by how often models have them
_RARE_EPSILONS = (0, 1e-10, 1e-9, 1e-2, 1e-1, 1)
_EPSILON_NAMES = ("eps", "variance_epsilon", "epsilon")
_BATCH_NORMS = "BatchNorm1d BatchNorm2d BatchNorm3d"

Axes = tuple[int, ...]


class Over(Enum):
    """What the statistics are taken over."""

    LAST = auto()  # some last axes
    CHANNELS = auto()  # axis 1
    GROUP = auto()
    BATCH = auto()
    RUNNING = auto()  # nothing: they are a batch norm's buffers


def normalised(x: Values, mean: Values, variance: Values, axes: Axes, eps: float, centred: bool) -> Values:
    if variance is not None:
        deviation = np.sqrt(variance + eps)
        return x / deviation - mean / deviation, deviation
    x = x - x.mean(axes, keepdims=True) if centred else x
    deviation = np.sqrt((x * x).mean(axes, keepdims=True) + eps)
    return x / deviation, deviation


def weighted(x: Values, weight: Values, offset: float) -> Values:
    return x if weight is None else x * (weight + offset if offset else weight)


def norm(
    x: Values, added: Values, mean: Values, variance: Values, weight: Values, bias: Values, offset: float, **how: Values
) -> Values:
    y = weighted(normalised(x if added is None else x + added, mean, variance, **how)[0], weight, offset)
    return y if bias is None else y + bias


def input_gradient(
    dy: Values, x: Values, mean: Values, variance: Values, weight: Values, offset: float, **how: Values
) -> Values:
    (unit, deviation), dy = normalised(x, mean, variance, **how), weighted(dy, weight, offset)
    if variance is None:
        along = unit * (dy * unit).mean(how["axes"], keepdims=True)
        dy = dy - (along + dy.mean(how["axes"], keepdims=True) if how["centred"] else along)
    return dy / deviation


def weight_gradient(dy: Values, x: Values, mean: Values, variance: Values, shared: Axes, **how: Values) -> Values:
    unit, deviation = normalised(x, mean, variance, **how)
    if not shared:
        return dy * unit
    # Along these axes all terms have one mean, and so share its rounding error.
    mean = x.mean(how["axes"], keepdims=True) if mean is None else mean
    return ((dy * x).sum(shared, keepdims=True) - mean * dy.sum(shared, keepdims=True)) / deviation


@dataclass(frozen=True)
class Norm(Formula):
    over: Over
    eps: float
    count: int = 1  # of the last axes, or of the groups
    centred: bool = True
    offset: float = 0  # added to the weight
    added: str = ""  # the operand that is added to the input first

    @property
    def name(self) -> str:
        kinds = {Over.GROUP: "group", Over.BATCH: "batch", Over.RUNNING: "frozen batch"}
        return f"{kinds.get(self.over, 'layer' if self.centred else 'RMS')} norm"

    def has_guessed_number(self, call: Call) -> bool:
        return not any(map(call.has, _EPSILON_NAMES))

    def __str__(self) -> str:
        of = {Over.GROUP: f" of {self.count} groups", Over.CHANNELS: " over axis 1"}
        return self.name + of.get(self.over, "") + " times 1 + weight" * bool(self.offset)

    def forward(self, call: Call) -> Sequence[Computation]:
        require(call.output == 0 and call.result.shape == call.tensor("input").shape)
        shape, of_weight, axes = self._layout(call)
        x, added = (view and reshape(view, shape) for view in (call.real("input"), call.optional(self.added)))
        operands = x, added, *self._small(call, of_weight, "weight", "bias")
        how = self._settings(axes)
        return [blockwise(norm, operands, reshape(call.result, shape), whole=axes, offset=self.offset, **how)]

    def backward(self, call: Call, arriving: View, operand: str) -> Sequence[Computation]:
        require(not self.added and arriving.shape == call.tensor("input").shape)
        shape, of_weight, axes = self._layout(call)
        dy, x, how = reshape(arriving, shape), reshape(call.real("input"), shape), self._settings(axes)
        if operand == "bias":
            return [self._marked(summed_to(dy, call.result, of_weight))]
        if operand == "input":
            operands, result = (dy, x, *self._small(call, of_weight, "weight")), reshape(call.result, shape)
            return [blockwise(input_gradient, operands, result, whole=axes, offset=self.offset, **how)]
        require(operand == "weight")
        operands, result = (dy, x, *self._small(call, of_weight)), reshape(call.result, of_weight)
        summed = [axis for axis, size in enumerate(of_weight) if size == 1]
        shared = tuple(axis for axis in summed if shape[axis] > 1 and (axis in axes or self.over is Over.RUNNING))
        how["shared"] = shared if self.centred else ()
        return [self._marked(blockwise(weight_gradient, operands, result, whole=axes, summed=summed, **how))]

    def neighbours(self, call: Call) -> Iterator[Formula]:
        yield from (replace(self, eps=eps) for eps in (*_epsilons(call), *_RARE_EPSILONS))

    def against(self, right: Formula, whose: str) -> tuple[Kind, str]:
        if isinstance(right, Norm) and replace(self, eps=right.eps) == right:
            return Kind.ARGUMENT, f"epsilon {spelled(self.eps)} against {spelled(right.eps)}"
        return super().against(right, whose)

    def _marked(self, gradient: Blockwise) -> Blockwise:
        # PyTorch's layer norm on a CPU adds up its parameters' gradients in their own dtype, token by token.
        return (
            replace(gradient, running=gradient.terms)
            if self.over in (Over.LAST, Over.CHANNELS) and self.centred
            else gradient
        )

    def _settings(self, axes: Axes) -> dict[str, Values]:
        return {"axes": axes, "eps": self.eps, "centred": self.centred}

    def _small(self, call: Call, shape: Shape, *names: str) -> list[View | None]:
        """Return the running mean and variance, if they are used, and the named operands, all in the weight's shape."""
        running = [call.real(name) if self.over is Over.RUNNING else None for name in ("running_mean", "running_var")]
        return [view and reshape(view, shape) for view in (*running, *map(call.optional, names))]

    def _layout(self, call: Call) -> tuple[Shape, Shape, Axes]:
        """Return the shape to give the input, that to give the weight, and the axes of the statistics."""
        shape = call.tensor("input").shape
        if self.over is Over.LAST:
            require(0 < self.count <= len(shape))
            first = len(shape) - self.count
            return shape, (1,) * first + shape[first:], tuple(range(first, len(shape)))
        samples, channels, *rest = shape
        if self.over is Over.GROUP:
            require(self.count > 0 and channels % self.count == 0)
            split = self.count, channels // self.count
            return (samples, *split, math.prod(rest)), (1, *split, 1), (2, 3)
        axes = {Over.CHANNELS: (1,), Over.BATCH: (0, 2), Over.RUNNING: ()}[self.over]
        return (samples, channels, math.prod(rest)), (1, channels, 1), axes


def _epsilons(call: Call) -> list[float]:
    recorded = [value for name in _EPSILON_NAMES if isinstance(value := call.get(name), float)]
    return [*recorded, *_EPSILONS]


def _last_axes(call: Call) -> int:
    return len(shape) if isinstance(shape := call.setting("normalized_shape"), tuple | list) else 1


def _layer(call: Call) -> Iterator[Formula]:
    yield Norm(Over.LAST, call.number("eps", 1e-5), _last_axes(call))


def _rms(call: Call) -> Iterator[Formula]:
    # With no epsilon, PyTorch takes that of the input's dtype, or of the one that it computes in.
    for dtype in call.real("input").dtype, "float32":
        yield Norm(Over.LAST, call.number("eps", dtypes.limits(dtype)["eps"]), _last_axes(call), centred=False)


def _npu_rms(call: Call, added: str = "") -> Iterator[Formula]:
    yield Norm(Over.LAST, call.number("epsilon", 1e-6), len(call.tensor("weight").shape), centred=False, added=added)


def _group(call: Call) -> Iterator[Formula]:
    yield Norm(Over.GROUP, call.number("eps", 1e-5), call.integers("num_groups", 1)[0])


def _batch(call: Call) -> Iterator[Formula]:
    by_batch = call.setting("training", False) or call.get("track_running_stats") is False
    yield Norm(Over.BATCH if by_batch else Over.RUNNING, call.number("eps", 1e-5))


def _instance(call: Call) -> Iterator[Formula]:
    require(not call.setting("track_running_stats"))
    yield Norm(Over.GROUP, call.number("eps"), call.tensor("input").shape[1])


def guesses(call: Call) -> Iterator[Formula]:
    """Yield the norms that the shapes allow, the likeliest first."""
    shape, weight = call.real("input").shape, call.optional("weight")
    require(shape and (call.arriving or call.result).shape == shape)
    own = squeezed(weight.shape) if weight else shape[-1:]
    kinds = []
    if own and shape[-len(own) :] == own:
        others = [
            name for name, view in call.tensors.items() if view.shape == shape and name not in ("input", "weight")
        ]
        for added, centred in itertools.product([*others[:1], ""], (True, False)):
            kinds.append(Norm(Over.LAST, 0, len(own), centred, added=added))
    if len(shape) > 1 and (weight is None or own == shape[1:2]):
        kinds += [Norm(Over.RUNNING, 0)] * ("running_var" in call.tensors)
        if len(shape) > 2 and call.type not in _BATCH_NORMS.split():
            kinds += [Norm(Over.CHANNELS, 0), Norm(Over.CHANNELS, 0, centred=False)]
            kinds += [Norm(Over.GROUP, 0, groups) for groups in range(1, shape[1] + 1) if shape[1] % groups == 0]
        kinds.append(Norm(Over.BATCH, 0))
    for eps, kind in itertools.product(_epsilons(call), kinds):
        yield replace(kind, eps=eps)
        if weight and kind.over is Over.LAST:
            yield replace(kind, eps=eps, offset=1)


def _spec(names: str, signature: str, formulas: Offer, classes: str = "") -> OpSpec:
    return OpSpec("norm", names=names, classes=classes, signature=signature, formulas=formulas, guesses=guesses)


_OF_BATCH = "running_mean running_var"
SPECS = (
    _spec("layer_norm", "input normalized_shape weight bias eps cudnn_enable", _layer, "LayerNorm"),
    _spec("rms_norm", "input normalized_shape weight eps", _rms, "RMSNorm"),
    _spec("npu_rms_norm", "input weight epsilon", _npu_rms),
    _spec("npu_add_rms_norm", "input residual weight epsilon", partial(_npu_rms, added="residual")),
    _spec("group_norm", "input num_groups weight bias eps cudnn_enabled", _group, "GroupNorm"),
    _spec(
        "Functional.batch_norm",
        f"input {_OF_BATCH} weight bias training momentum eps",
        _batch,
        _BATCH_NORMS,
    ),
    _spec("Torch.batch_norm", f"input weight bias {_OF_BATCH} training momentum eps cudnn_enabled", _batch),
    _spec("", "input", _instance, "InstanceNorm1d InstanceNorm2d InstanceNorm3d"),
    OpSpec(
        "norm",
        names="bninfer bninference bninferenced",
        words="layernorm rmsnorm groupnorm batchnorm instancenorm",
        signature=f"input weight bias {_OF_BATCH}",
        guesses=guesses,
    ),
)
