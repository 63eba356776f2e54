"""Recipes: a tensor as boxes of source keys. Statements work on these, and touch no values.

The functions raise ValueError when the shapes do not allow the step.
"""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from functools import lru_cache, reduce
from itertools import accumulate
from operator import add
from typing import NamedTuple

from tensordrift.tensors.assembled import Corner, assemble
from tensordrift.tensors.boxes import Shape
from tensordrift.tensors.casts import cast
from tensordrift.tensors.read_ahead import read_ahead
from tensordrift.tensors.transforms import crop, permute
from tensordrift.tensors.views import View

MOST_CASTS = 100


class Portion(NamedTuple):
    """A box of a source, with its axes reordered and its values cast, at a place in the result.

    A model has many keys and few shapes, so what follows from a portion is worked out once.
    """

    source_corner: Corner
    corner: Corner
    shape: Shape  # in the result
    axes: tuple[int, ...]  # the source's axis for each of the result's
    casts: tuple[str, ...]

    @property
    def is_transposed(self) -> bool:
        return self.axes[:1] > (0,)


class Outline(NamedTuple):
    """A portion as the table `key_pieces` has it."""

    start: Corner
    stop: Corner
    source_start: Corner
    source_stop: Corner
    steps: tuple[str, ...]


Piece = tuple[str, Portion]  # the source's key, and what is taken of it


class Recipe(NamedTuple):
    dtype: str | None  # None: a source is too damaged to tell, and the pieces say only which the sources are
    shape: Shape
    pieces: Sequence[Piece]
    degree: int | None  # of the source that it is a plain copy of

    @classmethod
    def of(cls, source: str, dtype: str | None, shape: Shape, degree: int) -> "Recipe":
        return cls(dtype, shape, ((source, entire(shape)),), degree)

    @property
    def sources(self) -> list[str]:
        return list(dict(self.pieces))

    def view(self, sources: Mapping[str, View]) -> View:
        """Raises ValueError if the sources do not have the shapes that the recipe was made for, or differ in dtype."""
        if len(self.pieces) == 1:
            [(source, portion)] = self.pieces
            view, transposed = _taken(sources[source], portion), portion.is_transposed
        else:
            parts = [(portion.corner, _taken(sources[source], portion)) for source, portion in self.pieces]
            view = assemble(parts[0][1].dtype, self.shape, parts)
            transposed = any(portion.is_transposed for _, portion in self.pieces)
        return read_ahead(view) if transposed else view


@lru_cache(maxsize=4096)
def entire(shape: Shape) -> Portion:
    origin = (0,) * len(shape)
    return Portion(origin, origin, shape, tuple(range(len(shape))), ())


@lru_cache(maxsize=4096)
def outline(portion: Portion) -> Outline:
    source_shape = [portion.shape[portion.axes.index(axis)] for axis in range(len(portion.axes))]
    stop, source_stop = (
        tuple(map(add, portion.corner, portion.shape)),
        tuple(map(add, portion.source_corner, source_shape)),
    )
    steps = portion.casts if portion.axes == entire(portion.shape).axes else (str(list(portion.axes)), *portion.casts)
    return Outline(portion.corner, stop, portion.source_corner, source_stop, steps)


def _taken(view: View, portion: Portion) -> View:
    _, _, start, stop, steps = outline(portion)
    if any(start) or stop != view.shape:
        view = crop(view, tuple(map(slice, start, stop)))
    if steps != portion.casts:
        view = permute(view, portion.axes)
    return reduce(cast, portion.casts, view)


def permuted(recipe: Recipe, axes: tuple[int, ...] = ()) -> Recipe:
    """With no axes given, all are reversed."""
    if axes and len(axes) != len(recipe.shape):
        raise ValueError(f"{list(axes)} is not an order of the axes of shape {list(recipe.shape)}")
    pieces = [(source, _permuted(portion, axes)) for source, portion in recipe.pieces]
    return Recipe(recipe.dtype, _ordered(recipe.shape, axes), pieces, recipe.degree)


@lru_cache(maxsize=4096)
def _permuted(portion: Portion, axes: tuple[int, ...]) -> Portion:
    return Portion(
        portion.source_corner,
        _ordered(portion.corner, axes),
        _ordered(portion.shape, axes),
        _ordered(portion.axes, axes),
        portion.casts,
    )


def _ordered(numbers: tuple[int, ...], axes: tuple[int, ...]) -> tuple[int, ...]:
    return tuple([numbers[axis] for axis in axes]) if axes else numbers[::-1]


def with_cast(recipe: Recipe, dtype: str) -> Recipe:
    if any(len(portion.casts) >= MOST_CASTS for _, portion in recipe.pieces):
        raise ValueError(f"a tensor is cast over {MOST_CASTS} times")
    pieces = [(source, portion._replace(casts=(*portion.casts, dtype))) for source, portion in recipe.pieces]
    return Recipe(dtype, recipe.shape, pieces, recipe.degree)


def joined(parts: Sequence[Recipe], axis: int) -> Recipe:
    starts = list(accumulate((size_along(part, axis) for part in parts), initial=0))
    shapes = list({part.shape: None for part in parts})
    if len({_with(shape, axis, 0) for shape in shapes}) > 1:
        raise ValueError(
            f"shapes {', '.join(str(list(shape)) for shape in shapes[:4])} cannot be joined on axis {axis}"
        )
    pieces = [
        (source, portion._replace(corner=_with(portion.corner, axis, portion.corner[axis] + start)))
        for part, start in zip(parts, starts, strict=False)
        for source, portion in part.pieces
    ]
    return Recipe(parts[0].dtype, _with(shapes[0], axis, starts[-1]), pieces, None)


def split(recipe: Recipe, axis: int, shares: Sequence[int]) -> list[Recipe]:
    """Parts whose sizes along the axis are in the ratio of `shares`."""
    unit, rest = divmod(size_along(recipe, axis), sum(shares))
    if rest:
        raise ValueError(f"axis {axis} of shape {list(recipe.shape)} does not divide into {sum(shares)} equal parts")
    if not unit:
        return [recipe._replace(degree=None)] * len(shares)
    ends = list(accumulate((share * unit for share in shares), initial=0))
    parts: list[list[Piece]] = [[] for _ in shares]
    for source, portion in recipe.pieces:
        start, stop = portion.corner[axis], portion.corner[axis] + portion.shape[axis]
        for at in range(bisect_right(ends, start) - 1, bisect_right(ends, stop - 1)):
            low, high, theirs = max(start, ends[at]), min(stop, ends[at + 1]), portion.axes[axis]
            source_corner = _with(portion.source_corner, theirs, portion.source_corner[theirs] + low - start)
            corner, shape = _with(portion.corner, axis, low - ends[at]), _with(portion.shape, axis, high - low)
            parts[at].append((source, Portion(source_corner, corner, shape, portion.axes, portion.casts)))
    return [
        Recipe(recipe.dtype, _with(recipe.shape, axis, share * unit), pieces, None)
        for share, pieces in zip(shares, parts, strict=True)
    ]


def size_along(recipe: Recipe, axis: int) -> int:
    if axis >= len(recipe.shape):
        raise ValueError(f"shape {list(recipe.shape)} has no axis {axis}")
    return recipe.shape[axis]


def _with(numbers: tuple[int, ...], axis: int, number: int) -> tuple[int, ...]:
    return (*numbers[:axis], number, *numbers[axis + 1 :])
