"""Views: tensors that know their dtype and shape, and read only the box that is asked for."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from tensordrift.errors import UnreadableError
from tensordrift.tensors import dtypes
from tensordrift.tensors.boxes import Box, Shape, extent, row_major_strides, whole
from tensordrift.tensors.regions import Region, cut_short

Array = NDArray[Any]

MAX_AXES = 32
MAX_EXPANDED = 1 << 36  # elements: with strides of 0, a file of a few bytes could take years to compare
# A box whose elements lie further apart than this is gathered in slabs, so that memory stays flat.
_SLAB_BYTES = 32 << 20


@dataclass(frozen=True)
class View:  # no ABC, for which isinstance takes five times as long
    dtype: str
    shape: Shape
    only_moves: ClassVar[bool] = False  # it rearranges the elements of other views, and changes none

    @abstractmethod
    def read(self, box: Box) -> Array:
        """The elements of a box, in native byte order. The array may be read-only, and wider than `dtype`."""

    @abstractmethod
    def paths(self) -> Iterator[str]:
        """The files behind the view."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * dtypes.itemsize(self.dtype)

    def read_all(self) -> Array:
        return self.read(whole(self.shape))

    def reshaped(self, shape: Shape) -> "View | None":
        """Return the same elements in another shape, if the view has a quicker way to that than the general one."""
        return None

    def spelled(self, save: Callable[["View"], str]) -> str:
        """Return a NumPy expression for its values. `save` gives that of a view which must be saved as it is."""
        return save(self)


@dataclass(frozen=True)
class Stored(View):
    """Elements as they lie in a region. Make one with `stored`, which checks the bounds."""

    region: Region
    offset: int  # bytes
    strides: tuple[int, ...]  # elements
    big_endian: bool

    def read(self, box: Box) -> Array:
        dtype, shape = dtypes.to_numpy(self.dtype), extent(box)
        if 0 in shape:
            return np.empty(shape, dtype)
        if shape == self.shape and self.strides == _layout(shape, None)[0] and not self.big_endian:
            return np.ndarray(shape, dtype, self.region.read(self.offset, math.prod(shape) * dtype.itemsize))
        strides = [stride * dtype.itemsize for stride in self.strides]
        reach = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
        span = sum(reach) + dtype.itemsize
        sparse = span > 4 * math.prod(shape) * dtype.itemsize
        if sparse and span > _SLAB_BYTES:
            return self._gather(box, reach.index(max(reach)))
        first = self.offset + sum([side.start * stride for side, stride in zip(box, strides, strict=True)])
        array: Array = np.ndarray(shape, dtype, self.region.read(first, span, sparse=sparse), 0, strides)
        if self.big_endian:
            return _swapped(array)
        return array.copy(order="K") if sparse else array

    def reshaped(self, shape: Shape) -> View | None:
        is_row_major = self.strides == _layout(self.shape, None)[0]
        return replace(self, shape=shape, strides=_layout(shape, None)[0]) if is_row_major else None

    def _gather(self, box: Box, axis: int) -> Array:
        start, stop = box[axis].start, box[axis].stop
        halves = slice(start, (start + stop) // 2), slice((start + stop) // 2, stop)
        return np.concatenate([self.read((*box[:axis], half, *box[axis + 1 :])) for half in halves], axis)

    def paths(self) -> Iterator[str]:
        yield self.region.path


def stored(
    region: Region,
    dtype: str,
    shape: Shape,
    *,
    offset: int = 0,
    strides: tuple[int, ...] | None = None,
    big_endian: bool = False,
) -> Stored:
    """A view of a region, row-major unless strides are given. Every element must lie inside the region."""
    if dtype not in dtypes.NAMES:
        raise UnreadableError(f"{region.path}: elements of type {dtype} cannot be read")
    if not is_shape(shape):
        refuse_oversized(shape, region.path)
        raise UnreadableError(f"{region.path}: the header is damaged: {shape!r:.80} is not a shape")
    if type(offset) is not int or offset < 0 or not (strides is None or _are_strides(strides, shape)):
        raise UnreadableError(f"{region.path}: the header is damaged: its offset or strides are not valid")
    if strides is not None and math.prod(shape) > region.size + MAX_EXPANDED:
        raise UnreadableError(
            f"{region.path}: a tensor of shape {list(shape)} is expanded too far, or cut short: "
            f"an expanded view may have {MAX_EXPANDED:,} elements. Save the tensor that it was expanded from."
        )
    strides, reach = _layout(tuple(shape), None if strides is None else tuple(strides))
    needed = offset + reach * dtypes.itemsize(dtype)
    if needed > region.size and 0 not in shape:
        raise cut_short(region.path, region.size, needed)
    return Stored(dtype, shape, region, offset, strides, big_endian)


def _are_strides(strides: tuple[int, ...], shape: Shape) -> bool:
    return len(strides) == len(shape) and all(type(number) is int and number >= 0 for number in strides)


@lru_cache(maxsize=1024)  # many tensors have few shapes
def _layout(shape: Shape, strides: tuple[int, ...] | None) -> tuple[tuple[int, ...], int]:
    """The strides, and how many elements lie from the first to the last."""
    strides = row_major_strides(shape) if strides is None else strides
    return strides, sum([(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]) + 1


def is_shape(shape: object) -> bool:
    """Whether a file's idea of a shape is one: a few whole numbers, with a product that can be indexed."""
    if not isinstance(shape, tuple | list) or len(shape) > MAX_AXES:
        return False
    elements = 1
    for size in shape:
        if type(size) is not int or size < 0:
            return False
        elements *= size or 1
    return elements < 1 << 48


def oversized(shape: object) -> str | None:
    """Return the limit that a shape is past, in words. None for any other shape, and for what is none at all."""
    if not isinstance(shape, tuple | list) or is_shape(shape) or not all(type(n) is int and n >= 0 for n in shape):
        return None
    if len(shape) > MAX_AXES:
        return f"a tensor has {len(shape):,} axes, and may have {MAX_AXES}. Reshape it."
    return f"a tensor has the shape {list(shape)!r:.80}, and must have under 2^48 elements. Copy the file again."


def refuse_oversized(shape: object, path: str) -> None:
    if limit := oversized(shape):
        raise UnreadableError(f"{path}: {limit}")


def _swapped(array: Array) -> Array:
    """Swapped as plain integers, which serves the dtypes that NumPy does not know."""
    width = array.itemsize // (2 if array.dtype.kind == "c" else 1)
    words = np.ascontiguousarray(array).reshape(-1).view(f"u{width}")
    return words.byteswap().view(array.dtype).reshape(array.shape)
