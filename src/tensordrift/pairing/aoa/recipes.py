"""Recipes: a tensor as boxes of source keys. Statements work on these, and touch no values.

The functions raise ValueError when the shapes do not allow the step.
"""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

from tensordrift.tensors.assembled import Corner, assemble, placed
from tensordrift.tensors.boxes import Box, Shape
from tensordrift.tensors.casts import cast
from tensordrift.tensors.transforms import crop, permute
from tensordrift.tensors.views import View

MOST_CASTS = 100


class Piece(NamedTuple):
    """A box of a source, with its axes reordered and its values cast, at a place in the result."""

    source: str
    source_corner: Corner
    corner: Corner
    shape: Shape  # in the result
    axes: tuple[int, ...]  # the source's axis for each of the result's
    casts: tuple[str, ...]

    @property
    def source_box(self) -> Box:
        return placed(self.source_corner, tuple([self.shape[self.axes.index(axis)] for axis in range(len(self.axes))]))

    @property
    def is_permuted(self) -> bool:
        return self.axes != tuple(range(len(self.axes)))

    @property
    def steps(self) -> list[str]:
        return [str(list(self.axes)), *self.casts] if self.is_permuted else list(self.casts)


class Recipe(NamedTuple):
    dtype: str | None  # None: a source is too damaged to tell, and the pieces say only which the sources are
    shape: Shape
    pieces: Sequence[Piece]
    degree: int | None  # of the source that it is a plain copy of

    @classmethod
    def of(cls, source: str, dtype: str | None, shape: Shape, degree: int) -> "Recipe":
        origin = (0,) * len(shape)
        return cls(dtype, shape, (Piece(source, origin, origin, shape, tuple(range(len(shape))), ()),), degree)

    @property
    def sources(self) -> list[str]:
        return list({piece.source: None for piece in self.pieces})

    def view(self, sources: Mapping[str, View]) -> View:
        """Raises ValueError if the sources do not have the shapes that the recipe was made for, or differ in dtype."""
        parts = []
        for piece in self.pieces:
            part = sources[piece.source]
            if piece.is_permuted or part.shape != piece.shape:
                part = crop(part, piece.source_box)
            part = permute(part, piece.axes) if piece.is_permuted else part
            for dtype in piece.casts:
                part = cast(part, dtype)
            parts.append((piece.corner, part))
        return assemble(parts[0][1].dtype, self.shape, parts)


def permuted(recipe: Recipe, axes: tuple[int, ...] = ()) -> Recipe:
    """With no axes given, all are reversed."""
    axes = axes or tuple(reversed(range(len(recipe.shape))))
    if len(axes) != len(recipe.shape):
        raise ValueError(f"{list(axes)} is not an order of the axes of shape {list(recipe.shape)}")

    def ordered(numbers: tuple[int, ...]) -> tuple[int, ...]:
        return tuple([numbers[axis] for axis in axes])

    pieces = [
        Piece(p.source, p.source_corner, ordered(p.corner), ordered(p.shape), ordered(p.axes), p.casts)
        for p in recipe.pieces
    ]
    return Recipe(recipe.dtype, ordered(recipe.shape), pieces, recipe.degree)


def with_cast(recipe: Recipe, dtype: str) -> Recipe:
    if any(len(piece.casts) >= MOST_CASTS for piece in recipe.pieces):
        raise ValueError(f"a tensor is cast over {MOST_CASTS} times")
    pieces = [piece._replace(casts=(*piece.casts, dtype)) for piece in recipe.pieces]
    return Recipe(dtype, recipe.shape, pieces, recipe.degree)


def joined(parts: Sequence[Recipe], axis: int) -> Recipe:
    starts = list(accumulate((size_along(part, axis) for part in parts), initial=0))
    shapes = list({part.shape: None for part in parts})
    if len({_with(shape, axis, 0) for shape in shapes}) > 1:
        raise ValueError(
            f"shapes {', '.join(str(list(shape)) for shape in shapes[:4])} cannot be joined on axis {axis}"
        )
    pieces = [
        piece._replace(corner=_with(piece.corner, axis, piece.corner[axis] + start))
        for part, start in zip(parts, starts, strict=False)
        for piece in part.pieces
    ]
    return Recipe(parts[0].dtype, _with(shapes[0], axis, starts[-1]), pieces, None)


def split(recipe: Recipe, axis: int, shares: Sequence[int]) -> list[Recipe]:
    """Parts whose sizes along the axis are in the ratio of `shares`."""
    unit, rest = divmod(size_along(recipe, axis), sum(shares))
    if rest:
        raise ValueError(f"axis {axis} of shape {list(recipe.shape)} does not divide into {sum(shares)} equal parts")
    if not unit:
        return [recipe._replace(degree=None)] * len(shares)
    cuts = list(accumulate((share * unit for share in shares), initial=0))
    parts: list[list[Piece]] = [[] for _ in shares]
    for piece in recipe.pieces:
        start, stop = piece.corner[axis], piece.corner[axis] + piece.shape[axis]
        for at in range(bisect_right(cuts, start) - 1, bisect_right(cuts, stop - 1)):
            low, high, theirs = max(start, cuts[at]), min(stop, cuts[at + 1]), piece.axes[axis]
            source_corner = _with(piece.source_corner, theirs, piece.source_corner[theirs] + low - start)
            corner, shape = _with(piece.corner, axis, low - cuts[at]), _with(piece.shape, axis, high - low)
            parts[at].append(Piece(piece.source, source_corner, corner, shape, piece.axes, piece.casts))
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
