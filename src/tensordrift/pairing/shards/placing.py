"""Settling each tensor's layout: from what was declared, from shapes, and from a sample of its values."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from tensordrift.formats.records import Tensor
from tensordrift.pairing.shards.candidates import Candidates, cutters, fits, moved, restrided, strides
from tensordrift.pairing.shards.probing import EXPLAINED, Probe, agree, damage_of
from tensordrift.pairing.shards.sharded_tensors import ShardedTensor
from tensordrift.tensors.placements import Layout, Partial, Shard
from tensordrift.vocabulary import Role

_Option = tuple[Layout, Layout]  # the target's and the golden's

# Handicaps, by which a layout's error is multiplied: a rarer one must fit better.
_STRIDED, _SUMMED, _AVERAGED = 1.5, 2.0, 4.0
_CONTRACTED = 0.7  # a partial sum from an op whose input is cut
_USUAL = 0.25  # statistics say little about order, so there the way that a shape was last cut counts for much
_UNRELATED = 0.25  # no healthy copy is so far off
_MOST_FAILURES = 6  # searches for strides at one level of error: after a fault, or in deep noise, none can succeed


@dataclass
class Case:
    """A tensor of both sides. Placing it fills in the layouts."""

    target: ShardedTensor
    golden: ShardedTensor | None
    fixed: Layout  # declared or recorded
    golden_fixed: Layout
    infer: bool  # whether values may also show partial sums, and strides that nothing declared leads to
    lost: str | None = None  # what is said of a rank that either side lacks
    may_be_partial: bool = False  # a preset knows that it rightly is, under some settings
    layout: Layout = ()
    golden_layout: Layout = ()
    error: float = 0.0  # of the sample, if one was taken
    fitted: bool = False  # whether the shapes bear the layouts out
    unreduced: str | None = None  # the axis along which it is a partial sum, and should not be
    doubt: str | None = None  # no layout explains it, and a piece that cannot be read may be why
    is_shared: bool = False  # neighbouring ranks have the same slice, as of a key that several ranks' queries use

    def reference(self) -> Tensor | None:
        return self.golden.whole(self.golden_layout) if self.golden else None


class Placer:
    """Takes the tensors in order, as earlier ones suggest layouts for later ones."""

    def __init__(self, may_share: bool) -> None:
        self._may_share = may_share
        self._ours, self._theirs = Candidates(), Candidates()
        # Errors that no stride lessened. Those of parameters are apart, as no fault upstream can cause them.
        self._failures: list[float] = []
        self._weight_failures: list[float] = []

    def place(self, case: Case, contracted: set[str]) -> None:
        """`contracted` are the axes that cut the inputs from which this tensor was computed."""
        case.layout = case.target.effective(case.fixed)
        if case.golden:
            case.golden_layout = case.golden.effective(case.golden_fixed)
            self._search(_Search(case, case.golden), contracted)
            if not case.fitted or case.error > EXPLAINED:
                pieces = (*case.target.pieces.values(), *case.golden.pieces.values())
                case.doubt = case.lost or next(filter(None, map(damage_of, pieces)), None)
            if self._may_share and not (case.fitted or case.doubt):
                self._share(case, case.golden, contracted)
        if case.fitted and case.golden and not (case.doubt or case.is_shared):
            whole = case.golden.shape(case.golden_layout) or ()
            self._ours.settle(case.layout, case.target.shape(case.layout, whole) or ())
            self._theirs.settle(case.golden_layout, whole)

    def _share(self, case: Case, golden: ShardedTensor, contracted: set[str]) -> None:
        """Try whether either side has fewer slices than ranks."""
        sides = [(target, golden) for target in _sharing(case.target, case.fixed)]
        for target, theirs in sides + [(case.target, each) for each in _sharing(golden, case.golden_fixed)]:
            tried = replace(case, target=target, golden=theirs, is_shared=True)
            self._search(_Search(tried, theirs), contracted)
            if tried.fitted:
                vars(case).update(vars(tried))
                return

    def _search(self, search: "_Search", contracted: set[str]) -> None:
        case = search.case
        plain = self._plain(search, None)
        options = list(dict.fromkeys([*plain, *self._carried(search, plain)]))
        if len(options) == 1 and not case.infer:
            (case.layout, case.golden_layout), case.fitted = options[0], True
            return
        usual = [] if case.target.lead.view else [option for option in options if self._is_usual(search, option)]
        if search.consider(usual, _USUAL) or search.consider(options, 1.0) or not case.infer:
            return
        if case.target.lead.role is Role.OUTPUT:  # an axis that cuts such outputs, as the batch's does, is not summed
            contracted = contracted - {axis for layout, _ in usual for axis, _ in layout}
        summed = [] if case.target.lead.role is Role.PARAMETER else self._try_terms(search, contracted)
        failures = self._weight_failures if case.target.lead.role is Role.PARAMETER else self._failures
        if (before := case.error) > EXPLAINED and sum(2 * error >= before for error in failures) < _MOST_FAILURES:
            explained = any(search.try_strides(option) for option in search.best_first([*plain, *summed]))
            if not explained and 2 * case.error > before:
                failures.append(before)
        if case.target.lead.role is Role.GRADIENT and case.error > _UNRELATED and summed:
            # It may be what rounding left of zero, as for the bias of a key. Terms that differ are no drifted copies.
            case.layout, case.golden_layout = max(search.best_first(summed), key=lambda option: len(option[0]))

    def _try_terms(self, search: "_Search", contracted: set[str]) -> list[_Option]:
        """Return the plain options of partial sums, having tried those; and means, for a gradient or a loss."""
        summed, lead = self._plain(search, Partial()), search.case.target.lead
        for option in dict.fromkeys([*summed, *self._carried(search, summed)]):
            expected = all(axis in contracted for axis, how in option[0] if isinstance(how, Partial))
            if search.consider([option], _CONTRACTED if expected else _SUMMED):
                return []
        if search.case.error > EXPLAINED and (lead.role is Role.GRADIENT or math.prod(lead.shape or ()) == 1):
            averaged = self._plain(search, Partial("mean"))
            search.consider([*averaged, *self._carried(search, averaged)], _AVERAGED)
        return summed

    def _is_usual(self, search: "_Search", option: _Option) -> bool:
        return self._ours.latest(search.golden.shape(option[1]) or ()) == option[0]

    def _plain(self, search: "_Search", term: Partial | None) -> list[_Option]:
        case, golden = search.case, search.golden
        ours = dict.fromkeys(_disagreeing(case.target, case.fixed), term) if term else {}
        theirs = dict.fromkeys(search.golden_cuts, term) if term else {}
        return [
            (layout, golden_layout)
            for golden_layout in self._theirs.plain(golden, case.golden_fixed, theirs, None)
            if dict(golden_layout).keys() >= search.golden_cuts
            for layout in self._ours.plain(case.target, case.fixed, ours, golden.shape(golden_layout))
        ]

    def _carried(self, search: "_Search", plain: list[_Option]) -> Iterator[_Option]:
        case, golden = search.case, search.golden
        for layout, golden_layout in plain:
            whole = golden.shape(golden_layout) or ()
            ours = list(self._ours.carried(case.target, layout, case.fixed, case.target.shape(layout, whole) or ()))
            for theirs in self._theirs.carried(golden, golden_layout, case.golden_fixed, whole):
                yield from (option for own in ours if search.fits(option := (own, theirs)))


class _Search:
    """Keeps the best option so far in the case."""

    def __init__(self, case: Case, golden: ShardedTensor) -> None:
        self.case, self.golden = case, golden
        self.golden_cuts = set(_disagreeing(golden, case.golden_fixed))  # the golden is trusted: those are no replicas
        self._score = math.inf
        self._errors: dict[_Option, float] = {}
        self._gaps: dict[tuple[str, ...], float] = {}
        self._probes: dict[Layout, Probe] = {}

    def consider(self, options: Iterable[_Option], handicap: float) -> bool:
        """Return whether one of the options explains the tensor so well that the search can end."""
        for option in options:
            if option in self._errors:
                continue
            error, gap = self._measure(option, handicap)
            self._errors[option] = error
            settled = error <= EXPLAINED and gap == 0
            score = error * handicap + min(gap, EXPLAINED)
            if settled or score < self._score or not self.case.fitted:
                self.case.layout, self.case.golden_layout = option
                self.case.error, self.case.fitted, self._score = error, True, score
            if settled:
                return True
        return False

    def best_first(self, options: Iterable[_Option]) -> list[_Option]:
        return sorted(dict.fromkeys(options), key=self._errors.__getitem__)

    def try_strides(self, option: _Option) -> bool:
        """Return whether strides explain the tensor. Each dim in turn keeps the stride that fits it best."""
        whole = self.case.target.shape(option[0], self.golden.shape(option[1])) or ()
        for dim in sorted({how.dim for _, how in option[0] if isinstance(how, Shard)}, reverse=True):
            ours, theirs = cutters(option[0], self.case.fixed, dim), cutters(option[1], self.case.golden_fixed, dim)
            chosen = dict.fromkeys([(*ours,), *((axis,) for axis in ours)])
            others = (
                (restrided(option[0], axes, stride), restrided(option[1], golden_axes, moved(stride, dim)))
                for stride in strides(dim, whole[dim])
                for axes in chosen
                for golden_axes in dict.fromkeys([(*theirs,), ()])
            )
            tried = [option]
            for other in filter(self.fits, others):
                if self.consider([other], _STRIDED):
                    return True
                tried.append(other)
            option = self.best_first(tried)[0]
        return self.case.error <= EXPLAINED

    def fits(self, option: _Option) -> bool:
        whole = self.golden.shape(option[1])
        return whole is not None and fits(self.case.target, option[0], whole)

    def _measure(self, option: _Option, handicap: float) -> tuple[float, float]:
        """Return the error of the better of two sets of copies, as one rank may be bad; and their distance."""
        layout, golden_layout = option
        if golden_layout not in self._probes:
            self._probes[golden_layout] = Probe(self.golden.whole(golden_layout))
        probe, target = self._probes[golden_layout], self.case.target
        first, copies = target.whole(layout), target.copies(layout).values()
        if first.skip:  # a partial sum of statistics cannot be tested, so it is believed only where it is expected
            return (0.0 if handicap == _CONTRACTED else math.inf), 0.0
        if first.damage or all(len(ranks) == 1 for ranks in copies):
            return probe.error(first), 0.0
        last = target.whole(layout, [ranks[-1] for ranks in copies])
        axes = tuple([axis for axis, _ in layout])  # the same copies are held against each other under any strides
        if axes not in self._gaps:
            self._gaps[axes] = Probe(first).error(last)
        return min(probe.error(first), probe.error(last) if self._gaps[axes] else math.inf), self._gaps[axes]


def _sharing(sharded: ShardedTensor, fixed: Layout) -> Iterator[ShardedTensor]:
    """Yield the tensor on each grid in which neighbours along a free axis share a place."""
    for axis, size in sharded.grid.sizes.items():
        if axis not in dict(fixed) and all(axis in own for own in sharded.grid.coordinates.values()):
            counts = (count for count in range(2, size) if size % count == 0)
            yield from (replace(sharded, grid=sharded.grid.shared(axis, count)) for count in counts)


def _disagreeing(sharded: ShardedTensor, fixed: Layout) -> list[str]:
    """Return the free axes along which ranks do not hold copies, as far as can be seen."""
    lines = {axis: sharded.along(axis) for axis in sharded.grid.sizes if axis not in dict(fixed)}
    return [axis for axis, pieces in lines.items() if len(pieces) < 2 or not agree(pieces)]
