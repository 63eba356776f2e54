"""Views made from other views. Each turns the box that is asked for into boxes of its sources.

The functions raise ValueError when the shapes do not allow the step.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.lib.stride_tricks import as_strided

from tensordrift.tensors import dtypes
from tensordrift.tensors.boxes import Box, Shape, extent, row_major_strides, unravel
from tensordrift.tensors.views import Array, View


@dataclass(frozen=True)
class Derived(View):
    source: View

    def paths(self) -> Iterator[str]:
        return self.source.paths()


@dataclass(frozen=True)
class Combined(View):
    parts: tuple[View, ...]

    def paths(self) -> Iterator[str]:
        return (path for part in self.parts for path in part.paths())


@dataclass(frozen=True)
class _Permuted(Derived):
    axes: tuple[int, ...]
    only_moves = True

    def read(self, box: Box) -> Array:
        return self.source.read(tuple([box[self.axes.index(axis)] for axis in range(len(box))])).transpose(self.axes)

    def spelled(self, save: Callable[[View], str]) -> str:
        return f"{self.source.spelled(save)}.transpose({self.axes})"


@dataclass(frozen=True)
class _Cropped(Derived):
    corner: tuple[int, ...]
    only_moves = True

    def read(self, box: Box) -> Array:
        moved = [slice(side.start + at, side.stop + at) for side, at in zip(box, self.corner, strict=True)]
        return self.source.read(tuple(moved))

    def spelled(self, save: Callable[[View], str]) -> str:
        sides = (f"{at}:{at + size}" for at, size in zip(self.corner, self.shape, strict=True))
        return f"{self.source.spelled(save)}[{', '.join(sides)}]"


@dataclass(frozen=True)
class _Reshaped(Derived):
    """Reads the smallest box of the source that holds the wanted elements, then picks them out."""

    groups: tuple[tuple[slice, slice], ...]  # runs of source axes and of our axes that hold the same elements
    only_moves = True

    def reshaped(self, shape: Shape) -> View:
        return reshape(self.source, shape)

    def spelled(self, save: Callable[[View], str]) -> str:
        return f"{self.source.spelled(save)}.reshape({self.shape})"

    def read(self, box: Box) -> Array:
        if 0 in extent(box):
            return np.empty(extent(box), dtypes.to_numpy(self.dtype))
        covers = [_cover(self.source.shape[theirs], self.shape[ours], box[ours]) for theirs, ours in self.groups]
        read = self.source.read(tuple([side for cover, _ in covers for side in cover]))
        flat = read.reshape([math.prod(extent(cover)) for cover, _ in covers])  # an axis a group
        start = flat[tuple([slice(skipped, None) for _, skipped in covers])]
        strides = [
            stride * step
            for (_, ours), step in zip(self.groups, flat.strides, strict=True)
            for stride in row_major_strides(self.shape[ours])
        ]
        # as_strided knows only NumPy's own dtypes.
        return as_strided(start.view(f"V{read.itemsize}"), extent(box), strides, writeable=False).view(read.dtype)


@dataclass(frozen=True)
class _Joined(Combined):
    axis: int
    only_moves = True

    def read(self, box: Box) -> Array:
        wanted, pieces, at = box[self.axis], [], 0
        for part in self.parts:
            start, stop = max(wanted.start - at, 0), min(wanted.stop - at, part.shape[self.axis])
            if start < stop:
                pieces.append(part.read((*box[: self.axis], slice(start, stop), *box[self.axis + 1 :])))
            at += part.shape[self.axis]
        if len(pieces) == 1:
            return pieces[0]
        return np.concatenate(pieces, self.axis) if pieces else np.empty(extent(box), dtypes.to_numpy(self.dtype))


@dataclass(frozen=True)
class _Summed(Combined):
    """Added in a wide dtype, so that the sum adds no rounding of its own. `dtype` stays that of the coarsest term."""

    def read(self, box: Box) -> Array:
        terms = (part.read(box) for part in self.parts)
        names = " ".join(part.dtype for part in self.parts)
        total = np.zeros(extent(box), np.complex128 if "complex" in names else np.float64 if "float" in names else int)
        for term in terms:
            total += term.astype(total.dtype)
        return total


@dataclass(frozen=True)
class _Scaled(Derived):
    factor: float

    def read(self, box: Box) -> Array:
        values = self.source.read(box)
        return (
            values.astype(np.promote_types(np.float32, values.dtype) if values.itemsize > 2 else np.float32)
            * self.factor
        )


def scale(view: View, factor: float) -> View:
    return _Scaled(view.dtype, view.shape, view, factor)


def permute(view: View, axes: Sequence[int]) -> View:
    order, shape = _permutation(view.shape, tuple(axes))
    return _Permuted(view.dtype, shape, view, order)


@lru_cache(maxsize=1024)  # many tensors have few shapes
def _permutation(shape: Shape, axes: tuple[int, ...]) -> tuple[tuple[int, ...], Shape]:
    order = tuple([normal_axis(axis, shape) for axis in axes])
    if sorted(order) != list(range(len(shape))):
        raise ValueError(f"{list(axes)} is not an order of the axes of shape {list(shape)}")
    return order, tuple([shape[axis] for axis in order])


def crop(view: View, box: Box) -> View:
    if len(box) != len(view.shape) or not all(
        0 <= s.start <= s.stop <= n for s, n in zip(box, view.shape, strict=True)
    ):
        raise ValueError(f"{[(side.start, side.stop) for side in box]} does not lie inside shape {list(view.shape)}")
    if extent(box) == view.shape:
        return view
    return _Cropped(view.dtype, extent(box), view, tuple(side.start for side in box))


def reshape(view: View, shape: Sequence[int]) -> View:
    settled = view.shape if shape == view.shape else settle(shape, math.prod(view.shape))
    if settled == view.shape:
        return view
    return view.reshaped(settled) or _Reshaped(view.dtype, settled, view, _groups(view.shape, settled))


def concatenate(parts: Sequence[View], axis: int) -> View:
    axis = normal_axis(axis, parts[0].shape)
    shapes = [part.shape for part in parts]
    if len({(len(shape), shape[:axis], shape[axis + 1 :]) for shape in shapes}) > 1:
        raise ValueError(f"shapes {[list(shape) for shape in shapes]} cannot be joined along axis {axis}")
    if len({part.dtype for part in parts}) > 1:
        raise ValueError(f"dtypes {sorted({part.dtype for part in parts})} cannot be joined")
    shape = (*shapes[0][:axis], sum(shape[axis] for shape in shapes), *shapes[0][axis + 1 :])
    return _Joined(parts[0].dtype, shape, tuple(parts), axis)


def add(parts: Sequence[View]) -> View:
    if len({part.shape for part in parts}) > 1:
        raise ValueError(f"shapes {[list(part.shape) for part in parts]} cannot be added")
    return _Summed(max((part.dtype for part in parts), key=dtypes.round_off), parts[0].shape, tuple(parts))


def settle(shape: Sequence[int], elements: int) -> Shape:
    """A shape of so many elements. One -1 takes what is left."""
    known = math.prod(size for size in shape if size != -1)
    settled = tuple(elements // known if size == -1 and known else size for size in shape)
    if math.prod(settled) != elements or list(shape).count(-1) > 1 or min(settled, default=0) < 0:
        raise ValueError(f"{elements:,} elements do not fill shape {list(shape)}")
    return settled


def normal_axis(axis: int, shape: Shape) -> int:
    if not -len(shape) <= axis < len(shape):
        raise ValueError(f"shape {list(shape)} has no axis {axis}")
    return axis % len(shape)


def _groups(source: Shape, result: Shape) -> tuple[tuple[slice, slice], ...]:
    """Cut two shapes of equal size at every place where the products so far agree."""
    ours = {math.prod(result[:axis]): axis for axis in range(1, len(result))}
    theirs = {math.prod(source[:axis]): axis for axis in range(1, len(source))}
    cuts = [(0, 0), *((theirs[size], ours[size]) for size in sorted(ours.keys() & theirs.keys()))]
    ends = [*cuts[1:], (len(source), len(result))]
    return tuple((slice(a, c), slice(b, d)) for (a, b), (c, d) in zip(cuts, ends, strict=True))


def _cover(source: Shape, result: Shape, box: Box) -> tuple[Box, int]:
    """The row-major run of `source` that holds a box of `result`, and how many elements it has before the box."""
    strides = row_major_strides(result)
    first = sum([side.start * stride for side, stride in zip(box, strides, strict=True)])
    last = sum([(side.stop - 1) * stride for side, stride in zip(box, strides, strict=True)])
    cover, apart = [], False
    for size, low, high in zip(source, unravel(first, source), unravel(last, source), strict=True):
        cover.append(slice(0, size) if apart else slice(low, high + 1))
        apart = apart or low != high
    start = sum([side.start * stride for side, stride in zip(cover, row_major_strides(source), strict=True)])
    return tuple(cover), first - start
