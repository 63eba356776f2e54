"""Softmax and cross-entropy."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from tensordrift.ops.activations import SQUASHES
from tensordrift.ops.calls import Call, require
from tensordrift.ops.computations import Computation, blockwise
from tensordrift.ops.formula import Formula, spelled
from tensordrift.ops.rounded import Values
from tensordrift.ops.spec import OpSpec, Trait
from tensordrift.tensors import dtypes
from tensordrift.tensors.taken import held
from tensordrift.tensors.transforms import normal_axis, reshape
from tensordrift.tensors.views import View

_CASCADE = 32  # PyTorch on a CPU adds losses up in their own dtype, in levels of 16


def log_softmax(x: Values, axis: int) -> Values:
    shifted = x - x.max(axis, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


def softmax(x: Values, axis: int) -> Values:
    powers = np.exp(x - x.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


def masked_softmax(x: Values, mask: Values, axis: int, scale: float) -> Values:
    return softmax(np.where(mask, -1e4, x * scale), axis)


def softmax_gradient(x: Values, dy: Values, axis: int) -> Values:
    return (y := softmax(x, axis)) * (dy - (dy * y).sum(axis, keepdims=True))


def log_softmax_gradient(x: Values, dy: Values, axis: int) -> Values:
    return dy - np.exp(log_softmax(x, axis)) * dy.sum(axis, keepdims=True)


def cross_entropy(x: Values, labels: Values, classes: Values, ignored: int, smoothing: float, count: int) -> Values:
    logs = log_softmax(x, 1)
    losses = -np.where(labels == classes, logs, 0).sum(1, keepdims=True)
    if smoothing:
        losses = (1 - smoothing) * losses - smoothing * logs.mean(1, keepdims=True)
    return np.where(labels == ignored, 0, losses) / count


@dataclass(frozen=True)
class Softmax(Formula):
    axis: int
    is_log: bool = False
    scale: float | None = None  # of Ascend's fused one, which also takes a mask

    @property
    def name(self) -> str:
        return "log-softmax" if self.is_log else "softmax"

    def __str__(self) -> str:
        return f"the {self.name} over axis {self.axis}"

    def forward(self, call: Call) -> Sequence[Computation]:
        x = call.real("input")
        require(call.output == 0 and x.shape == call.result.shape)
        axis = normal_axis(self.axis, x.shape)
        if self.scale is not None:
            operands = x, call.tensor("mask")
            return [blockwise(masked_softmax, operands, call.result, whole=[axis], axis=axis, scale=self.scale)]
        return [blockwise(log_softmax if self.is_log else softmax, [x], call.result, whole=[axis], axis=axis)]

    def backward(self, call: Call, arriving: View, operand: str) -> Sequence[Computation]:
        require(operand == "input" and self.scale is None)
        x, function = call.real("input"), log_softmax_gradient if self.is_log else softmax_gradient
        axis = normal_axis(self.axis, x.shape)
        return [blockwise(function, [x, arriving], call.result, whole=[axis], axis=axis)]


@dataclass(frozen=True)
class CrossEntropy(Formula):
    reduction: str
    ignored: int = -100
    smoothing: float = 0
    classes_last: bool = False
    labels: str = "target"
    name = "cross-entropy"

    def __str__(self) -> str:
        return f"the cross-entropy with reduction {self.reduction} and smoothing {spelled(self.smoothing)}"

    def forward(self, call: Call) -> Sequence[Computation]:
        x, labels = call.real("input"), call.tensor(self.labels)
        require(call.output == 0 and dtypes.is_discrete(labels.dtype) and len(x.shape) == len(labels.shape) + 1 > 1)
        shape = (-1, x.shape[-1], 1) if self.classes_last else (*x.shape[:2], math.prod(x.shape[2:]))
        x, labels = reshape(x, shape), reshape(labels, (shape[0], 1, shape[2]))
        count = np.count_nonzero(labels.read_all() != self.ignored) if self.reduction.startswith("mean") else 1
        summed = () if self.reduction == "none" else (0, 2)
        result = reshape(call.result, (1, 1, 1) if summed else labels.shape)
        operands = x, labels, held(np.arange(x.shape[1])[:, None])
        count = math.prod(labels.shape) if self.reduction == _OF_ALL else int(count)
        how: Values = {"ignored": self.ignored, "smoothing": self.smoothing, "count": count}
        return [replace(blockwise(cross_entropy, operands, result, whole=[1], summed=summed, **how), running=_CASCADE)]

    def neighbours(self, call: Call) -> Iterator[Formula]:
        yield from (replace(self, reduction=reduction) for reduction in ("mean", "sum", _OF_ALL))
        yield from (replace(self, smoothing=smoothing) for smoothing in (0, 0.1))


_OF_ALL = "mean over ignored labels too"


def _softmax(call: Call, is_log: bool = False) -> Iterator[Formula]:
    yield Softmax(call.integers("dim", 1)[0], is_log)


def _masked(call: Call) -> Iterator[Formula]:
    require(not call.setting("fixed_triu_mask"))
    yield Softmax(-1, scale=call.number("scale", 1))


def _cross_entropy(call: Call) -> Iterator[Formula]:
    require(all(call.get(name) is None for name in ("weight", "size_average", "reduce")))
    ignored, smoothing = call.integers("ignore_index", 1, -100)[0], call.number("label_smoothing", 0)
    yield CrossEntropy(str(call.setting("reduction", "mean")), ignored, smoothing)


def guesses(call: Call) -> Iterator[Formula]:
    if call.real("input").shape == (call.arriving or call.result).shape:
        yield from (Softmax(axis, is_log) for axis in (-1, 1) for is_log in (False, True))
    for labels in [name for name, view in call.tensors.items() if dtypes.is_discrete(view.dtype)][:1]:
        for reduction in "mean", "sum", "none":
            yield from (CrossEntropy(reduction, classes_last=last, labels=labels) for last in (False, True))


_OF_SOFTMAX: Values = {"signature": "input dim _stacklevel dtype", "guesses": guesses}
_LOSS = Trait.CANCELS | Trait.AMPLIFIES
SPECS = (
    OpSpec("softmax", SQUASHES, "softmax softmaxv2", classes="Softmax", formulas=_softmax, **_OF_SOFTMAX),
    OpSpec(
        "softmax",
        SQUASHES,
        "log_softmax logsoftmaxv2",
        classes="LogSoftmax",
        formulas=partial(_softmax, is_log=True),
        **_OF_SOFTMAX,
    ),
    OpSpec(
        "softmax", SQUASHES, "npu_scaled_masked_softmax", signature="input mask scale fixed_triu_mask", formulas=_masked
    ),
    OpSpec("softmax", SQUASHES, words="softmax logsoftmax", guesses=guesses),
    OpSpec(
        "loss",
        _LOSS,
        "cross_entropy",
        classes="CrossEntropyLoss",
        signature="input target weight size_average ignore_index reduce reduction label_smoothing",
        formulas=_cross_entropy,
        guesses=guesses,
    ),
    OpSpec("loss", _LOSS, words="loss entropy crossentropy", guesses=guesses),
    OpSpec("loss", _LOSS | Trait.KINKED, words="l1loss"),
)
