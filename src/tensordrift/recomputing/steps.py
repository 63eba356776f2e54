"""The steps of the grid that a product rounds its activations to as it runs, as under dynamic quantisation."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from tensordrift.ops.calls import Call
from tensordrift.ops.computations import Computation, Contraction
from tensordrift.tensors.boxes import Box, Chunks, extent
from tensordrift.tensors.quantised import Codes, grid_of
from tensordrift.tensors.transforms import Derived
from tensordrift.tensors.views import Array, View


@dataclass(frozen=True)
class _Steps(Derived):
    codes: Codes
    by_token: bool

    @cached_property
    def _reach(self) -> Array:
        whole, by_token = largest(self.source)
        return np.broadcast_to(by_token if self.by_token else whole, self.shape)

    def read(self, box: Box) -> Array:
        return np.broadcast_to(self.codes.step(self._reach[box], self.source.read(box)), extent(box))


def declared_inputs(call: Call) -> str:
    """Return how a product's weight declares that its input is rounded, such as "int8 by token"; or nothing."""
    grids = () if call.arriving else map(grid_of, call.tensors.values())
    return next((grid.inputs for grid in grids if grid and grid.inputs), "")


def with_steps(parts: Sequence[Computation], inputs: str) -> Sequence[Computation]:
    """Return the parts of a product, with the steps that its input is rounded by."""
    kind, _, scope = inputs.partition(" by ")
    if not (codes := Codes.of(kind)):
        return parts
    return [
        replace(part, steps=_Steps("float32", part.left.view.shape, part.left.view, codes, scope == "token"))
        if isinstance(part, Contraction)
        else part
        for part in parts
    ]


def largest(view: View) -> tuple[Array, Array]:
    """Return the largest absolute value of the view, and that of each of its rows."""
    rows = np.zeros((*view.shape[:-1], 1), np.float32)
    for box, _ in Chunks.of(view.shape) if view.shape else ():
        own = (*box[:-1], slice(None))
        rows[own] = np.maximum(rows[own], np.abs(view.read(box).astype(np.float32)).max(-1, keepdims=True))
    return rows.max(keepdims=True), rows
