"""What a formula makes of a call: a plan for computing its result again, from views. `recomputing` carries it out."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tensordrift.ops.calls import require
from tensordrift.tensors.boxes import Shape
from tensordrift.tensors.transforms import reshape
from tensordrift.tensors.views import View

_MOST_WHOLE = 1 << 23  # elements that one block must hold


@dataclass(frozen=True)
class Blockwise:
    """`function(*operands, **settings)`, summed over the axes `summed`, should give `observed`.

    All views have the same axes, and broadcast. A block may be cut along any axis but those in `whole`.
    """

    function: Callable[..., Any]
    operands: Sequence[View | None]
    observed: View
    settings: Mapping[str, Any]
    shape: Shape  # that the operands broadcast to
    whole: tuple[int, ...]
    summed: tuple[int, ...]
    work: int  # elements, for one index of the axes that may be cut
    is_sample: bool = False  # it covers only a part of the result
    running: int = 1  # terms that a healthy kernel is known to add up in the result's own dtype

    @property
    def terms(self) -> int:
        """How many elements of an operand go into each of the result."""
        return math.prod(self.shape[axis] for axis in {*self.whole, *self.summed})


class Labelled(NamedTuple):
    """A view with a letter for each axis, as einsum writes them."""

    view: View
    axes: str


@dataclass(frozen=True)
class Contraction:
    """`alpha * einsum(left, right) + beta * bias` should give `observed`. No axis has the length 1."""

    left: Labelled
    right: Labelled
    observed: Labelled
    bias: Labelled | None
    alpha: float
    beta: float
    sizes: Mapping[str, int]
    partials: int = 1  # parts of each sum that may be rounded and added up: by ranks, or by the taps of a kernel
    is_transformed: bool = False  # a device may compute it through Winograd's or Fourier's transform
    steps: View | None = None  # of the grid that it rounds each element of `left` to

    @property
    def groups(self) -> tuple[str, str, str, str]:
        """The axes of a batched product of matrices: its batch, rows, columns and terms."""
        left, right, kept = self.left.axes, self.right.axes, self.observed.axes
        return (
            "".join(axis for axis in kept if axis in left and axis in right),
            "".join(axis for axis in kept if axis not in right),
            "".join(axis for axis in kept if axis in right and axis not in left),
            "".join(axis for axis in left if axis not in kept),
        )

    @property
    def terms(self) -> int:
        return math.prod(self.sizes[axis] for axis in self.groups[3])


Computation = Blockwise | Contraction


def blockwise(
    function: Callable[..., Any],
    operands: Sequence[View | None],
    observed: View,
    *,
    whole: Sequence[int] = (),
    summed: Sequence[int] = (),
    work: int | None = None,
    **settings: Any,
) -> Blockwise:
    """Return the computation, with its operands given the same number of axes as in broadcasting.

    `observed` has the length 1 along the axes that are summed. Along those in `whole`, it has what the function gives.
    """
    axes = len(observed.shape)
    require(all(len(view.shape) <= axes for view in operands if view))
    views = [view and reshape(view, (1,) * (axes - len(view.shape)) + view.shape) for view in operands]
    shapes = [view.shape for view in views if view]
    shape = tuple(map(max, zip(*shapes, strict=True)))
    for axis, size in enumerate(shape):
        require((work and axis in whole) or all(each[axis] in (1, size) for each in shapes))
        require(axis in whole or observed.shape[axis] == (1 if axis in summed else size))
    work = work or math.prod(shape[axis] for axis in whole)
    require(work <= _MOST_WHOLE)
    return Blockwise(function, views, observed, settings, shape, tuple(whole), tuple(summed), work)


def contraction(
    left: Labelled, right: Labelled, observed: Labelled, bias: Labelled | None = None, alpha: float = 1, beta: float = 1
) -> Contraction:
    """Return the computation, less the axes of length 1, along which an operand broadcasts."""
    left, right, observed, bias = _squeezed(left), _squeezed(right), _squeezed(observed), bias and _squeezed(bias)
    sizes: dict[str, int] = {}
    for view, axes in filter(None, (left, right, observed, bias)):
        require(all(sizes.setdefault(axis, size) == size for axis, size in zip(axes, view.shape, strict=True)))
    require(all(sum(axis in each.axes for each in (left, right, observed)) > 1 for axis in sizes))
    require(bias is None or {*bias.axes} <= {*observed.axes})
    return Contraction(left, right, observed, bias, alpha, beta, sizes)


def _squeezed(labelled: Labelled) -> Labelled:
    view, axes = labelled
    require(len({*axes}) == len(axes) == len(view.shape))
    kept = {axis: size for axis, size in zip(axes, view.shape, strict=True) if size != 1}
    return Labelled(reshape(view, tuple(kept.values())), "".join(kept))
