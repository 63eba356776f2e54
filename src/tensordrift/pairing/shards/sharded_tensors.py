"""A tensor as the ranks of a stage hold it, and the whole that a layout makes of their pieces."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product
from typing import TypeVar

from tensordrift.formats.records import Statistics, Tensor
from tensordrift.tensors.boxes import Box, Shape, unravel
from tensordrift.tensors.placements import Cut, Layout, Partial, Replicate, Shard, spell_layout
from tensordrift.tensors.unsharding import held, joined_shape, unshard

Place = tuple[int, ...]  # a coordinate on each axis of a layout
T = TypeVar("T")

_MOST_RANGES = 4
_BEYOND = "outer"  # the axis of ranks that a recorded layout does not speak of


@dataclass(frozen=True)
class Grid:
    """Where the ranks of a stage stand on the axes of a mesh."""

    sizes: Mapping[str, int]
    coordinates: Mapping[int, Mapping[str, int]]  # by rank
    _groups: dict[tuple[str, ...], dict[Place, list[int]]] = field(default_factory=dict)

    @classmethod
    def of_mesh(cls, ranks: Sequence[int], mesh: Mapping[str, int]) -> "Grid":
        places = {rank: dict(zip(mesh, unravel(at, (*mesh.values(),)), strict=True)) for at, rank in enumerate(ranks)}
        return cls({axis: size for axis, size in mesh.items() if size > 1}, places)

    @classmethod
    def of_cuts(cls, cuts: Mapping[int, Sequence[Cut]]) -> "Grid":
        """Return the grid of the cuts. If they are of a sub-mesh, its copies stand along one more axis."""
        sizes = {cut.axis: cut.size for own in cuts.values() for cut in own if cut.size > 1}
        places = {rank: {cut.axis: cut.coordinate for cut in own} for rank, own in cuts.items()}
        groups = [ranks for ranks in cls(sizes, places).groups((*sizes,)).values() if ranks]
        if sizes and len({len(ranks) for ranks in groups}) == 1 and len(groups[0]) > 1:
            sizes = {_BEYOND: len(groups[0]), **sizes}
            places = {rank: {_BEYOND: at, **places[rank]} for ranks in groups for at, rank in enumerate(ranks)}
        return cls(sizes, places)

    def shared(self, axis: str, count: int) -> "Grid":
        """Return the grid in which `count` neighbours along an axis have one place on it, and differ on a new axis."""
        inner = f"{axis}_shared"
        places = {r: {**own, axis: own[axis] // count, inner: own[axis] % count} for r, own in self.coordinates.items()}
        return Grid({**self.sizes, axis: self.sizes[axis] // count, inner: count}, places)

    def groups(self, axes: tuple[str, ...]) -> dict[Place, list[int]]:
        """Return the ranks at each place on these axes, in row-major order. Those of one place hold copies."""
        if axes not in self._groups:
            found: dict[Place, list[int]] = {place: [] for place in product(*(range(self.sizes[a]) for a in axes))}
            for rank, own in self.coordinates.items():
                found.get(tuple([own.get(axis, -1) for axis in axes]), []).append(rank)
            self._groups[axes] = found
        return self._groups[axes]


@dataclass(frozen=True)
class ShardedTensor:
    """The layouts that its methods take list only shards and partial sums, on axes that its grid has."""

    lead: Tensor  # gives the whole its names
    pieces: Mapping[int, Tensor]  # by rank, for those that have one
    grid: Grid

    def effective(self, layout: Layout) -> Layout:
        """Return a layout less what cuts nothing here."""
        return tuple([entry for entry in layout if entry[0] in self.grid.sizes and not isinstance(entry[1], Replicate)])

    def copies(self, layout: Layout) -> dict[Place, list[int]]:
        """Return, for each place, the ranks that have a usable piece of it."""
        groups = self.grid.groups(tuple([axis for axis, _ in layout]))
        return {place: [rank for rank in ranks if self._has(rank)] for place, ranks in groups.items()}

    def along(self, axis: str) -> list[Tensor]:
        """Return the usable pieces of the first line of ranks that runs along an axis."""
        lines = self.grid.groups(tuple([other for other in self.grid.sizes if other != axis]))
        return [self.pieces[rank] for rank in next(iter(lines.values())) if self._has(rank)]

    def is_complete(self, layout: Layout) -> bool:
        return all(self.copies(layout).values())

    def shape(self, layout: Layout, expected: Shape | None = None) -> Shape | None:
        """Return the whole's shape, or None if the pieces do not fit. If some are missing, it must be `expected`."""
        shapes = {place: self.pieces[ranks[0]].shape or () for place, ranks in self.copies(layout).items() if ranks}
        try:
            if self.is_complete(layout):
                return self._fold(layout, list(shapes.values()), joined_shape)
            whole = expected or self._fold(layout, [max(shapes.values())] * len(self.copies(layout)), joined_shape)
            lengths = ([sum(map(len, runs)) for runs in self._held(whole, layout, place)] for place in shapes)
            return whole if list(map(tuple, lengths)) == list(shapes.values()) else None
        except ValueError:
            return None

    def whole(self, layout: Layout, chosen: Sequence[int] = (), expected: Shape | None = None) -> Tensor:
        """Return the tensor made of the `chosen` rank for each place, or of the first; or one that says why not."""
        cuts = tuple([Cut(axis, placement, self.grid.sizes[axis]) for axis, placement in layout])
        bare = self.lead._replace(view=None, statistics=None, checksum=None, damage=None, cuts=cuts)
        if not self.is_complete(layout):
            shape = self.shape(layout, expected)
            return bare._replace(shape=shape, damage=self._missing(layout, shape))
        pieces = [self.pieces[rank] for rank in chosen or [ranks[0] for ranks in self.copies(layout).values()]]
        if not layout:
            return pieces[0]._replace(name=bare.name, cuts=cuts)
        try:
            return self._fold(layout, pieces, lambda parts, placement: _joined(bare, parts, placement))
        except ValueError as error:
            return bare._replace(
                damage=f"{bare.name} does not fit {{{spell_layout(layout)}}}: {error}. Check --shards."
            )

    def boxes(self, layout: Layout) -> list[tuple[int, Box]]:
        """Return the boxes of the whole that each rank holds; none of a partial sum, or of a cut into many runs."""
        if not (layout and all(isinstance(how, Shard) for _, how in layout) and (shape := self.shape(layout))):
            return []
        found = []
        for place, ranks in self.copies(layout).items():
            runs = self._held(shape, layout, place)
            if math.prod(map(len, runs)) > _MOST_RANGES:
                return []
            found += [
                (rank, tuple([slice(run.start, run.stop) for run in box]))
                for rank in ranks[:1]
                for box in product(*runs)
            ]
        return found

    def _has(self, rank: int) -> bool:
        piece = self.pieces.get(rank)
        return piece is not None and piece.shape is not None and not piece.damage

    def _fold(self, layout: Layout, items: list[T], join: Callable[[Sequence[T], Shard | Partial], T]) -> T:
        """Return the items joined into one. The last cut is undone first."""
        for axis, placement in reversed(layout):
            assert not isinstance(placement, Replicate)
            size = self.grid.sizes[axis]
            items = [join(items[at : at + size], placement) for at in range(0, len(items), size)]
        return items[0]

    def _held(self, shape: Shape, layout: Layout, place: Place) -> list[list[range]]:
        cuts = zip(layout, place, strict=True)
        return held(shape, [(how, self.grid.sizes[axis], at) for (axis, how), at in cuts if isinstance(how, Shard)])

    def _missing(self, layout: Layout, shape: Shape | None) -> str:
        place = next(place for place, ranks in self.copies(layout).items() if not ranks)
        ranks = self.grid.groups(tuple([axis for axis, _ in layout]))[place]
        damage = [piece.damage for rank in ranks or self.pieces if (piece := self.pieces.get(rank)) and piece.damage]
        holder = f"rank {ranks[0]}" if ranks else ", ".join(f"{e[0]} {at}" for e, at in zip(layout, place, strict=True))
        part = "a part"
        if shape is not None:
            term = "a term of " * any(isinstance(placement, Partial) for _, placement in layout)
            part = f"{term}[{', '.join(map(_spelled, self._held(shape, layout, place)))}] of shape {list(shape)}"
        return f"{self.lead.name} lacks {part}, which {holder} should hold" + "".join(f": {d}" for d in damage[:1])


def _joined(bare: Tensor, parts: Sequence[Tensor], placement: Shard | Partial) -> Tensor:
    shape = joined_shape([part.shape or () for part in parts], placement)
    views = [part.view for part in parts if part.view]
    if len(views) == len(parts):
        return bare._replace(shape=shape, view=unshard(views, placement))
    if isinstance(placement, Partial) or any(part.skip for part in parts):
        return bare._replace(shape=shape, skip="the statistics of a partial sum do not follow from those of its terms")
    return bare._replace(shape=shape, statistics=_statistics(parts))


def _statistics(parts: Sequence[Tensor]) -> Statistics | None:
    """Return the whole's statistics, which follow from those of its shards."""
    filled = [(math.prod(part.shape or ()), part.statistics) for part in parts if 0 not in (part.shape or ())]
    known = [statistics for _, statistics in filled if statistics]
    if not known or len(known) < len(filled):
        return None

    def mean(means: Sequence[float]) -> float:
        return sum(mean * count for mean, (count, _) in zip(means, filled, strict=True)) / sum(n for n, _ in filled)

    folds: list[Callable[[Sequence[float]], float]] = [min, max, mean, lambda norms: math.hypot(*norms)]
    columns = zip(folds, zip(*known, strict=True), strict=True)
    return Statistics(*[None if None in c else math.nan if any(map(math.isnan, c)) else fold(c) for fold, c in columns])


def _spelled(runs: Sequence[range]) -> str:
    shown = [f"{run.start}:{run.stop}" for run in runs[:_MOST_RANGES]] + ["..."] * (len(runs) > _MOST_RANGES)
    return " + ".join(shown) or "0:0"
