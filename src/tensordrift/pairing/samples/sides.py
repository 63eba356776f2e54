"""One run as its samples need it: its passes over all steps and data-parallel ranks, for each tensor-parallel rank."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from tensordrift.formats.records import Trace
from tensordrift.pairing.samples.feeds import Feed, feed
from tensordrift.pairing.samples.passes import Pass, Split, split
from tensordrift.pairing.shards.gathering import Ranks
from tensordrift.vocabulary import Phase


@dataclass(frozen=True)
class Steps(Trace):
    """The traces of several steps that decode the same sequences. Its own ops are those of the first."""

    steps: Mapping[int, Trace] = field(default_factory=dict)


@dataclass
class Lane:
    """The ranks that hold the same shard of the model, and take other samples."""

    ranks: dict[int, list[Split]]  # each with its steps

    @property
    def passes(self) -> list[Pass]:
        return [one for splits in self.ranks.values() for each in splits for one in each.passes]


@dataclass
class Run:
    lanes: list[Lane]
    feeds: list[Feed]  # of the passes of any lane
    template: Trace

    @property
    def replicas(self) -> int:
        """The number of data-parallel ranks."""
        return len(self.lanes[0].ranks)

    @property
    def first(self) -> Trace:
        """The trace of its first rank."""
        return next(iter(self.template.traces.values())) if isinstance(self.template, Ranks) else self.template

    @property
    def is_training(self) -> bool:
        return any(one.ops[-1].phase is Phase.BACKWARD for one in self.lanes[0].passes if one.ops)


def run_of(trace: Trace, step: int, rank: int, joins_ranks: bool, ignored: Sequence[str] = ()) -> Run | None:
    """Return the run, if the dump holds what each of its passes was fed."""
    ranks: dict[int, list[Split]] = defaultdict(list)
    for number, own in trace.steps.items() if isinstance(trace, Steps) else [(step, trace)]:
        if isinstance(own, Ranks) and (own.damage or len(own.traces) < own.count):
            return None
        for at, each in own.traces.items() if isinstance(own, Ranks) else [(rank, own)]:
            ranks[at].append(split(each, number, at, ignored))
    groups: list[tuple[list[Feed], list[int]]] = []  # of the ranks that were fed alike
    for at, splits in sorted(ranks.items()):
        feeds = [found for each in splits for one in each.passes if (found := feed(one))]
        if not all(each.passes for each in splits) or len(feeds) < sum(len(each.passes) for each in splits):
            return None
        if same := next((members for others, members in groups if are_equal(feeds, others)), None):
            same.append(at)
        else:
            groups.append((feeds, [at]))
    firsts = [splits[0].passes[0] for splits in ranks.values()]
    if len(groups) > 1 and not (joins_ranks and _run_one_model(firsts, groups[0][0][0].ids is not None)):
        return None
    if len({len(members) for _, members in groups}) > 1:  # no layout of shards: some ranks took the same samples
        groups = sorted(((feeds, [at]) for feeds, members in groups for at in members), key=lambda group: group[1])
    lanes = [Lane({at: ranks[at] for at in column}) for column in zip(*(members for _, members in groups), strict=True)]
    feeds = [each for own, _ in groups for each in own]
    if len({each.ids is None for each in feeds}) > 1:
        return None
    return Run(lanes, feeds, next(iter(trace.steps.values())) if isinstance(trace, Steps) else trace)


def _run_one_model(passes: Sequence[Pass], has_ids: bool) -> bool:
    """Return whether these passes, one of each rank, are of the whole model. A pipeline's stages have other inputs."""
    outlines = set()
    for ops in ([op for op in one.ops if op.phase is not Phase.BACKWARD] for one in passes):
        outer = {op.name for op in ops if not op.parent}
        if len(outer) > 2 and not has_ids:  # more than a model and its loss: layers that were dumped with no root
            return False
        # Deeper down, an expert may be idle on some rank.
        outlines.add(frozenset(op.signature for op in ops if op.name in outer or op.parent in outer))
    return len(outlines) == 1


def are_equal(ours: Sequence[Feed], theirs: Sequence[Feed]) -> bool:
    return len(ours) == len(theirs) and all(map(Feed.equals, ours, theirs))
