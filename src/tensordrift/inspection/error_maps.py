"""Pictures of where in a pair of tensors the error lies: bounded grids of each leading axis by the last one."""

import bisect
from collections.abc import Iterator
from typing import Any

import numpy as np

from tensordrift.diagnosis.rows import Row
from tensordrift.inspection.profile import differences, squares, typical_size
from tensordrift.tensors.boxes import Box, Chunks, Shape
from tensordrift.tensors.views import Array, View

CELLS = 64  # along an axis
MOST_CHUNKS = 64
_MOST_GRIDS = 4
_SMALL = 0.1  # of a typical element: the error of a cell of smaller ones is measured against this


def error_map(target: View, golden: View, row: Row) -> list[dict[str, Any]]:
    """Return the cells of the pair's grids, as rows of `error_maps`. Of a large pair, a sample is read."""
    shape, scale = target.shape, typical_size(row)
    long = [axis for axis, size in enumerate(shape) if size > 1]
    if not long:
        return []
    *leading, last = long
    kept: list[int | None] = [*sorted(leading, key=shape.__getitem__)[-_MOST_GRIDS:]]
    grids = [_Grid(shape, axis, last) for axis in kept or [None]]
    for box, _, t, g, errors in differences(target, golden, _sample(Chunks.of(shape), _worst(target, golden, row))):
        is_unmatched, is_nan = np.isinf(errors), np.isnan(t) | np.isnan(g)
        summed = [*squares(errors, g, scale), is_unmatched & is_nan, is_unmatched & ~is_nan, np.ones(g.shape, bool)]
        largest = np.where(is_unmatched, 0, errors)
        for grid in grids:
            grid.add(box, summed, largest)
    return [cell for grid in grids for cell in grid.cells()]


def _worst(target: View, golden: View, row: Row) -> int:
    """Return the flat start of the first chunk with an unmatched NaN or Inf, or else the index of the largest error."""
    for box, start in Chunks.of(target.shape) if row["n_nonfinite_diff"] else ():
        if (np.isfinite(target.read(box)) != np.isfinite(golden.read(box))).any():
            return start
    return row["worst_index"] or 0


def _sample(chunks: Chunks, worst: int) -> list[tuple[Box, int]]:
    """Return the chunk with the worst element, and one from each stretch: at random, or only some heads might show."""
    stretches = np.array_split(np.arange(chunks.count), min(chunks.count, MOST_CHUNKS))
    with_worst = bisect.bisect(range(chunks.count), worst, key=lambda index: chunks.box(index)[1]) - 1
    return [chunks.box(int(index)) for index in sorted({with_worst, *map(np.random.default_rng(0).choice, stretches)})]


class _Grid:
    """Sums over the cells of two axes. A cell takes in all indices of the other axes."""

    def __init__(self, shape: Shape, row_axis: int | None, column_axis: int) -> None:
        self.axes = row_axis, column_axis
        self.edges = [_edges(1 if axis is None else shape[axis]) for axis in self.axes]
        cells = [len(edges) - 1 for edges in self.edges]
        self.sums = np.zeros((5, *cells))  # the squares of the error and of the golden; unmatched NaN and Inf; elements
        self.largest = np.zeros(cells)

    def add(self, box: Box, summed: list[Array], largest: Array) -> None:
        sides = [slice(0, 1) if axis is None else box[axis] for axis in self.axes]
        others = tuple(axis for axis in range(len(box)) if axis not in self.axes)
        (rows, row_starts), (columns, column_starts) = map(_crossed, sides, self.edges)
        folds = [(np.add, *pair) for pair in zip(self.sums, summed, strict=True)]
        for fold, totals, values in [*folds, (np.maximum, self.largest, largest)]:
            if values.any():
                plane = np.atleast_2d(fold.reduce(values, others, float))
                found = fold.reduceat(fold.reduceat(plane, column_starts, 1), row_starts, 0)
                totals[rows, columns] = fold(totals[rows, columns], found)

    def cells(self) -> Iterator[dict[str, Any]]:
        errors, goldens, nans, infs, counts = self.sums
        floors = _SMALL**2 * (goldens.sum() / counts.sum() or 1) * counts
        for row, column in np.argwhere(counts).tolist():
            at = row, column
            yield {
                **dict(zip(("row_axis", "column_axis"), self.axes, strict=True)),
                **dict(zip(("row_start", "row_stop"), self.edges[0][row:], strict=False)),
                **dict(zip(("column_start", "column_stop"), self.edges[1][column:], strict=False)),
                "rel_l2": float(np.sqrt(errors[at] / max(goldens[at], floors[at]))),
                "max_abs_err": float(self.largest[at]),
                **{"n": int(counts[at]), "n_nan": int(nans[at]), "n_inf": int(infs[at])},
            }


def _edges(size: int) -> list[int]:
    """Return where the cells of an axis begin, and its end. Their width is a power of two, as that of a head is."""
    return [*range(0, size, 1 << ((size - 1) // CELLS).bit_length()), size]


def _crossed(side: slice, edges: list[int]) -> tuple[slice, list[int]]:
    """Return the cells that one side of a chunk crosses, and where in the chunk each begins."""
    cells = slice(bisect.bisect(edges, side.start) - 1, bisect.bisect_left(edges, side.stop))
    return cells, [max(edge - side.start, 0) for edge in edges[cells]]
