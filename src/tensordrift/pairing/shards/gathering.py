"""Reading all ranks of a step, and finding for each tensor the piece that every rank holds."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache

from tensordrift import storage
from tensordrift.errors import UnreadableError
from tensordrift.formats.records import Op, Part, Tensor, Trace
from tensordrift.pairing.alignment import align, interleave
from tensordrift.pairing.parts import number_ranges
from tensordrift.pairing.shards import stages
from tensordrift.pairing.shards.declarations import STAGES
from tensordrift.tensors.placements import Mesh

Pieces = dict[int, Tensor]  # by rank

_MOST_OPS = 0.9  # a rank may leave out a few, such as those that log


@dataclass(frozen=True)
class Ranks(Trace):
    """The traces of one step. Its own ops are those of the first rank."""

    traces: Mapping[int, Trace] = field(default_factory=dict)
    damage: Mapping[int, str] = field(default_factory=dict)  # why a rank's folder cannot be read
    count: int = 1  # of the ranks that any step has
    step: int = 0


@dataclass(frozen=True)
class Gathered:
    trace: Trace  # every op of any rank, with the tensors of the first rank that has it
    pieces: Mapping[str, tuple[tuple[int, ...], Pieces]]  # by a tensor's name: the ranks of its stage, and its pieces
    problems: Sequence[str]


def read_ranks(parts: Sequence[Part], count: int) -> Ranks:
    traces, damage = {}, {}
    for part in parts:
        try:
            traces[part.rank or 0] = part.read()
        except UnreadableError as error:
            damage[part.rank or 0] = str(error)
    if not traces:
        raise UnreadableError(damage[min(damage)])
    first, notes = traces[min(traces)], [note for trace in traces.values() for note in trace.notes]
    checks: dict[str, list[tuple[Tensor, Tensor]]] = {}
    for name, pairs in (item for trace in traces.values() for item in trace.checks.items()):
        checks.setdefault(name, []).extend(pairs)
    gap = next((trace.gap for trace in traces.values() if trace.gap), None)
    ranks = Ranks(first.ops, first.ordered, first.lone, notes, traces, damage, count, parts[0].step or 0)
    return replace(
        ranks,
        checks=checks,
        gap=gap,
        left_out=frozenset[str]().union(*(trace.left_out for trace in traces.values())),
        problems=[problem for trace in traces.values() for problem in trace.problems],
        loss_scale=first.loss_scale,
    )


def gather(ranks: Ranks, mesh: Mesh, side: str) -> Gathered:
    members = stages.stage_ranks(mesh)
    held = [{rank: ranks.traces[rank].ops for rank in stage if rank in ranks.traces} for stage in members]
    problems = [f"Unreadable: {cause}" for cause in ranks.damage.values()]
    if absent := {rank for stage in members for rank in stage} - ranks.traces.keys() - ranks.damage.keys():
        problems.append(f"The {side} is missing rank {number_ranges(absent)} of its mesh. Copy in every host's dump.")
    merged = [_merged(ops, side, problems) for ops in held]
    leads = [[_with_every_slot(by_rank) for by_rank in stage] for stage in merged]
    if len(members) > 1:
        leads = stages.with_whole_names(leads)
    pieces = {}  # by identity, as the parts of a module that spans stages have the same names
    exists = cache(storage.exists)
    for stage, stage_leads, counterparts in zip(members, leads, merged, strict=True):
        for lead, by_rank in zip(stage_leads, counterparts, strict=True):
            slots = {rank: {t.slot: _checked(t, exists) for t in op.tensors} for rank, op in by_rank.items()}
            for tensor in lead.tensors:
                pieces[id(tensor)] = stage, {r: own[tensor.slot] for r, own in slots.items() if tensor.slot in own}
    joined = stages.joined(leads) if len(members) > 1 else leads[0]
    by_name = {tensor.name: pieces[id(tensor)] for op in joined for tensor in op.tensors}
    return Gathered(Trace(joined, ranks.ordered, ranks.lone), by_name, problems)


def _merged(held: Mapping[int, Sequence[Op]], side: str, problems: list[str]) -> list[dict[int, Op]]:
    """The ops of one stage in order, each with its counterparts on the other ranks."""
    rows: list[dict[int, Op]] = []
    for rank, ops in held.items():
        leads = [next(iter(row.values())) for row in rows]
        places = interleave(align(leads, ops), len(leads), len(ops))
        rows = [({} if at is None else rows[at]) | ({} if own is None else {rank: ops[own]}) for at, own in places]
    if lacking := [rank for rank, ops in held.items() if len(ops) < _MOST_OPS * len(rows)]:
        problems.append(
            f"Rank {number_ranges(lacking)} of the {side} lacks many ops that other ranks ran. Its dump may have "
            f"ended early. If it holds other layers, give the mesh of --shards an axis called {STAGES}."
        )
    return rows


def _with_every_slot(by_rank: Mapping[int, Op]) -> Op:
    """The first rank's op. Where it has None, nothing, or a damaged record of its cuts, another rank's stands in."""
    lead, *others = by_rank.values()
    tensors = {tensor.slot: tensor for tensor in lead.tensors}
    for tensor in (tensor for op in others for tensor in op.tensors):
        if (own := tensors.get(tensor.slot)) is None or own.is_none or (own.damage and tensor.cuts is not None):
            tensors[tensor.slot] = tensor
    return lead._replace(tensors=list(tensors.values()))


def _checked(tensor: Tensor, exists: Callable[[str], bool]) -> Tensor:
    """A lost file is known now, so that its row can say which part of the whole it held."""
    lost = next((path for path in tensor.view.paths() if not exists(path)), None) if tensor.view else None
    return tensor._replace(view=None, damage=f"{lost}: the file is missing") if lost else tensor
