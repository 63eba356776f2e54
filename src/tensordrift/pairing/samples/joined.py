"""Both runs as single passes over the tokens that they share."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from tensordrift.formats.records import Op, Tensor, Trace
from tensordrift.pairing.mapping.mapped import NameMapping
from tensordrift.pairing.samples import losses, matching, sequences, weights
from tensordrift.pairing.samples.joining import Joiner, Joint, by_name, choose, joints, skeleton
from tensordrift.pairing.samples.layouts import Layout, Layouts
from tensordrift.pairing.samples.passes import Pass
from tensordrift.pairing.samples.scales import Scales, scales
from tensordrift.pairing.samples.sides import Run
from tensordrift.pairing.samples.tokens import Tokens
from tensordrift.pairing.shards.gathering import Ranks
from tensordrift.pairing.weights import part_of
from tensordrift.tensors.boxes import Shape
from tensordrift.tensors.transforms import scale
from tensordrift.tensors.views import Array
from tensordrift.vocabulary import Phase, Role

_DECODES = "the other side only decodes"
_UNCLIPPED = 1e-3

_Choice = tuple[Layout | None, Array | None]  # a tensor's layout, and its tokens if it has not all


@dataclass
class Side:
    run: Run
    texts: list[sequences.Text]
    ends: list[list[int]]

    @property
    def passes(self) -> list[Pass]:
        return self.run.lanes[0].passes

    @classmethod
    def of(cls, target: Run, golden: Run) -> tuple["Side", "Side"]:
        runs = target, golden
        if target.feeds[0].ids is not None:
            ours, theirs = (sequences.Texts(run.lanes[0].passes, run.feeds) for run in runs)
            return cls(target, ours.all, ours.ends), cls(golden, theirs.all, theirs.ends)
        sketches = [[feed.sketches for feed in run.feeds if feed.sketches is not None] for run in runs]
        if len({each.shape[1] for own in sketches for each in own}) > 1:
            return cls(target, [], []), cls(golden, [], [])
        numbers = matching.numbered(np.concatenate(sketches[0]), np.concatenate(sketches[1]))
        own, other = (
            cls(run, sequences.of_samples(run.feeds, each), [list(range(feed.rows)) for feed in run.feeds])
            for run, each in zip(runs, numbers, strict=True)
        )
        return own, other


class Joined:
    def __init__(self, sides: tuple[Side, Side], tokens: Tokens, mapping: NameMapping, are_same: bool) -> None:
        """`are_same` says whether each side has just the other's samples."""
        self.sides, self.tokens = sides, tokens
        self.is_training = all(side.run.is_training for side in sides)
        self.calls = (len(sides[0].passes) // sides[0].run.replicas, len(sides[1].passes) // sides[1].run.replicas)
        self.checks: weights.Checks = {}
        self.rows: dict[str, Array] = {}
        self._all = np.arange(len(tokens))
        same = bool((tokens.target.positions == tokens.golden.positions).all())
        self._joints: list[list[list[Joint]]] = []  # by side and lane
        self._joiners: list[Joiner] = []
        for side, places in zip(sides, (tokens.target, tokens.golden), strict=True):
            layouts = Layouts(side.run.feeds, side.ends, places, tokens.is_last)
            self._joints.append([joints(lane.passes, layouts) for lane in side.run.lanes])
            self._joiners.append(Joiner(side.passes, layouts, places, same))
        self._partners = self._partner_names(mapping)
        choices = self._choices()
        self._losses = self._whole_losses() if are_same and not self.is_training else ({}, {})
        self._ops = [
            [self._lane(at, lane, choices[at]) for lane in range(len(side.run.lanes))] for at, side in enumerate(sides)
        ]
        self.scales = self._scales()
        self.is_undone = self._is_undone()

    def traces(self) -> tuple[Trace, Trace]:
        return self._trace(0, self.scales.target, self.scales.excess), self._trace(1, self.scales.golden, 1)

    def note(self) -> str:
        def passes(side: Side) -> str:
            count, ranks = len(side.passes), side.run.replicas
            return f"{count:,} call{'s' * (count > 1)}" + f" on {ranks:,} ranks" * (ranks > 1)

        count = len(np.unique(self.tokens.sequence))
        what = (
            f"{len(self.tokens):,} tokens of {count:,} sequence{'s' * (count > 1)}"
            if self.tokens.are_texts
            else f"{count:,} samples"
        )
        others = sum(
            len(split.others) for side in self.sides for own in side.run.lanes[0].ranks.values() for split in own
        )
        rest = f" {others:,} functions and other ops outside the model's modules were left out." * bool(others)
        ours, theirs = map(passes, self.sides)
        return f"Paired by samples: {what}, from the target's {ours} and the golden's {theirs}.{rest}"

    def _partner_names(self, mapping: NameMapping) -> dict[str, str]:
        ours, theirs = (Trace(skeleton(lanes[0]), ordered=True) for lanes in self._joints)
        paired = NameMapping(mapping.renamings)(ours, theirs)
        return {own.name: other.name for op in paired.ops for own, other in op.tensors if own and other}

    def _choices(self) -> tuple[dict[str, _Choice], dict[str, _Choice]]:
        """Return each tensor's layout. Partners keep the tokens that both have."""
        found: tuple[dict[str, _Choice], dict[str, _Choice]] = {}, {}
        series, (ours, theirs) = [by_name(lanes[0]) for lanes in self._joints], self._joiners
        for name, partner in self._partners.items():
            own, other = choose(ours.layouts(series[0][name]), theirs.layouts(series[1][partner]))
            chosen = self._some((ours.rows(own) >= 0) & (theirs.rows(other) >= 0)) if own and other else None
            found[0][name], found[1][partner] = (own, chosen), (other, chosen)
        for choices, joiner, named in zip(found, self._joiners, series, strict=True):
            for name in named.keys() - choices.keys():
                layout = next(iter(joiner.layouts(named[name])), None)
                choices[name] = layout, self._some(joiner.rows(layout) >= 0) if layout else None
        partnered = {*self._partners}, {*self._partners.values()}
        for at in 0, 1:
            self._keep_to(found[at], found[1 - at], partnered[at], self._joiners[at])
        self.rows = {
            name: self._all if chosen is None else chosen for name, (layout, chosen) in found[0].items() if layout
        }
        return found

    def _keep_to(self, own: dict[str, _Choice], other: dict[str, _Choice], partnered: set[str], joiner: Joiner) -> None:
        """Cut tensors with no named partner to the tokens that the other side has of their width, as of logits."""
        tokens: dict[Shape, list[Array | None]] = defaultdict(list)
        for layout, chosen in other.values():
            if layout:
                tokens[layout.features].append(chosen)
        few = {width: each[0] for width, each in tokens.items() if all(chosen is not None for chosen in each)}
        for name, (layout, _) in own.items():
            if layout and name not in partnered and (kept := few.get(layout.features)) is not None:
                own[name] = layout, kept[joiner.rows(layout)[kept] >= 0]

    def _whole_losses(self) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """Return each side's losses by name. In training, the gradients show them better."""
        found: tuple[dict[str, Tensor], dict[str, Tensor]] = {}, {}
        ours, theirs = (by_name([each for each in lanes[0] if not each.lead.parent]) for lanes in self._joints)
        for own, other in ((own, theirs.get(self._partners.get(name, ""))) for name, own in ours.items()):
            if other and losses.is_loss(own) and losses.is_loss(other):
                whole = losses.whole_losses((own, other), [side.run for side in self.sides])
                found[0][own.lead.name], found[1][other.lead.name] = whole
        return found

    def _some(self, has: Array) -> Array | None:
        return None if has.all() else np.flatnonzero(has)

    def _lane(self, at: int, lane: int, choices: dict[str, _Choice]) -> list[Op]:
        run, joiner, ops = self.sides[at].run, self._joiners[at], list[Op]()
        checks: weights.Checks = self.checks if at == 0 else {}
        firsts: dict[int, int] = {}  # the first pass of each rank
        for number, one in enumerate(run.lanes[lane].passes):
            firsts.setdefault(one.rank, number)
        for joint in self._joints[at][lane]:
            tensors = []
            for series in joint.series.values():
                layout, chosen = choices.get(series.lead.name, (None, None))
                if lane and layout:  # its shard may be of another width
                    layout = next((each for each in series.layouts if each.orders == layout.orders), None)
                tensor = self._losses[at].get(series.lead.name) or joiner.joined(series, layout, chosen)
                if tensor.role is Role.PARAMETER and not tensor.skip and len(firsts) > 1:
                    copies = {rank: own for rank, number in firsts.items() if (own := series.tensors[number])}
                    tensor = weights.whole(tensor, copies, checks) if copies else tensor
                tensors.append(tensor)
            ops.append(joint.lead._replace(tensors=tensors, producers=()))
        others = (op for splits in run.lanes[lane].ranks.values() for split in splits for op in split.others)
        damaged = [op for op in others if not op.type and any(tensor.damage for tensor in op.tensors)]
        ops = [*_in_order(ops, weights.of_weights(run.lanes[lane], checks)), *damaged]
        other = self.sides[1 - at]
        if run.is_training and not other.run.is_training and any(text.was_decoded for text in other.texts):
            return [op if op.phase in (Phase.FORWARD, None) else _skipped(op) for op in ops]
        return ops

    def _pairs(self, phase: Phase) -> Iterator[tuple[Tensor, Tensor]]:
        theirs = {t.name: t for op in self._ops[1][0] if op.phase is phase for t in op.tensors if t.view and not t.skip}
        for tensor in (t for op in self._ops[0][0] if op.phase is phase for t in op.tensors if t.view and not t.skip):
            if partner := theirs.get(self._partners.get(tensor.name, tensor.name)):
                yield tensor, partner

    def _scales(self) -> Scales:
        replicas = self.sides[0].run.replicas, self.sides[1].run.replicas
        for ours, theirs in self._pairs(Phase.BACKWARD):
            if ours.view and theirs.view and ours.name in self.rows and ours.shape == theirs.shape:
                return scales(ours.view, theirs.view, self.rows[ours.name], self.tokens, replicas)
        return Scales(*replicas)

    def _is_undone(self) -> bool | None:
        """Return whether the optimizers' gradients will show a factor: False if not recorded, and None if clipped."""
        seen = [[t for op in lanes[0] if op.phase is Phase.UPDATE for t in op.tensors] for lanes in self._ops]
        if not all(any(part_of(tensor.name) == "gradient" for tensor in own) for own in seen):
            return False
        with suppress(ValueError):
            factors = [[float(t.scalar or "") for t in own if part_of(t.name) == "clipping"] for own in seen]
            undone = np.median(factors[0] or [1]) * self.scales.excess
            if abs(np.median(factors[1] or [1]) - 1) < _UNCLIPPED and abs(undone - 1) < _UNCLIPPED * 20:
                return True
        return None

    def _trace(self, at: int, divisor: float, excess: float) -> Trace:
        def scaled(op: Op) -> Op:
            factor = divisor if op.phase is Phase.BACKWARD else excess if op.signature.endswith(".reduced_grad") else 1
            if factor == 1:
                return op
            return op._replace(tensors=[t._replace(view=t.view and scale(t.view, 1 / factor)) for t in op.tensors])

        template, first = self.sides[at].run.template, self.sides[at].run.first
        lanes = {lane: replace(first, ops=list(map(scaled, ops))) for lane, ops in enumerate(self._ops[at])}
        if len(lanes) == 1:
            return lanes[0]
        assert isinstance(template, Ranks)
        return replace(template, ops=lanes[0].ops, traces=lanes, count=len(lanes))


def _in_order(ops: Sequence[Op], of_weights: Sequence[Op]) -> list[Op]:
    """Return the ops, with each module's gradients just before its last backward op, and the updates at the end."""
    last = {op.signature.removesuffix(".backward"): op for op in ops if op.phase is Phase.BACKWARD}
    forward = {op.signature.removesuffix(".forward"): op.name for op in reversed(ops) if op.phase is Phase.FORWARD}
    before: dict[str | None, list[Op]] = {}
    for op in of_weights:
        module = op.signature.removesuffix(".parameters_grad")
        op = op._replace(forward=forward.get(module)) if op.forward else op
        before.setdefault(last[module].name if op.forward and module in last else None, []).append(op)
    return [*(each for op in ops for each in (*before.pop(op.name, ()), op)), *before.get(None, ())]


def _skipped(op: Op) -> Op:
    return op._replace(tensors=[tensor._replace(skip=tensor.skip or _DECODES) for tensor in op.tensors])
