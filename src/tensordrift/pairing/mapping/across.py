"""Pairing two runs of different code, under `by_name: false`: only the mapping's rules pair."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tensordrift import patterns
from tensordrift.formats.records import Op, Tensor, Trace
from tensordrift.pairing.mapping.entries import TensorRule
from tensordrift.pairing.mapping.rearranging import rearrange
from tensordrift.pairing.mapping.sightings import Sighting, Sightings
from tensordrift.pairing.traces import OpPair, Paired, TensorPair, pair_ops
from tensordrift.tensors.boxes import Shape, squeezed
from tensordrift.tensors.transforms import reshape
from tensordrift.vocabulary import NOTHING_LIKE, Phase, Role, Side

_AGAIN = "the same tensor is compared under another name"
_FURTHER = "a further result, which the target does not return"

_Pair = tuple[Tensor, Tensor]


def pair_across(
    target: Trace, golden: Trace, rules: Sequence[TensorRule], ignore: Sequence[str], idle: list[str]
) -> Paired:
    """Return the target's ops with the pairs that the rules make, and what is left of the golden's ops between them."""
    apart = [*(pair_ops(op, None) for op in target.ops), *(pair_ops(None, op) for op in golden.ops)]
    ruled, pairs = rearrange(apart, rules, idle), _Pairs(Sightings(target), Sightings(golden))
    pairs.spread([_alike(ours, theirs) for op in ruled for ours, theirs in op.tensors if ours and theirs])
    ops = [pairs.of_target(op) for op in ruled if op.target]
    after: dict[int, list[OpPair]] = defaultdict(list)
    places, at = {g.name: at for at, op in reversed([*enumerate(ops)]) for _, g in op.tensors if g}, -1
    for op in (op for op in ruled if op.golden):
        assert op.golden
        outputs = (each.name for each in reversed(op.golden.tensors) if each.role is Role.OUTPUT)
        at = next((places[name] for name in outputs if name in places), at)
        if left := [(None, pairs.left(each)) for _, each in op.tensors if each and each.name not in places]:
            after[at].append(op._replace(tensors=left))
    paired = Paired([*after[-1], *(each for at, op in enumerate(ops) for each in (op, *after[at]))], target.ordered)
    # Weights alone, as of two checkpoints, lead to nothing that could stand in for one that has no partner.
    if not (pairs.ours.has_activations and pairs.theirs.has_activations):
        return paired
    problems, notes = list[str](), list[str]()
    for side, other, is_main, name in pairs.unchecked_results():
        if any(patterns.matches(pattern, name) for pattern in ignore):
            continue
        if is_main:
            problems.append(
                f"The model's results were not checked: the {other} has nothing for the {side}'s {name}. "
                "Have both return the same, or pair or `ignore` it in a --mapping."
            )
        else:
            notes.append(f"The {side} also returns {name}, which has no partner and was not checked.")
    return replace(paired, problems=problems, notes=notes[:1], absence=NOTHING_LIKE)


class _Pairs:
    def __init__(self, ours: Sightings, theirs: Sightings) -> None:
        self.ours, self.theirs = ours, theirs
        self._rows: dict[str, list[_Pair]] = defaultdict(list)  # by the target's name
        self._taken: set[str] = set()  # the golden's names
        self._compared: set[str] = set()  # and the first names of those
        self._further = {each.name for each in theirs.results()[1:] if not _is_logits(each)}

    def spread(self, ruled: Sequence[_Pair]) -> None:
        """Take the rules' pairs, and repeat them where the target's tensor is seen again."""
        by_first: dict[str, list[_Pair]] = defaultdict(list)
        for pair in ruled:
            self._add(*pair)
            if (own := self.ours.get(pair[0].name)) and pair[1].name in self.theirs:
                known = by_first[own.first]
                known += [pair] * (not known or known[0][0].name == own.name)
        again = [each for each in reversed(self.ours.values()) if each.name not in self._rows]
        # Outputs come first, as they say which ops are partners.
        for own in sorted(again, key=lambda each: each.tensor.role is not Role.OUTPUT):
            partners = {op.name for op in self._partner_ops(own.op)}
            for ours, theirs in by_first.get(own.first, ()):
                self._add(_seen_as(ours, own), _seen_as(theirs, self._counterpart(own, theirs, partners)))
        # The golden's result needs a row under its own name, which shows that the run was compared to its end.
        latest = {self.theirs[g.name].first: (t, g) for pairs in by_first.values() for t, g in pairs}
        for result in self.theirs.results():
            if result.name not in self._taken and (found := latest.get(result.first)):
                self._add(found[0], _seen_as(found[1], result))

    def of_target(self, op: OpPair) -> OpPair:
        assert op.target
        names, rows = set[str](), list[TensorPair]()
        for ours in (ours for ours, _ in op.tensors if ours and ours.name not in names):
            names.add(ours.name)
            rows += self._rows.get(ours.name) or [(ours, None)]
        partner = next((each for each in self._partner_ops(op.target) if each.type == op.target.type), None)
        if partner and partner.type:
            if partner.phase is Phase.UPDATE:
                settings = {each.slot: each for each in partner.tensors if each.scalar is not None}
                rows = [(t, g or (t and settings.get(t.slot))) for t, g in rows]
            # An op that is wired otherwise than its partner must not be cleared for computing rightly.
            fed = {self._first(g) for t, g in rows if t and g and t.role is not Role.OUTPUT}
            operands = self.theirs.of_op(partner, Role.INPUT, Role.PARAMETER)
            rows[:0] = [(None, each.tensor) for each in operands if each.first not in fed]
        return OpPair(op.target, partner, rows)

    def left(self, golden: Tensor) -> Tensor:
        """Return a tensor of the golden's that is in no pair, skipped if that is no loss."""
        skip = _AGAIN if self._first(golden) in self._compared else _FURTHER if golden.name in self._further else None
        return golden._replace(skip=golden.skip or skip)

    def unchecked_results(self) -> Iterator[tuple[Side, Side, bool, str]]:
        """Yield each unpaired result of a module: its side, the other, whether it is a main one, and its name."""
        ours, theirs = (
            (Side.TARGET, Side.GOLDEN, self.ours, self._rows),
            (Side.GOLDEN, Side.TARGET, self.theirs, self._taken),
        )
        for side, other, sightings, paired in ours, theirs:
            for number, each in enumerate(sightings.results()):
                if each.op.type and each.name not in paired:
                    yield side, other, number == 0 or _is_logits(each), each.name

    def _add(self, ours: Tensor, theirs: Tensor) -> None:
        self._rows[ours.name].append((ours, theirs))
        self._taken.add(theirs.name)
        self._compared.add(self._first(theirs))

    def _first(self, golden: Tensor) -> str:
        return self.theirs[golden.name].first if golden.name in self.theirs else golden.name

    def _partner_ops(self, op: Op) -> list[Op]:
        outputs = (pair for each in op.tensors if each.role is Role.OUTPUT for pair in self._rows.get(each.name, ()))
        return [self.theirs[golden.name].op for _, golden in outputs if golden.name in self.theirs]

    def _counterpart(self, own: Sighting, golden: Tensor, partners: set[str]) -> Sighting:
        """Return where the golden's tensor plays the same part: in a partner op, or else where it is last free."""
        alike = [each for each in self.theirs.of_first[self._first(golden)] if each.tensor.role is own.tensor.role]
        alike = [each for each in alike if each.op.phase is own.op.phase] or alike
        free = (each for each in reversed(alike) if each.name not in self._taken and own.tensor.role is Role.OUTPUT)
        return next((each for each in alike if each.op.name in partners), None) or next(free, self.theirs[golden.name])


def _is_logits(result: Sighting) -> bool:
    return "logits" in result.tensor.slot


def _seen_as(tensor: Tensor, sighting: Sighting) -> Tensor:
    return tensor._replace(name=sighting.name, slot=sighting.tensor.slot, role=sighting.tensor.role)


def _alike(ours: Tensor, theirs: Tensor) -> _Pair:
    """Return the pair in one shape, if they have as many elements: the golden's, unless that is flat."""
    if not (ours.view and theirs.view and math.prod(ours.view.shape) == math.prod(theirs.view.shape)):
        return ours, theirs
    if squeezed(ours.view.shape) == squeezed(theirs.view.shape):
        return ours, theirs
    shape = ours.view.shape if len(theirs.view.shape) == 1 else theirs.view.shape
    return _shaped(ours, shape), _shaped(theirs, shape)


def _shaped(tensor: Tensor, shape: Shape) -> Tensor:
    return tensor._replace(shape=shape, view=tensor.view and reshape(tensor.view, shape))
