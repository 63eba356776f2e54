"""The nodes of ONNX that only move elements. Each formula is a view of the operands."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from tensordrift.ops.calls import Call, require
from tensordrift.ops.computations import Computation, blockwise
from tensordrift.ops.formula import Formula, same
from tensordrift.tensors.taken import take
from tensordrift.tensors.transforms import concatenate, normal_axis, permute, reshape
from tensordrift.tensors.views import View


@dataclass(frozen=True)
class Move(Formula):
    """Its `axes` are those of a node's attributes, so that the golden's hold for the target."""

    label: str
    moved: Callable[[Call, tuple[int, ...]], View]
    axes: tuple[int, ...] = ()

    @property
    def name(self) -> str:
        return self.label

    def __str__(self) -> str:
        return f"a {self.label}" + f" with axes {self.axes}" * bool(self.axes)

    def forward(self, call: Call) -> Sequence[Computation]:
        require(call.output == 0)
        return [blockwise(same, [self.moved(call, self.axes)], call.result)]


def reshaped(call: Call, _: tuple[int, ...]) -> View:
    return reshape(call.real("input"), call.result.shape)


def expanded(call: Call, _: tuple[int, ...]) -> View:
    x, shape = call.real("input"), call.result.shape
    x = reshape(x, (1,) * (len(shape) - len(x.shape)) + x.shape)
    for axis, size in enumerate(shape):
        x = take(x, axis, np.zeros(size, int)) if x.shape[axis] == 1 < size else x
    return x


def transposed(call: Call, axes: tuple[int, ...]) -> View:
    x = call.real("input")
    return permute(x, axes or range(len(x.shape))[::-1])


def joined(call: Call, axes: tuple[int, ...]) -> View:
    return concatenate([call.real(str(at)) for at in range(len(call.tensors))], axes[0])


def gathered(call: Call, axes: tuple[int, ...]) -> View:
    table, index = call.real("weight"), call.tensor("input").read_all().astype(np.int64)
    axis = normal_axis(axes[0], table.shape)
    return reshape(take(table, axis, np.atleast_1d(index) % table.shape[axis]), call.result.shape)


def sliced(call: Call, _: tuple[int, ...]) -> View:
    x, starts, ends = call.real("input"), listed(call, "starts"), listed(call, "ends")
    require(call.optional("starts"))  # before opset 10 they are attributes
    axes, steps = listed(call, "axes") or range(len(starts)), listed(call, "steps") or [1] * len(starts)
    for axis, *bounds in zip(axes, starts, ends, steps, strict=True):
        x = take(x, normal_axis(axis, x.shape), np.arange(x.shape[axis])[slice(*bounds)])
    return x


def listed(call: Call, name: str) -> tuple[int, ...]:
    """Return the integers of an attribute, or of the operand that later opsets have in its place."""
    value = call.get(name, ())
    return tuple(map(int, np.ravel(value.read_all() if isinstance(value, View) else value)))
