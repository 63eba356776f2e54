"""Quantised weights: views that read as real values, and know the grid that those lie on.

The grid belongs to the view, so it follows the weight through any transpose, reshape, split or join.
The functions raise ValueError when the shapes do not fit.
"""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import chain
from typing import NamedTuple

import numpy as np

from tensordrift.tensors import dtypes
from tensordrift.tensors.boxes import Box, Shape, extent, row_major_strides
from tensordrift.tensors.transforms import Combined, Derived, normal_axis, reshape
from tensordrift.tensors.views import Array, View

_FLOAT_CODES = ("float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz", dtypes.FLOAT4)

TILE = 128  # the usual side of a square block


class Grid(NamedTuple):
    """What a dump declares of a quantised weight. The views have the weight's shape."""

    codes: str  # such as "int8", "uint4", "int6" or "float8_e4m3fn"
    blocks: View  # a number that the elements of one scale share
    block_count: int  # those numbers are under this
    scales: View | None
    zero_points: View | None  # in codes
    inputs: str | None = None  # how an op rounds the activations that meet the weight, such as "int8 by token"
    runs: tuple[int, int] | None = None  # so many blocks in a row round their scales to codes, of which so many


@dataclass(frozen=True)
class _Spread(Derived):
    """A value for each block, repeated for each of the block's elements."""

    block: Shape

    def read(self, box: Box) -> Array:
        if 0 in extent(box):
            return np.empty(extent(box), np.float32)
        sides = list(zip(box, self.block, strict=True))
        cover = tuple([slice(side.start // size, (side.stop - 1) // size + 1) for side, size in sides])
        values = self.source.read(cover).astype(np.float32)
        for axis, (side, size) in enumerate(sides):
            if size > 1 and values.shape[axis] > 1:
                values = values.take(np.arange(side.start, side.stop) // size - side.start // size, axis)
        return np.broadcast_to(values, extent(box))


@dataclass(frozen=True)
class _Numbered(View):
    block: Shape

    def read(self, box: Box) -> Array:
        sides = zip(box, self.block, row_major_strides(_counts(self.shape, self.block)), strict=True)
        along = [np.arange(side.start, side.stop) // size * stride for side, size, stride in sides]
        return np.asarray(sum(np.ix_(*along)))

    def paths(self) -> Iterator[str]:
        return iter(())


@dataclass(frozen=True)
class _OnGrid(Derived):
    """Its source has the codes, or the real values if the grid has no scales."""

    grid: Grid

    def read(self, box: Box) -> Array:
        values = self.source.read(box)
        if self.grid.scales is None:
            return values
        zero = self.grid.zero_points.read(box) if self.grid.zero_points else np.float32(0)
        with np.errstate(all="ignore"):  # a scale of Inf gives NaN, which the metrics count
            return np.asarray((values.astype(np.float32) - zero) * self.grid.scales.read(box))

    def paths(self) -> Iterator[str]:
        parts = self.source, self.grid.scales, self.grid.zero_points
        return chain.from_iterable(part.paths() for part in parts if part)


def dequantised(
    codes: View,
    scales: View,
    zero_points: View | None = None,
    *,
    block: Shape,
    kind: str | None = None,
    dtype: str = "float32",
    inputs: str | None = None,
) -> View:
    """Return (codes - zero_points) · scales, where each `block` of elements has one scale. It reads as float32.

    `kind` names the codes if their dtype does not, as "int4" does; `decoded.nibbles` unpacks those. `dtype` is what
    the op computes in. The last block of an axis may be short. One scale or zero point may serve all blocks.
    """
    _require_block(block, codes.shape)
    zeros = zero_points and _spread(zero_points, block, codes.shape)
    spread = _spread(scales, block, codes.shape)
    grid = Grid(kind or codes.dtype, *_numbered(codes.shape, block), spread, zeros, inputs)
    return _OnGrid(dtype, codes.shape, codes, grid)


def on_grid(values: View, kind: str, block: Shape, runs: tuple[int, int] | None = None) -> View:
    """Return real values that a library has dequantised, declared to have codes of this kind and a scale a block."""
    _require_block(block, values.shape)
    return _OnGrid(
        values.dtype, values.shape, values, Grid(kind, *_numbered(values.shape, block), None, None, None, runs)
    )


def block_along(shape: Shape, scales: Shape, axis: int = 0, group: int = 0) -> Shape:
    """Return the block of one scale: the whole if there is one, or else a `group` along the axis, or an index of it."""
    if math.prod(scales) == 1 and not group:
        return tuple([max(size, 1) for size in shape])
    axis = normal_axis(axis, shape)
    return tuple([(group or 1) if at == axis else 1 if group else max(size, 1) for at, size in enumerate(shape)])


def block_for(shape: Shape, scales: Shape) -> Shape:
    """Return the block that the scales' shape implies. Where the last is short, blocks are a power of two long."""

    def length(size: int, count: int) -> int:
        if -(-size // TILE) == count > 1:
            return TILE
        return size // count if size % count == 0 else 1 << (size // count).bit_length()

    if len(scales) != len(shape):
        return block_along(shape, scales, 0 if shape[:1] == (math.prod(scales),) else -1)
    return tuple([length(size, count or 1) for size, count in zip(shape, scales, strict=True)])


def grid_of(view: View) -> Grid | None:
    """Return the declared grid of a view that was made from quantised ones by moving their elements."""
    if isinstance(view, _OnGrid):
        return view.grid
    if isinstance(view, Derived) and view.only_moves and (grid := grid_of(view.source)):
        return _moved([grid], lambda parts: replace(view, dtype=parts[0].dtype, source=parts[0]))
    if isinstance(view, Combined) and view.only_moves:
        grids = [grid for grid in map(grid_of, view.parts) if grid]
        if len(grids) == len(view.parts) and len({(g.codes, not g.scales, not g.zero_points) for g in grids}) == 1:
            return _moved(grids, lambda parts: replace(view, dtype=parts[0].dtype, parts=tuple(parts)))
    return None


def _moved(grids: list[Grid], move: Callable[[list[View]], View]) -> Grid:
    scales, zeros = [g.scales for g in grids if g.scales], [g.zero_points for g in grids if g.zero_points]
    blocks = move([grid.blocks for grid in grids]), max(grid.block_count for grid in grids)
    moved = move(scales) if scales else None, move(zeros) if zeros else None
    return Grid(grids[0].codes, *blocks, *moved, grids[0].inputs, grids[0].runs)


def _counts(shape: Shape, block: Shape) -> Shape:
    return tuple([-(-size // step) for size, step in zip(shape, block, strict=True)])


def _numbered(shape: Shape, block: Shape) -> tuple[View, int]:
    return _Numbered("int64", shape, block), math.prod(_counts(shape, block))


def _require_block(block: Shape, shape: Shape) -> None:
    if len(block) != len(shape) or min(block, default=1) < 1:
        raise ValueError(f"{list(block)} is no block of a weight of shape {list(shape)}")


def _spread(values: View, block: Shape, shape: Shape) -> View:
    if math.prod(values.shape) == 1:
        block = block_along(shape, ())
    counts = _counts(shape, block)
    if math.prod(counts) != math.prod(values.shape):
        raise ValueError(
            f"scales or zero points of shape {list(values.shape)} do not fit a weight of shape {list(shape)} "
            f"in blocks of {list(block)}"
        )
    return _Spread("float32", shape, reshape(values, counts), block)


class Codes(NamedTuple):
    """The numbers that a kind of codes can be, before they are scaled."""

    largest: float  # of a symmetric grid
    bits: int = 0  # of integers
    fraction: int = 0  # of floats: their bits of fraction
    least_normal: float = 0

    def step(self, reach: Array, values: Array) -> Array:
        """Return the most that codes lie apart near each value, if the largest code stands for `reach`."""
        scale = reach / np.float32(self.largest)
        if self.bits:
            return scale
        return np.asarray(np.maximum(np.abs(values, dtype=np.float32), scale * self.least_normal) / 2**self.fraction)

    @staticmethod
    def of(kind: str) -> "Codes | None":
        """Return what a name such as "uint4" or "float8_e4m3fn" stands for, if anything."""
        if (found := re.fullmatch(r"u?int(\d\d?)", kind)) and 2 <= (bits := int(found[1])) <= 32:
            return Codes(2 ** (bits - 1) - 1, bits)
        if kind not in _FLOAT_CODES:
            return None
        limits = dtypes.limits(kind)
        return Codes(limits["max"], 0, round(-math.log2(limits["eps"])), limits["tiny"])
