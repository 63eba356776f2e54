"""Which steps and ranks must be read together, as they share samples. A look at the first parts' inputs tells."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial

from tensordrift.errors import UnreadableError
from tensordrift.formats.records import Dump, Part, Trace
from tensordrift.pairing.parts import RankStep
from tensordrift.pairing.samples import matching
from tensordrift.pairing.samples.joined import Side
from tensordrift.pairing.samples.sides import Run, Steps, are_equal, run_of

_WITH_INPUTS = ("capture", "msprobe", "sglang")
_LOOKED_AT = 4  # steps, in search of one that decodes


class _Start:
    """The first steps of a dump's first rank."""

    def __init__(self, dump: Dump) -> None:
        first = min(part.rank or 0 for part in dump.parts)
        self.ranks = {part.rank or 0 for part in dump.parts}
        self.parts = sorted((part for part in dump.parts if (part.rank or 0) == first), key=lambda part: part.step or 0)
        self._may_hold_inputs = dump.format in _WITH_INPUTS
        self._traces: dict[int, Trace] = {}

    def run(self, steps: int = 1) -> Run | None:
        try:
            for part in self.parts[len(self._traces) : steps] if self._may_hold_inputs else ():
                self._traces[part.step or 0] = part.read()
            traces = dict(list(self._traces.items())[:steps])
            return run_of(Steps([], True, steps=traces), 0, 0, joins_ranks=False) if traces else None
        except UnreadableError:
            return None

    @cached_property
    def decodes_in_steps(self) -> bool:
        if len(self.parts) < 2 or not (first := self.run()) or first.is_training or first.feeds[0].ids is None:
            return False
        if not (run := self.run(_LOOKED_AT)):
            return False
        passes = run.lanes[0].passes
        return any(len({passes[at].step for at in text.passes if at >= 0}) > 1 for text in Side.of(run, run)[0].texts)


class Starts:
    def __init__(self, target: Dump, golden: Dump) -> None:
        self._dumps, self._ours, self._theirs = (target, golden), _Start(target), _Start(golden)

    def share_steps(self) -> bool:
        """Return whether all steps are one comparison: a side decodes from step to step, or has the other's in one."""
        if any(dump.one_step and len(dump.parts) > 0 and dump.parts[0].step for dump in self._dumps):
            return False
        starts = self._ours, self._theirs
        if all(len(each.parts) == 1 for each in starts):
            return False
        if not any(each.decodes_in_steps for each in starts):
            # Batches as steps, against one pass over all of them.
            if all(len(each.parts) > 1 for each in starts) or not self._overlap:
                return False
            return not any(run.is_training for each in starts if (run := each.run()))
        return all(each.run() for each in starts)

    def share_ranks(self) -> bool:
        """Return whether the ranks have other samples than the golden's of their numbers."""
        ours, theirs = self._ours.ranks, self._theirs.ranks
        if len(ours) == len(theirs) == 1 or any(
            dump.one_rank and dump.parts[0].rank is not None for dump in self._dumps
        ):
            return False
        if 1 in (len(ours), len(theirs)):
            return self._overlap
        is_data_parallel = all(dump.setup and dump.setup.parallelism for dump in self._dumps)
        return is_data_parallel and self._differ

    @cached_property
    def _differ(self) -> bool:
        ours = self._ours.run()
        theirs = ours and self._theirs.run()
        return bool(ours and theirs and not are_equal(ours.feeds, theirs.feeds))

    @cached_property
    def _overlap(self) -> bool:
        """Whether the first parts were fed differently, and have some sample in common."""
        if not (self._differ and (ours := self._ours.run()) and (theirs := self._theirs.run())):
            return False
        if (ours.feeds[0].ids is None) != (theirs.feeds[0].ids is None):
            return False
        own, other = Side.of(ours, theirs)
        return bool(matching.match(own.texts, other.texts).pairs)


def over_steps(rank_steps: Sequence[RankStep]) -> list[RankStep]:
    """Return a rank-step for each rank, which reads all of its steps. It has the number of the first."""
    ranks: dict[tuple[int | None, str | None], list[RankStep]] = defaultdict(list)
    for each in rank_steps:
        ranks[each.rank, each.model].append(each)
    return [
        replace(
            own[0], target=_of_steps([each.target for each in own]), golden=_of_steps([each.golden for each in own])
        )
        for own in ranks.values()
    ]


def _of_steps(parts: Sequence[Part | None]) -> Part | None:
    held = [part for part in parts if part]
    return replace(held[0], read=partial(_read_steps, held)) if held else None


def _read_steps(parts: Sequence[Part]) -> Steps:
    traces = {part.step or 0: part.read() for part in parts}
    own, first = traces.values(), next(iter(traces.values()))
    problems = [problem for trace in own for problem in trace.problems]
    if missing := sorted({*range(min(traces), max(traces))} - {*traces}):
        problems.append(f"{parts[0].path}: its run has no step {missing[0]}, in the midst of a decoding. Copy it in.")
    return Steps(
        first.ops,
        first.ordered,
        notes=list(dict.fromkeys(note for trace in own for note in trace.notes)),
        steps=traces,
        checks=first.checks,
        gap=next((trace.gap for trace in own if trace.gap), None),
        left_out=first.left_out,
        problems=problems,
        is_one_process=first.is_one_process,
    )
