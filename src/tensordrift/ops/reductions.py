"""Reductions along some axes."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tensordrift.ops.calls import Call, require
from tensordrift.ops.computations import Computation, blockwise
from tensordrift.ops.formula import Formula
from tensordrift.ops.rounded import Values
from tensordrift.ops.spec import OpSpec, Trait
from tensordrift.tensors.boxes import squeezed
from tensordrift.tensors.transforms import normal_axis, reshape

Axes = tuple[int, ...]


def share(x: Values, count: int) -> Values:
    return x / count


def largest(x: Values, axes: Axes, count: float) -> Values:
    return x.max(axes, keepdims=True)


def least(x: Values, axes: Axes, count: float) -> Values:
    return -(-x).max(axes, keepdims=True)


def variance(x: Values, axes: Axes, count: float) -> Values:
    return np.square(x - x.mean(axes, keepdims=True)).sum(axes, keepdims=True) / count


def deviation(x: Values, axes: Axes, count: float) -> Values:
    return np.sqrt(variance(x, axes, count))


def length(x: Values, axes: Axes, count: float) -> Values:
    return np.sqrt(np.square(x).sum(axes, keepdims=True))


def logsumexp(x: Values, axes: Axes, count: float) -> Values:
    top = x.max(axes, keepdims=True)
    return top + np.log(np.exp(x - top).sum(axes, keepdims=True))


@dataclass(frozen=True)
class Reduction(Formula):
    label: str
    axes: Axes
    function: Callable[..., Values] | None = None  # None for a sum or a mean, which can be added up block by block
    correction: float = 0

    @property
    def name(self) -> str:
        return self.label

    def __str__(self) -> str:
        return f"the {self.label} over axes {self.axes}" + f" with correction {self.correction:g}" * bool(
            self.correction
        )

    def forward(self, call: Call) -> Sequence[Computation]:
        x = call.real("input")
        require(call.output == 0 and all(axis < len(x.shape) for axis in self.axes))
        kept = tuple(1 if axis in self.axes else size for axis, size in enumerate(x.shape))
        require(squeezed(kept) == squeezed(call.result.shape))
        result, count = reshape(call.result, kept), math.prod(x.shape) // math.prod(kept)
        if self.function is None:
            return [blockwise(share, [x], result, summed=self.axes, count=count if self.label == "mean" else 1)]
        return [blockwise(self.function, [x], result, whole=self.axes, axes=self.axes, count=count - self.correction)]

    def neighbours(self, call: Call) -> Iterator[Formula]:
        yield Reduction(self.label, self.axes, self.function, 1 - self.correction)


def guesses(call: Call) -> Iterator[Formula]:
    """Yield the sums and means that give the result's shape."""
    shape = call.real("input").shape
    require(len(shape) <= 6 and math.prod(call.result.shape) < math.prod(shape))
    for count in range(1, len(shape) + 1):
        for axes in itertools.combinations([axis for axis, size in enumerate(shape) if size > 1], count):
            yield from (Reduction("mean", axes), Reduction("sum", axes))


def _spec(
    family: str, traits: Trait, names: str, label: str, function: Callable[..., Values] | None, settings: str
) -> OpSpec:
    def recorded(call: Call) -> Iterator[Formula]:
        shape, dim = call.tensor("input").shape, call.setting("dim", ())
        require(not isinstance(dim, bool) and call.get("p", 2) in (2, "fro"))
        listed = range(len(shape)) if dim == () else call.integers("dim", len(dim) if isinstance(dim, tuple) else 1)
        corrected = call.number("correction", call.number("unbiased", 1)) if "correction" in settings else 0
        yield Reduction(label, tuple(sorted(normal_axis(axis, shape) for axis in listed)), function, corrected)

    found = None if function else guesses
    return OpSpec(family, traits, names, signature=f"input {settings}", formulas=recorded, guesses=found)


SPECS = (
    _spec("reduction", Trait.SUMS, "sum reducesum reducesumd", "sum", None, "dim keepdim"),
    _spec("reduction", Trait.CANCELS, "mean reducemean reducemeand", "mean", None, "dim keepdim"),
    _spec("reduction", Trait.NONE, "var", "variance", variance, "dim unbiased keepdim correction"),
    _spec("reduction", Trait.NONE, "std", "deviation", deviation, "dim unbiased keepdim correction"),
    _spec("reduction", Trait.NONE, "Torch.norm Tensor.norm", "length", length, "p dim keepdim"),
    _spec("reduction", Trait.KINKED, "amax", "maximum", largest, "dim keepdim"),
    _spec("reduction", Trait.KINKED, "amin", "minimum", least, "dim keepdim"),
    _spec("reduction", Trait.AMPLIFIES, "logsumexp", "logsumexp", logsumexp, "dim keepdim"),
    OpSpec("reduction", Trait.CANCELS, names="nanmean", words="mean reduce allreduce", guesses=guesses),
    OpSpec("reduction", Trait.SUMS, names="cumsum nansum", last_words="sum sumd", guesses=guesses),
)
