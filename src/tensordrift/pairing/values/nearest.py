"""Matches: two tensors, each of which is the other's nearest."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from itertools import product
from typing import NamedTuple

import numpy as np

from tensordrift import storage
from tensordrift.pairing.values.families import skeleton
from tensordrift.pairing.values.forms import PLAIN, SUM, Form, forms_of, go_together
from tensordrift.pairing.values.sketches import SAMPLES, End, Sketches, clipped
from tensordrift.tensors import dtypes
from tensordrift.tensors.boxes import Shape
from tensordrift.tensors.extents import extents
from tensordrift.tensors.views import Array

EXACT = 1e-6  # a distance that is as good as none
_OF_FAMILY, _OF_SHAPE = 8, 200  # so many tensors of one shape are tried in all forms
_CHANCE = 5.5  # standard deviations of the correlation of unrelated sketches
_NEAR_BY_STEPS = np.array([0, 0.6, 0.85])  # the least correlation: among many forms, one fits a little by chance
_A_STEP = 0.5  # what a step adds to a match's distance, as a share of it
_A_SCALE = 0.2  # the distance that another scale or offset counts for, however large it is
_OF_PEAKS = 0.25  # the distance that a factor of e between two peaks counts for
_FEWEST = 5  # elements: fewer correlate by chance
_BLOCK, _TABLES = 1024, 3


class Match(NamedTuple):
    ours: End
    theirs: End
    distance: float
    is_certain: bool = False  # it is known from something other than its values

    @property
    def ends(self) -> tuple[End, End]:
        return self.ours, self.theirs

    @property
    def cost(self) -> float:
        return (self.distance + EXACT) * (1 + _A_STEP * (_steps(self.ours.form) + 1.1 * _steps(self.theirs.form)))


def find_matches(ours: Sketches, theirs: Sketches) -> list[Match]:
    """Return the matches. A few of each family are tried in every form, and the others in those that served."""
    sides = _Forms(ours, theirs, is_target=True), _Forms(theirs, ours, is_target=False)
    probed = _mutual(ours, theirs, *(side.probes() for side in sides))
    ends = sides[0].all([each.ours for each in probed]), sides[1].all([each.theirs for each in probed])
    return _mutual(ours, theirs, *ends)


class _Forms:
    def __init__(self, own: Sketches, other: Sketches, is_target: bool) -> None:
        counts = frozenset(math.prod(each.view.shape) for each in other.sightings.values())
        self._own = own
        self._possible = cache(lambda shape, is_weight: list(forms_of(shape, counts, is_weight, is_target)))
        self._firsts = [seen for name in own.sightings.of_first if all((seen := own.sightings[name]).view.shape)]

    def probes(self) -> list[End]:
        tried, ends = Counter[object](), []
        for each in self._firsts:
            shape, family = each.view.shape, (each.view.shape, skeleton(each))
            if tried[family] < _OF_FAMILY and tried[shape] < _OF_SHAPE:
                tried.update([family, shape])
                ends += self._ends(each.name, self._possible(shape, each.is_weight))
        return ends

    def all(self, matched: Sequence[End]) -> list[End]:
        served: dict[Shape, dict[Form, None]] = defaultdict(dict)
        for name, form in (each for each in matched if each.form not in (PLAIN, SUM)):
            parts = range(len(form.numbers)) if form.kind == "split" else [form.part]
            served[self._own.sightings[name].view.shape] |= dict.fromkeys(form._replace(part=part) for part in parts)
        firsts = storage.ahead(self._firsts, lambda each: extents(each.view))
        return [end for each in firsts for end in self._ends(each.name, [*served[each.view.shape]])]

    def _ends(self, name: str, forms: list[Form]) -> list[End]:
        ends = [End(name, form) for form in (PLAIN, *forms, SUM)]
        self._own.read(name, [end.form for end in ends])
        return ends


class _Rows(NamedTuple):
    """Distinct sketches of one number of elements."""

    ends: list[list[End]]  # of one tensor: several splits may have a part in common
    values: Array
    steps: Array
    is_discrete: Array
    peaks: Array  # as logarithms, or NaN


def _mutual(ours: Sketches, theirs: Sketches, our_ends: Sequence[End], their_ends: Sequence[End]) -> list[Match]:
    own, other = _by_count(ours, our_ends), _by_count(theirs, their_ends)
    counts = sorted(count for count in own.keys() & other.keys() if count >= _FEWEST)
    found = [each for n in counts for each in _nearest(_rows(ours, own[n]), _rows(theirs, other[n]), min(n, SAMPLES))]
    return _in_one_layout(found)


def _in_one_layout(matches: Sequence[Match]) -> list[Match]:
    """Return the matches in each tensor's best layout. Of splits that share the nearest part, that is the fullest."""
    shares: dict[tuple[int, str, Form], float] = defaultdict(float)
    for side, end in {(side, each.ends[side]) for each in matches for side in (0, 1)}:
        sizes = end.form.numbers
        shares[side, end.name, end.form.layout] += sizes[end.form.part] / sum(sizes) if end.form.kind == "split" else 1

    def layouts(match: Match) -> list[tuple[int, str, Form]]:
        return [(side, end.name, end.form.layout) for side, end in enumerate(match.ends) if end.form != SUM]

    chosen, kept = dict[tuple[int, str], Form](), []
    for match in sorted(matches, key=lambda each: (each.cost, -sum(shares[key] for key in layouts(each)))):
        if all(chosen.get((side, name), layout) == layout for side, name, layout in layouts(match)):
            kept.append(match)
            chosen |= {(side, name): layout for side, name, layout in layouts(match)}
    return kept


def _by_count(side: Sketches, ends: Sequence[End]) -> Mapping[int, list[End]]:
    found = defaultdict(list)
    for end in sorted(ends, key=lambda each: each.form == SUM):
        if count := side.count(end):
            found[count].append(end)
    return found


def _rows(side: Sketches, ends: Sequence[End]) -> _Rows:
    """Return the ends less constant ones. Of equal ones, the first stays, as its op made the values."""
    copies: dict[bytes, list[End]] = defaultdict(list)
    for end in ends:
        copies[side.of(end).tobytes()].append(end)
    values = clipped(np.frombuffer(b"".join(copies), np.float32).reshape(-1, SAMPLES))
    varies = values.min(1) < values.max(1)
    kept = [each for each, flag in zip(copies.values(), varies, strict=True) if flag]
    steps = np.array([min(_steps(end.form) for end in each) for each in kept])
    is_discrete = np.array([dtypes.is_discrete(side.sightings[each[0].name].view.dtype) for each in kept], bool)
    peaks = np.log([side.peak(each[0]) or np.nan for each in kept])
    ends_of_firsts = [[end for end in each if end.name == each[0].name] for each in kept]
    return _Rows(ends_of_firsts, values[varies], steps, is_discrete, peaks)


def _nearest(ours: _Rows, theirs: _Rows, samples: int) -> Iterator[Match]:
    best = [np.full(len(side.ends), -1) for side in (ours, theirs)]
    least = [np.full(len(side.ends), np.inf) for side in (ours, theirs)]
    for rows, columns in _blocks(ours.values, theirs.values):
        apart, correlation = _apart(ours.values[rows], theirs.values[columns])
        is_exact = ours.is_discrete[rows, None] | theirs.is_discrete[columns]
        steps = ours.steps[rows, None] + theirs.steps[columns]
        least_near = np.minimum(np.maximum(_CHANCE / math.sqrt(samples), _NEAR_BY_STEPS[np.minimum(steps, 2)]), 0.999)
        is_near = np.where(is_exact, apart < EXACT, correlation > least_near)
        unscaled = np.sqrt(2 * np.maximum(1 - correlation, 0)) + _A_SCALE
        # A norm's inner steps differ from its input mostly in the massive activations.
        by_peaks = _OF_PEAKS * np.nan_to_num(ours.peaks[rows, None] - theirs.peaks[columns])
        costs = (np.minimum(np.hypot(apart, by_peaks), unscaled) + EXACT) * (1 + _A_STEP * steps)
        costs[~is_near] = np.inf
        for side, (own, other, table) in enumerate(((rows, columns, costs), (columns, rows, costs.T))):
            is_better = table.min(1) < least[side][own]
            best[side][own[is_better]] = other[table.argmin(1)[is_better]]
            least[side][own[is_better]] = table.min(1)[is_better]
    for row, column in enumerate(best[0].tolist()):
        if column >= 0 and best[1][column] == row:
            apart, _ = _apart(ours.values[row, None], theirs.values[column, None])
            pairs = product(ours.ends[row], theirs.ends[column])
            yield from (
                Match(own, other, float(apart[0, 0])) for own, other in pairs if go_together(own.form, other.form)
            )


def _apart(ours: Array, theirs: Array) -> tuple[Array, Array]:
    """Return the `distance` and the correlation of each sketch with each of the others."""
    means = ours.mean(1)[:, None], theirs.mean(1)
    centred = ours - means[0], theirs - means[1][:, None]
    own, other, products = (centred[0] ** 2).sum(1)[:, None], (centred[1] ** 2).sum(1), centred[0] @ centred[1].T
    squares = np.maximum(own + other - 2 * products, 0) + SAMPLES * (means[0] - means[1]) ** 2
    return np.sqrt(squares / np.maximum(own, other)), products / np.sqrt(own * other)


def _blocks(ours: Array, theirs: Array) -> Iterator[tuple[Array, Array]]:
    """Yield rows of both sides to hold against each other: all if they are few, or else those of one hash.

    Near sketches lie on the same side of most planes. Where they do not, the others' rule still pairs them.
    """
    if not (len(ours) and len(theirs)):
        return
    bits = max(math.ceil(math.log2(math.sqrt(len(ours) * len(theirs)) / _BLOCK)), 0)
    for table in range(_TABLES if bits else 1):
        planes = np.random.default_rng(table).standard_normal((SAMPLES, bits))
        heights = [(side - side.mean(1, keepdims=True)) @ planes for side in (ours, theirs)]
        middle = np.median(np.concatenate(heights), 0)
        own, other = ((each > middle) @ (1 << np.arange(bits)) for each in heights)
        for code in np.intersect1d(own, other):
            rows, columns = np.flatnonzero(own == code), np.flatnonzero(other == code)
            yield from ((rows[at : at + _BLOCK], columns) for at in range(0, len(rows), _BLOCK))


def _steps(form: Form) -> int:
    return 2 if form == SUM else int(form != PLAIN)
