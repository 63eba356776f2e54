"""Pairing two runs by their samples: match them, join each side's passes into one, then pair as ever."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from tensordrift.errors import UnreadableError
from tensordrift.formats.records import Op, Tensor, Trace
from tensordrift.ops import lookup
from tensordrift.pairing.logits import Recogniser
from tensordrift.pairing.mapping.mapped import NameMapping
from tensordrift.pairing.samples import findings, matching, scales, weights
from tensordrift.pairing.samples.joined import Joined, Side
from tensordrift.pairing.samples.partings import Logits, judge_partings
from tensordrift.pairing.samples.sides import Run, Steps, are_equal, run_of
from tensordrift.pairing.samples.tokens import Tokens, tokens_of
from tensordrift.pairing.shards.sharded import ShardPairing
from tensordrift.pairing.traces import Dumped, OpPair, Paired, Pairing, with_checks
from tensordrift.tensors.boxes import Box, whole
from tensordrift.tensors.views import Array
from tensordrift.vocabulary import Kind, Phase, Role
from tensordrift.vocabulary import Side as Which

_BEAMS = "Several rows decode one prompt. If that is beam search, which reorders them unseen, a fault may be false."
_ZEROED = "zero_grad() comes between the micro-batches, so the gradients hold only the last of them"
_OF_GROUP = "Data-parallel ranks were joined first, so a faulty shard has the rank of its place in the first group."
_UNSEEN = (
    "The dump has no gradients from after their reduction over the ranks, so a wrong one shows only in the next step's "
    "weights. Dump two steps, or give capture the optimizer."
)
_UNJOINED = "The dumps hold steps of one decoding, and not the inputs of each. Dump again, or set by_samples: false."


@dataclass(frozen=True)
class SamplePairs(Paired):
    tokens: Tokens | None = field(default=None, kw_only=True)
    rows: dict[str, Array] = field(default_factory=dict, kw_only=True)  # by a target tensor's name: each row's token


@dataclass(frozen=True)
class SamplePairing:
    """A Pairing. Where both sides were fed alike, or the dumps do not say, it is the `plain` one."""

    plain: Pairing
    mapping: NameMapping
    logits: Recogniser
    place: tuple[int, int]  # the step and the rank, for a trace that is of one
    joins_ranks: bool
    max_unpaired: float

    def __call__(self, target: Trace, golden: Trace) -> Paired:
        try:
            found = self._by_samples(target, golden)
        except UnreadableError:  # of the inputs, whose own rows say so
            found = None
        if found is None and any(isinstance(trace, Steps) for trace in (target, golden)):
            firsts = (next(iter(each.steps.values())) if isinstance(each, Steps) else each for each in (target, golden))
            paired = self.plain(*firsts)
            return replace(paired, problems=[*paired.problems, _UNJOINED])
        return found or self.plain(target, golden)

    def _by_samples(self, target: Trace, golden: Trace) -> Paired | None:
        ours = run_of(target, *self.place, self.joins_ranks, self.mapping.ignore_target)
        theirs = ours and run_of(golden, *self.place, self.joins_ranks, self.mapping.ignore_golden)
        if not (ours and theirs) or (ours.feeds[0].ids is None) != (theirs.feeds[0].ids is None):
            return None
        is_of_steps = isinstance(target, Steps) or isinstance(golden, Steps)
        if are_equal(ours.feeds, theirs.feeds) and not (is_of_steps or self._gains_from_joining(ours, theirs)):
            return None
        sides = Side.of(ours, theirs)
        is_training = ours.is_training and theirs.is_training
        found = matching.match(sides[0].texts, sides[1].texts, is_training)
        has_same_shapes = [(f.rows, f.columns) for f in ours.feeds] == [(f.rows, f.columns) for f in theirs.feeds]
        # Then other inputs in the same places are the plainer account.
        if not found.pairs or (has_same_shapes and found.only_target and ours.replicas == 1 and not is_of_steps):
            return None
        pairs = [*found.pairs, *found.earlier, *(() if is_training else found.repeated)]
        pairs.sort(key=lambda each: matching.place(each.sequence))
        tokens = tokens_of(pairs, ours, theirs)
        if not len(tokens):
            return None
        joined = Joined(sides, tokens, self.mapping, found.are_same)
        paired = self._paired(joined)
        if self.mapping.tensors and not is_of_steps and _does_not_fit(paired):  # the mapping does the batching by hand
            return None
        return self._with_findings(paired, joined, found, pairs)

    def _gains_from_joining(self, ours: Run, theirs: Run) -> bool:
        """Return whether equal feeds are better joined all the same: they decode, or have pads that see nothing."""
        if self.mapping.padding or ours.feeds[0].ids is None:
            return False
        masks = (feed.mask for feed in (*ours.feeds, *theirs.feeds) if feed.mask is not None)
        is_left_padded = not all(mask[:, 0].all() for mask in masks)
        # Joining leaves functions out. So keep those, unless they treat the pads differently.
        if any(functions := [_functions(run) for run in (ours, theirs)]):
            return is_left_padded and any(map(_attends, functions[0] ^ functions[1]))
        return is_left_padded or (
            len(ours.feeds) > 1 and any(text.was_decoded for text in Side.of(ours, theirs)[0].texts)
        )

    def _paired(self, joined: Joined) -> Paired:
        target, golden = joined.traces()
        is_whole = isinstance(self.plain, ShardPairing) and all(len(side.run.lanes) == 1 for side in joined.sides)
        paired = (self.mapping if is_whole else self.plain)(target, golden)
        ops = [with_checks(op, joined.checks) for op in paired.ops] if joined.checks else paired.ops
        if any(side.run.replicas > 1 for side in joined.sides) and not is_whole:  # a shard file is for all ranks
            paired = replace(
                paired, notes=[*paired.notes, _OF_GROUP] if paired.inferred else paired.notes, inferred=None
            )
        return replace(paired, ops=ops, dumped=paired.dumped or (Dumped(target.ops), Dumped(golden.ops)))

    def _with_findings(
        self, paired: Paired, joined: Joined, found: matching.Matching, pairs: Sequence[matching.Match]
    ) -> Paired:
        sides, tokens, is_training = joined.sides, joined.tokens, joined.is_training
        passes = {which: side.passes for which, side in zip(Which, sides, strict=True)}
        columns = {which: [feed.columns for feed in side.run.feeds] for which, side in zip(Which, sides, strict=True)}
        samples = findings.Samples(found, dict(passes), columns, tokens.are_texts)
        notes, problems, first = [joined.note()], list[str](), list[OpPair]()

        # Other samples give other gradients. With none, they only leave something unchecked.
        if is_training and (words := [*samples.repeated(), *samples.lacking()]):
            if found.only_golden and sides[0].run.replicas == 1 and (count := len(sides[0].run.lanes)) > 1:
                words.append(f"all {count:,} ranks of the target took the same samples")
            first.append(findings.finding("samples", Kind.INPUTS_DIFFER, "; ".join(words), "other samples", "the same"))
        else:
            lacking = [f"{each[0].upper()}{each[1:]}. Feed both runs the same." for each in samples.lacking()]
            (problems if self.max_unpaired < 1 else notes).extend(lacking)
        for _, count, words_on_rest in samples.rests():
            (problems if count > self.max_unpaired * (count + len(tokens)) else notes).append(words_on_rest)

        partings = judge_partings(findings.parted(pairs), tokens, self._logits(paired, joined))
        is_told = any(feed.positions is not None for side in sides for feed in side.run.feeds)
        after_forward = [*(findings.wrong_positions(tokens) if is_told else ()), *partings.faults]
        of_loss, on_loss = scales.of_scales(joined.scales, joined.calls, joined.is_undone) if not first else ([], [])
        if [weights.is_zeroed_midway(side.run.lanes[0]) for side in sides] == [True, False]:
            of_loss.append(findings.finding("zero_grad", Kind.OPTIMIZER, _ZEROED, "each pass", "once", Phase.BACKWARD))
        turn = next(
            (at for at, pair in enumerate(paired.ops) if _phase(pair) not in (Phase.FORWARD, None)), len(paired.ops)
        )
        ops = [*first, *paired.ops[:turn], *after_forward, *of_loss, *paired.ops[turn:]]
        notes += [*_on_beams(sides), *_on_reduction(paired, joined)]
        notes = [*partings.notes, *notes, *on_loss, *paired.notes]
        problems += [*partings.problems, *_unchecked_results(paired, joined), *paired.problems]
        found_pairs = SamplePairs(ops, paired.ordered, notes, problems, paired.tables, tokens=tokens, rows=joined.rows)
        kept = {name: getattr(paired, name) for name in ("dumped", "inferred", "learnt", "absence")}
        return replace(found_pairs, owners=dict(_owners(paired, joined)), **kept)

    def _logits(self, paired: Paired, joined: Joined) -> Logits | None:
        for _, ours, theirs in self.logits.among(paired.ops):
            if ours.view and theirs.view and ours.name in joined.rows and len(ours.view.shape) > 1:
                return Logits(ours.view, theirs.view, joined.rows[ours.name])
        return None


def _functions(run: Run) -> set[str | None]:
    return {op.type for splits in run.lanes[0].ranks.values() for op in splits[0].others if op.is_function}


def _attends(function: str | None) -> bool:
    return lookup.is_a(function, "attention") or lookup.is_a(function, "softmax")


def _phase(pair: OpPair) -> Phase | None:
    op: Op | None = pair.target or pair.golden
    return op.phase if op else None


def _on_beams(sides: Sequence[Side]) -> list[str]:
    prompts = [Counter(tuple(t.ids[: t.prompt]) for t in side.texts if t.was_decoded) for side in sides]
    return [_BEAMS] * any(count > 1 for each in prompts for count in each.values())


def _on_reduction(paired: Paired, joined: Joined) -> list[str]:
    is_unseen = joined.sides[0].run.replicas > 1 and Phase.UPDATE not in map(_phase, paired.ops)
    return [_UNSEEN] * (joined.is_training and is_unseen)


def _does_not_fit(paired: Paired) -> bool:
    has_damage = any(each.damage for op in paired.ops for pair in op.tensors for each in pair if each)
    return has_damage or any("matched nothing" in note for note in paired.notes)


def _unchecked_results(paired: Paired, joined: Joined) -> Iterator[str]:
    """Yield a problem if the model gives nothing with a row for each sample. Gradients would show a wrong loss."""
    outermost = [pair for pair in paired.ops if (op := pair.target) and op.phase is Phase.FORWARD and not op.parent]
    results = [
        own for pair in outermost[-1:] for own, _ in pair.tensors if own and own.role is Role.OUTPUT and own.view
    ]
    count, sequences = len(np.unique(joined.tokens.sequence)), joined.tokens.sequence

    def is_checked(tensor: Tensor) -> bool:
        rows = joined.rows.get(tensor.name)
        return tensor.is_unwanted if tensor.skip else rows is None or len(np.unique(sequences[rows])) == count

    if not joined.is_training and results and not any(map(is_checked, results)):
        yield (
            f"The model's results were not checked: {results[0].name} has no row for each sample, and the runs were "
            "batched differently. Have the model return its logits, or `ignore` it in a --mapping."
        )


def _owners(paired: Paired, joined: Joined) -> Iterator[tuple[str, list[tuple[int, Box]]]]:
    """Yield each output with the boxes of it that each rank computed."""
    lanes = [list(lane.ranks) for lane in joined.sides[0].run.lanes]
    if len(lanes) == len(lanes[0]) == 1:
        return
    outputs: list[Tensor] = [own for op in paired.ops for own, _ in op.tensors if own and own.role is Role.OUTPUT]
    for tensor in (each for each in outputs if each.view and each.name in joined.rows and not each.check):
        assert tensor.view
        shape, ranks = tensor.view.shape, joined.tokens.rank[joined.rows[tensor.name]]
        axis = next((axis for axis in range(len(shape)) if math.prod(shape[: axis + 1]) == len(ranks)), None)
        boxes = []
        for lane, box in paired.owners.get(tensor.name, [(0, whole(shape))]) if axis is not None else ():
            for group, leader in enumerate(lanes[0]):
                rows = slice(*np.searchsorted(ranks, [leader, leader + 1]).tolist())
                boxes.append((lanes[lane][group], (*box[:axis], rows, *box[axis + 1 :])))  # type: ignore[operator]
        yield tensor.name, boxes
