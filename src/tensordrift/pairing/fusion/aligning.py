"""Bringing a device's tensor into the shape of its golden. Only padding is ever cropped."""

import math

from tensordrift.formats.ascend.reading import Placed, holding
from tensordrift.formats.records import Tensor
from tensordrift.pairing.fusion.graph import Output
from tensordrift.tensors import layouts
from tensordrift.tensors.boxes import Shape, squeezed
from tensordrift.tensors.transforms import reshape

_SWITCHED = {"NCHW": "NHWC", "NHWC": "NCHW", "NCDHW": "NDHWC", "NDHWC": "NCDHW"}


def unpacked_for(tensor: Tensor, placed: Placed, rule: Output, other: Shape | None) -> Tensor:
    """The tensor in the layout that the rules give its golden. `other` is its partner's shape."""
    laid = placed.laid
    if laid.layout not in layouts.KNOWN:
        if other is not None and squeezed(other) == squeezed(laid.view.shape):
            return tensor
        remedy = f"Give one with --plugin convert_{laid.layout}_to_{rule.layout or layouts.ND}.py."
        return tensor._replace(damage=f"{next(laid.view.paths())}: there is no conversion from {laid.layout}. {remedy}")
    try:
        view, order = layouts.unpack(laid._replace(logical=laid.logical or rule.shape or other), rule.layout)
    except ValueError as error:
        if laid.logical is None:
            return tensor  # it will not match its partner
        return tensor._replace(damage=f"{next(laid.view.paths())}: the header is damaged: {error}")
    # Rules are sometimes wrong about which of the two usual orders the golden has.
    if other is not None and order in _SWITCHED and squeezed(view.shape) != squeezed(other):
        switched = layouts.reorder(view, order, _SWITCHED[order])
        view = switched if switched.shape == other else view
    return holding(tensor, view)


def as_produced(tensor: Tensor, golden: Tensor, rule: Output) -> Tensor:
    """A tensor downstream of its golden's op. Compilers drop reshapes, so there it may have any shape of that size."""
    if tensor.view is None or golden.shape is None or rule.shape is None:
        return tensor
    reshaped = squeezed(rule.shape) == squeezed(golden.shape) != squeezed(tensor.view.shape)
    if reshaped and math.prod(golden.shape) == math.prod(tensor.view.shape):
        return holding(tensor, reshape(tensor.view, golden.shape))
    return tensor
