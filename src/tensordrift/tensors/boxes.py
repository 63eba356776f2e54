"""Boxes, the unit in which every tensor is read, and the cutting of a tensor into chunks."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

Shape = tuple[int, ...]
Box = tuple[slice, ...]  # a start and a stop for each axis

# Large enough to hide Python's cost per chunk, small enough for a pair of chunks to stay in the CPU's cache.
CHUNK_ELEMENTS = 1 << 19


@lru_cache(maxsize=1024)  # many tensors have few shapes
def whole(shape: Shape) -> Box:
    return tuple([slice(0, size) for size in shape])


def extent(box: Box) -> Shape:
    return tuple([side.stop - side.start for side in box])


def row_major_strides(shape: Shape) -> tuple[int, ...]:
    strides, stride = [], 1
    for size in reversed(shape):
        strides.append(stride)
        stride *= size
    return tuple(reversed(strides))


def squeezed(shape: Shape) -> Shape:
    return tuple([size for size in shape if size != 1])


def unravel(index: int, shape: Shape) -> tuple[int, ...]:
    """The coordinates of a row-major position."""
    return tuple([index // stride % size for size, stride in zip(shape, row_major_strides(shape), strict=True)])


def place(box: Box, shape: Shape, index: int) -> int:
    """Return the row-major position in the whole of an element of a box, from its position in the box."""
    coordinates = zip(box, unravel(index, extent(box)), row_major_strides(shape), strict=True)
    return sum([(side.start + at) * stride for side, at, stride in coordinates])


def tile_shape(shape: Shape, limit: int) -> Shape:
    """Return the largest shape of at most `limit` elements that takes the last axes whole."""
    steps = []
    for size in reversed(shape):
        steps.append(min(size, max(limit, 1)))
        limit //= size
    return tuple(reversed(steps))


def tiles(box: Box, steps: Shape) -> Iterator[Box]:
    """Return the boxes of at most that shape which fill a box, in row-major order."""
    sides = zip(box, steps, strict=True)
    return itertools.product(*[[slice(at, min(at + n, s.stop)) for at in range(s.start, s.stop, n)] for s, n in sides])


def middle(shape: Shape, part: Shape) -> Box:
    """Return the box of the shape `part` in the middle of the whole."""
    return tuple([slice((size - n) // 2, (size + n) // 2) for size, n in zip(shape, part, strict=True)])


@dataclass(frozen=True, slots=True)
class Chunks:
    """A tensor cut into boxes that follow each other in row-major order. The cuts depend on the shape alone."""

    shape: Shape
    axis: int  # each chunk has one index on the axes before this one, and all of those after it
    step: int
    count: int

    @classmethod
    @lru_cache(maxsize=1024)  # many tensors have few shapes
    def of(cls, shape: Shape, limit: int = CHUNK_ELEMENTS) -> "Chunks":
        if math.prod(shape) <= limit:
            return cls(shape, 0, 0, 1)
        axis, inner = next((axis, size) for axis, size in enumerate(row_major_strides(shape)) if size <= limit)
        step = limit // inner
        return cls(shape, axis, step, math.prod(shape[:axis]) * -(-shape[axis] // step))

    def box(self, index: int) -> tuple[Box, int]:
        """A chunk's box, and the flat position of its first element."""
        if self.count == 1:
            return whole(self.shape), 0
        size, inner = self.shape[self.axis], self.shape[self.axis + 1 :]
        outer, cut = divmod(index, -(-size // self.step))
        start = cut * self.step
        leading = [slice(at, at + 1) for at in unravel(outer, self.shape[: self.axis])]
        box = (*leading, slice(start, min(start + self.step, size)), *whole(inner))
        return box, (outer * size + start) * math.prod(inner)

    def __iter__(self) -> Iterator[tuple[Box, int]]:
        return map(self.box, range(self.count))
