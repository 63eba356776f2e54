"""Leaving padded positions out. What a model computes there means nothing, and differs between kernels."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tensordrift import patterns
from tensordrift.formats import npy
from tensordrift.formats.records import Tensor
from tensordrift.pairing.mapping.entries import Padding
from tensordrift.pairing.traces import OpPair, TensorPair
from tensordrift.tensors import dtypes
from tensordrift.tensors.boxes import Box, Shape
from tensordrift.tensors.transforms import Derived, reshape
from tensordrift.tensors.views import Array, View
from tensordrift.vocabulary import Role


@dataclass(frozen=True)
class _Masked(Derived):
    """Padded positions read as the dtype's lowest number, which the kernel leaves out as a mask; integers, as 0."""

    mask: View  # with our axes, of length 1 where it does not span them

    def read(self, box: Box) -> Array:
        spanned = tuple([side if size > 1 else slice(0, 1) for side, size in zip(box, self.mask.shape, strict=True)])
        values, floor = self.source.read(box), dtypes.lowest(self.dtype)
        kept = self.mask.read(spanned).astype(bool)
        return np.where(kept, values, np.array(0 if math.isnan(floor) else floor).astype(values.dtype))

    def paths(self) -> Iterator[str]:
        yield from self.source.paths()
        yield from self.mask.paths()


def without_padding(ops: Sequence[OpPair], rule: Padding, problems: list[str]) -> Sequence[OpPair]:
    """Return the pairs with padding masked, in the activations that the rule names and whose shape the mask fits."""
    mask = npy.open_npy(rule.mask) if rule.mask.endswith(".npy") else _dumped(ops, rule.mask)
    if mask is None:
        problems.append(f"The padding mask {rule.mask} is not a tensor with values in either dump.")
        return ops
    if (values := mask.read_all()).min(initial=0) < 0 or not values.any():
        problems.append(f"The padding mask {rule.mask} is all 0, or additive. Give one that is 1 for real tokens.")
        return ops

    def masked(pair: TensorPair) -> TensorPair:
        target, golden = pair
        if not (target and golden and target.view and golden.view) or target.view.shape != golden.view.shape:
            return pair
        # A weight has no axis of tokens, even where one is as long.
        if target.role in (Role.PARAMETER, Role.GRADIENT) or target.view is mask or golden.view is mask:
            return pair
        shape = _mask_shape(mask.shape, target.view.shape, rule.axes)
        if shape is None or not any(patterns.matches(p, side.name) for p in rule.match for side in (target, golden)):
            return pair
        aligned = reshape(mask, shape)
        return _with_mask(target, target.view, aligned), _with_mask(golden, golden.view, aligned)

    return [op._replace(tensors=[masked(pair) for pair in op.tensors]) for op in ops]


def _dumped(ops: Sequence[OpPair], pattern: str) -> View | None:
    tensors = (tensor for op in ops for pair in op.tensors for tensor in reversed(pair) if tensor)
    return next((tensor.view for tensor in tensors if tensor.view and patterns.matches(pattern, tensor.name)), None)


def _mask_shape(mask: Shape, tensor: Shape, axes: Sequence[int] | None) -> Shape | None:
    """Return the mask's shape among the tensor's axes, or None if it does not fit. It may fit [tokens, ...] too."""
    for sizes in (mask, (math.prod(mask),)):
        spanned = list(range(len(sizes))) if axes is None else [axis + len(tensor) * (axis < 0) for axis in axes]
        if tuple(size for axis, size in enumerate(tensor) if axis in spanned) == sizes:
            return tuple(size if axis in spanned else 1 for axis, size in enumerate(tensor))
    return None


def _with_mask(tensor: Tensor, view: View, mask: View) -> Tensor:
    return tensor._replace(view=_Masked(view.dtype, view.shape, view, mask))
