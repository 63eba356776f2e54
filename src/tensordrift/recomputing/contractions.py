"""Checking a product without multiplying it out (Freivalds).

With R a seeded matrix of ±1, y @ R is compared with x @ (W @ R). The squared difference, over R's number of
columns, estimates each row's squared error. The same from the left gives each column's. Every element counts, and the
time is linear.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache, partial, reduce
from random import Random

import numpy as np

from tensordrift.ops.computations import Contraction, Labelled
from tensordrift.recomputing.precision import TFLOAT32, Precision
from tensordrift.recomputing.tally import PLAIN, Slices, Tally
from tensordrift.tensors.boxes import Shape, extent, middle, place, tile_shape, tiles, whole
from tensordrift.tensors.transforms import crop
from tensordrift.tensors.views import Array

_PROBES = 8
_SIDE = 1 << 16  # rows, columns or terms that are worked on at once. Memory is some hundred bytes for each
_TILE = 3 << 16  # elements that are read at once
_SAMPLE_COLUMNS, _SAMPLE_READS = 128, 1 << 21
_PARTS = 4  # in which a device may cut a sum. They can be far larger than it, if they cancel
_TRANSFORMED = 8  # times: how much more Winograd's transform rounds than a float32 sum

Spans = Mapping[str, slice]  # a box, by its axes' letters
Weights = tuple[Array | None, Array | None]  # for the sums of a matrix along its rows, and along its columns


def add_contraction(tally: Tally, work: Contraction, precision: Precision, is_plain: bool) -> None:
    """Add the product's error to the tally; and with `is_plain`, the rounding of a plain implementation."""
    for spans, parts in _panels(work, _PARTS if is_plain and precision.dtype != TFLOAT32 else 1):
        _Panel(work, spans, precision, is_plain).add_to(tally, parts)


def rough_contraction(work: Contraction, precision: Precision) -> Iterator[tuple[Array, Array]]:
    """Yield the observed result and the right one, probed by one vector. That takes a third of the time."""
    for spans, parts in _panels(work, 1):
        yield _Panel(work, spans, precision, False).by_row(parts)


def _panels(work: Contraction, count: int) -> Iterator[tuple[Spans, list[Spans]]]:
    """Yield boxes of the result, each with its terms cut into at least `count` parts."""
    batch, rows, columns, terms = work.groups
    steps = [tile_shape(_shape(work, axes), _SIDE) for axes in (rows, columns)]
    of_terms = tile_shape(_shape(work, terms), min(-(-work.terms // count), _SIDE))
    of_batch = tile_shape(_shape(work, batch), max(_SIDE // max(map(math.prod, (*steps, of_terms))), 1))
    kept = batch + rows + columns
    for box in tiles(whole(_shape(work, kept)), (*of_batch, *steps[0], *steps[1])):
        spans = dict(zip(kept, box, strict=True))
        cuts = tiles(whole(_shape(work, terms)), of_terms)
        yield spans, [spans | dict(zip(terms, each, strict=True)) for each in cuts]


class _Panel:
    """Some rows and columns of a product. An array for them is [batch, rows or columns, probes]."""

    def __init__(self, work: Contraction, spans: Spans, precision: Precision, is_plain: bool) -> None:
        self._work, self._spans, self._precision, self._is_plain = work, spans, precision, is_plain
        self._batch, *self._sides, self._terms = work.groups
        self._probes = [_probes(_count(spans, axes), side, precision.wide) for side, axes in enumerate(self._sides)]
        self._ones = [np.ones((1, len(each[0]), 1), precision.wide) for each in self._probes]

    def add_to(self, tally: Tally, parts: Sequence[Spans]) -> None:
        work, precision, of_tiles = self._work, self._precision, list[float]()

        def counted(values: Array) -> Array:
            flat = values.ravel("K")
            of_tiles.append(float(flat @ flat))
            return values

        products = reduce(lambda a, b: list(map(np.add, a, b)), map(self._products, parts))
        seen, steps, *squares = self._of_result(work.observed, counted, precision.steps, *[np.square] * self._is_plain)
        of_steps = self._of_steps(parts) if self._is_plain and precision.dtype != TFLOAT32 else None
        added = self._of_bias(work.bias) if work.bias else None
        slices, sizes = [], []
        for side, axes in enumerate(self._sides):
            right = work.alpha * products[side] + (work.beta * added[0][side] if added else 0)
            once, plain = precision.once * steps[side].ravel(), None
            if self._is_plain:
                of_bias = work.beta**2 * added[1][side] if added else 0
                is_cut = len(parts) > 1 and precision.dtype != TFLOAT32
                terms = work.alpha**2 * np.maximum(products[2 + side], products[4 + side] * is_cut)
                plain = self._plain(squares[0][side], steps[side], terms, of_bias).ravel()
                plain += of_steps[side].ravel() if of_steps else 0
            if work.is_transformed and not precision.arithmetic.is_narrow:
                once *= _TRANSFORMED**2
            index = partial(_index, work, self._spans, self._batch + axes)
            length = len(self._ones[1 - side][0])
            slices.append(Slices(np.square(seen[side] - right).sum(-1).ravel(), once, plain, length, index))
            sizes.append((float(np.square(right).sum()), float(np.square(seen[side]).sum())))
        # A side with no more columns than probes is exact. Otherwise both estimate the same error.
        errors = [float(each.error.sum()) for each in slices]
        exact = [error for error, probes in zip(errors, self._probes[::-1], strict=True) if len(probes[0]) <= _PROBES]
        of_right, of_seen = map(sum, zip(*sizes, strict=True))
        size = sum(of_tiles) * of_right / of_seen if of_seen else of_right / 2
        tally.add(exact[0] if exact else sum(errors) / 2, size, *slices)

    def by_row(self, parts: Sequence[Spans]) -> tuple[Array, Array]:
        """Return `y @ r` for one random vector, and what it should be."""
        work, (rows, columns) = self._work, self._sides
        probes = _noise(len(self._ones[1][0]), 1, 0).astype(self._precision.wide)

        def times(matrix: Labelled, spans: Spans, kept: str, summed: str, weights: Array) -> Array:
            return self._sums(matrix, spans, kept, summed, [_same], [(weights, None)])[0][0]

        right = np.zeros(1, probes.dtype)
        if work.bias:
            own_rows = rows if {*work.bias.axes} & {*rows} else ""
            right = work.beta * times(work.bias, self._spans, own_rows, columns, probes)
        for spans in parts:
            probed = times(work.right, spans, self._terms, columns, probes)
            right = right + work.alpha * times(work.left, spans, rows, self._terms, probed)
        return times(work.observed, self._spans, rows, columns, probes), right

    def _of_steps(self, parts: Sequence[Spans]) -> list[Array] | None:
        """Return the variance that rounding the left factor to a grid adds, by row and by column: Σ step² w² / 12."""
        if not (work := self._work).steps:
            return None
        panel = _Panel(replace(work, left=work.left._replace(view=work.steps)), self._spans, self._precision, True)
        return [
            work.alpha**2 / 12 * reduce(np.add, each)
            for each in zip(*(panel._products(p)[2:4] for p in parts), strict=True)
        ]

    def _plain(self, squares: Array, steps: Array, terms: Array, bias: Array | float) -> Array:
        """Return the variance of a plain product's error, from the sums of its squared results, terms and biases."""
        precision, count = self._precision, self._work.terms
        if precision.dtype == TFLOAT32:
            spread = 2 * PLAIN**2 * terms  # both factors are rounded, and that is no worst case
        else:
            # Partial sums are rounded too, and in float16 no more finely than the result.
            spread = squares + terms + bias + (self._work.partials - 1) * np.maximum(terms, 2 * steps) / 2
            if not precision.arithmetic.is_narrow:
                spread += (count - 1) * np.maximum(terms, squares)  # a running sum, whose largest term may come first
        return np.multiply(spread, precision.relative, dtype=float)

    def _products(self, spans: Spans) -> list[Array]:
        """Return the probed product by row and by column; if plain, then its squared terms and its own squares."""
        factors = self._work.left, self._work.right
        changes: list[Callable[[Array], Array]] = [_same, np.square] if self._is_plain else [_same]
        # Each factor needs the other's probed form, so the smaller is read twice.
        small = int(_count(spans, factors[1].axes) < _count(spans, factors[0].axes))

        def sums(side: int, weights: Sequence[Weights]) -> list[list[Array]]:
            return self._sums(factors[side], spans, self._sides[side], self._terms, changes, weights)

        own = [(self._probes[side], self._ones[side])[: len(changes)] for side in (0, 1)]
        first = sums(small, [(None, each) for each in own[small]])
        large = sums(1 - small, [(of_small, each) for (_, of_small), each in zip(first, own[1 - small], strict=True)])
        last = sums(small, [(of_large, None) for _, of_large in large])
        by_side = (large, last) if small else (last, large)
        found = [by_side[side][change][0] for change in range(len(changes)) for side in (0, 1)]
        return found + [np.square(each).sum(-1, keepdims=True) for each in found[:2] if self._is_plain]

    def _of_bias(self, bias: Labelled) -> list[list[Array]]:
        """Return what `_of_result` does. A bias that all rows share is read as one row."""
        changes: list[Callable[[Array], Array]] = [_same, np.square] if self._is_plain else [_same]
        if {*bias.axes} & {*self._sides[0]}:
            return self._of_result(bias, *changes)
        weights = [(each[1], each[0].sum(1, keepdims=True)) for each in (self._probes, self._ones)][: len(changes)]
        return self._sums(bias, self._spans, "", self._sides[1], changes, weights)

    def _of_result(self, matrix: Labelled, *changes: Callable[[Array], Array]) -> list[list[Array]]:
        """Return, by row and by column, the matrix probed, and the plain sums of its further changes."""
        weights = [(self._probes[1], self._probes[0]), *[(self._ones[1], self._ones[0])] * (len(changes) - 1)]
        return self._sums(matrix, self._spans, self._sides[0], self._sides[1], changes, weights)

    def _sums(
        self,
        matrix: Labelled,
        spans: Spans,
        rows: str,
        columns: str,
        changes: Sequence[Callable[[Array], Array]],
        weights: Sequence[Weights],
    ) -> list[list[Array]]:
        """Return `m @ a` and `m.T @ b` for each change `m` of the matrix and its weights `a` and `b`, in one read."""
        groups, wide = (self._batch, rows, columns), self._precision.wide
        batch, *shapes = (extent(tuple(spans[axis] for axis in axes)) for axes in groups)
        found = [
            [
                np.zeros((*batch, *shape, 0 if each is None else each.shape[-1]), wide)
                for shape, each in zip(shapes, pair, strict=True)
            ]
            for pair in weights
        ]
        order = "".join(dict.fromkeys(matrix.axes + "".join(groups)))
        order = order[len(matrix.axes) :] + matrix.axes
        box = tuple(spans[axis] for axis in order)
        for tile in tiles(box, tile_shape(extent(box), _TILE)):
            here = dict(zip(order, tile, strict=True))
            values = _matrices(matrix, here, groups, wide)
            of_batch, *sides = (
                tuple([slice(here[a].start - spans[a].start, here[a].stop - spans[a].start) for a in axes])
                for axes in groups
            )
            for change, pair, totals in zip(changes, weights, found, strict=True):
                changed = change(values)
                for side, each in enumerate(pair):
                    if each is not None:
                        own = _cut(each, batch, shapes[1 - side], of_batch, sides[1 - side])
                        part = totals[side][(*of_batch, *sides[side])]
                        part += ((own.mT @ changed).mT if side else changed @ own).reshape(part.shape)
        count = math.prod(batch)
        return [
            [
                each.reshape(count, math.prod(shape), -1 if each.size else 0)
                for each, shape in zip(pair, shapes, strict=True)
            ]
            for pair in found
        ]


def sample_of_contraction(work: Contraction, elements: int) -> Contraction:
    """Return the product of a few rows and columns from the middle, with all their terms."""
    batch, rows, columns, terms = work.groups
    most = max(_SAMPLE_READS // work.terms, 1)
    of_columns = tile_shape(_shape(work, columns), min(_SAMPLE_COLUMNS, most))
    of_rows = tile_shape(_shape(work, rows), min(elements // math.prod(of_columns), most))
    sides = math.prod(of_rows), math.prod(of_columns)
    of_batch = tile_shape(_shape(work, batch), max(min(elements // math.prod(sides), most // sum(sides)), 1))
    axes = batch + rows + columns + terms
    box = middle(_shape(work, axes), (*of_batch, *of_rows, *of_columns, *_shape(work, terms)))
    if extent(box) == _shape(work, axes):
        return work
    spans = dict(zip(axes, box, strict=True))

    def cut(each: Labelled) -> Labelled:
        return each._replace(view=crop(each.view, tuple(spans[axis] for axis in each.axes)))

    sizes, bias = dict(zip(axes, extent(box), strict=True)), work.bias and cut(work.bias)
    left, right, observed = map(cut, (work.left, work.right, work.observed))
    steps = work.steps and cut(work.left._replace(view=work.steps)).view
    return replace(work, left=left, right=right, observed=observed, bias=bias, sizes=sizes, steps=steps)


def as_matrices(work: Contraction) -> tuple[Array, Array, Array, Array]:
    """Return a small product's left and right factors, its bias and its result, in float64 and with their scales."""
    (batch, rows, columns, terms), spans = work.groups, {axis: slice(0, size) for axis, size in work.sizes.items()}
    observed = _matrices(work.observed, spans, (batch, rows, columns), float)
    bias = _matrices(work.bias, spans, (batch, rows, columns), float) if work.bias else np.zeros_like(observed)
    left = _matrices(work.left, spans, (batch, rows, terms), float)
    return work.alpha * left, _matrices(work.right, spans, (batch, terms, columns), float), work.beta * bias, observed


def _matrices(matrix: Labelled, spans: Spans, groups: Sequence[str], wide: type) -> Array:
    """Return a box with one axis for each group. An axis that the view lacks is repeated."""
    view, own = matrix
    axes = "".join(groups)
    values: Array = view.read(tuple([spans[axis] for axis in own])).astype(wide, copy=False)
    if lacking := "".join(axis for axis in axes if axis not in own):
        own = lacking + own
        values = np.broadcast_to(values, extent(tuple(spans[axis] for axis in own))).copy()
    return values.transpose([own.index(axis) for axis in axes]).reshape([_count(spans, each) for each in groups])


def _cut(weights: Array, batch: Shape, shape: Shape, of_batch: Sequence[slice], box: Sequence[slice]) -> Array:
    """Return the weights of a tile. The whole batch may share one set."""
    if len(weights) == 1:
        batch, of_batch = (), ()
    part = weights.reshape(*batch, *shape, -1)[(*of_batch, *box)]
    return part.reshape(-1, math.prod(extent(tuple(box))), part.shape[-1])


@lru_cache(maxsize=64)
def _probes(count: int, seed: int, wide: type) -> Array:
    if count <= _PROBES:
        return np.eye(count, dtype=wide)[None]
    return (np.sign(_noise(count, _PROBES, seed)) / math.sqrt(_PROBES)).astype(wide)


def _noise(count: int, columns: int, seed: int) -> Array:
    """Return random numbers that are never zero. NumPy's generators are slow to import, and may change."""
    return np.frombuffer(Random(seed).randbytes(count * columns), np.int8).reshape(1, count, columns) + 0.5


def _same(values: Array) -> Array:
    return values


def _shape(work: Contraction, axes: str) -> Shape:
    return tuple([work.sizes[axis] for axis in axes])


def _count(spans: Spans, axes: str) -> int:
    return math.prod([spans[axis].stop - spans[axis].start for axis in axes])


def _index(work: Contraction, spans: Spans, axes: str, at: int) -> int:
    return place(tuple(spans[axis] for axis in axes), _shape(work, axes), at)
