"""A tensor put together from boxes that lie elsewhere, as the shards of a checkpoint do."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from tensordrift.tensors import dtypes
from tensordrift.tensors.boxes import Box, Shape, extent, whole
from tensordrift.tensors.transforms import Combined
from tensordrift.tensors.views import Array, View

Corner = tuple[int, ...]  # where a box begins on each axis


@dataclass(frozen=True)
class _Assembled(Combined):
    corners: tuple[Corner, ...]
    only_moves = True

    def read(self, box: Box) -> Array:
        low, high = [side.start for side in box], [side.stop for side in box]
        starts, stops = np.maximum(self._bounds[0], low), np.minimum(self._bounds[1], high)
        touched = np.flatnonzero((starts < stops).all(axis=1)).tolist()
        pieces = [self.parts[at].read(_box(starts[at], stops[at], self.corners[at])) for at in touched]
        if len(pieces) == 1:
            return pieces[0]
        if not pieces:
            return np.empty(extent(box), dtypes.to_numpy(self.dtype))
        result = np.empty_like(pieces[0], shape=extent(box))  # parts may read wider than their dtype, or transposed
        for at, piece in zip(touched, pieces, strict=True):
            result[_box(starts[at], stops[at], low)] = piece
        return result

    @cached_property
    def _bounds(self) -> tuple[Array, Array]:
        starts = np.array(self.corners, np.int64).reshape(len(self.parts), len(self.shape))
        return starts, starts + np.array([part.shape for part in self.parts], np.int64).reshape(starts.shape)


def assemble(dtype: str, shape: Shape, pieces: Sequence[tuple[Corner, View]]) -> View:
    """Raises ValueError, naming the place, unless the pieces have this dtype and cover each element exactly once."""
    if len(pieces) == 1 and (only := pieces[0][1]).shape == shape and only.dtype == dtype and not any(pieces[0][0]):
        return only
    filled = [(corner, view) for corner, view in pieces if 0 not in view.shape]
    for corner, view in filled:
        if view.dtype != dtype:
            raise ValueError(f"a piece is {view.dtype}, and the whole is {dtype}")
        if not len(corner) == len(view.shape) == len(shape) or not all(
            0 <= at <= size - part for at, part, size in zip(corner, view.shape, shape, strict=True)
        ):
            raise ValueError(f"a piece of shape {list(view.shape)} at {list(corner)} lies outside shape {list(shape)}")
    if 0 not in shape:
        _require_cover([placed(corner, view.shape) for corner, view in filled], shape, ())
    return _Assembled(dtype, shape, tuple([view for _, view in filled]), tuple([corner for corner, _ in filled]))


def placed(corner: Corner, shape: Shape) -> Box:
    return tuple([slice(at, at + size) for at, size in zip(corner, shape, strict=True)])


def spelled(box: Box) -> str:
    """Such as "[0:4, 2:6]"."""
    return f"[{', '.join(f'{side.start}:{side.stop}' for side in box)}]"


def _require_cover(boxes: Sequence[Box], shape: Shape, slab: Box) -> None:
    """Cut the next axis wherever a box begins or ends. `boxes` are those that hold `slab` on the axes before it."""
    axis = len(slab)
    if not boxes:
        raise ValueError(f"no piece holds {spelled((*slab, *whole(shape[axis:])))} of shape {list(shape)}")
    if axis == len(shape):
        if len(boxes) > 1:
            raise ValueError(f"{len(boxes)} pieces hold {spelled(slab)} of shape {list(shape)}")
        return
    cuts = sorted({0, shape[axis], *(box[axis].start for box in boxes), *(box[axis].stop for box in boxes)})
    holders: list[list[Box]] = [[] for _ in cuts[1:]]
    for box in boxes:
        for held in holders[bisect_left(cuts, box[axis].start) : bisect_left(cuts, box[axis].stop)]:
            held.append(box)
    for (start, stop), held in zip(pairwise(cuts), holders, strict=True):
        _require_cover(held, shape, (*slab, slice(start, stop)))


def _box(start: Array, stop: Array, origin: Sequence[int]) -> Box:
    return tuple(map(slice, (start - origin).tolist(), (stop - origin).tolist()))
