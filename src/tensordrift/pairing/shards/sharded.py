"""Pairing the steps of a sharded run: gather the ranks, place each tensor, make it whole, then pair as ever."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tensordrift.formats.records import Op, Tensor, Trace
from tensordrift.pairing.mapping.mapped import NameMapping
from tensordrift.pairing.shards import replicas
from tensordrift.pairing.shards.declarations import STAGES, Declared, filled
from tensordrift.pairing.shards.gathering import Gathered, Ranks, gather
from tensordrift.pairing.shards.matching import Matched, factorings, place_all
from tensordrift.pairing.shards.pinning import Inferred
from tensordrift.pairing.shards.placing import Case
from tensordrift.pairing.shards.reductions import Placed, mark_unreduced
from tensordrift.pairing.shards.stages import guess_stages
from tensordrift.pairing.shards.vocabularies import Padding
from tensordrift.pairing.traces import Dumped, Paired, TensorPair, with_checks
from tensordrift.tensors.placements import Layout, Mesh
from tensordrift.vocabulary import Role

_AXES, _GOLDEN_AXES = "xyz", "uvw"  # the names of inferred axes
_SIZE_TYPES = ("int", "torch.Size", "slice")
_BETWEEN_RANKS = "a call between ranks: its result is compared where it is used"
_A_SIZE = "a size or an offset, which depends on the shard"


@dataclass(frozen=True)
class ShardPairing:
    """A Pairing. A side with several ranks comes as Ranks."""

    declared: Declared
    mapping: NameMapping

    def __call__(self, target: Trace, golden: Trace) -> Paired:
        matched, mesh, golden_mesh = self._matched(_as_ranks(target), golden)
        problems, notes = [*matched.target.problems, *matched.golden.problems], self._idle_rules(matched)
        unplaced = list(matched.cases(mesh, golden_mesh))
        padding, is_trained = (
            Padding.of(unplaced),
            any(isinstance(side, Ranks) and side.step for side in (target, golden)),
        )
        placed = place_all(padding.removed(unplaced, is_trained, problems, notes) if padding else unplaced)
        mark_unreduced(placed, problems, notes)
        checks: dict[str, list[TensorPair]] = {}
        target = replace(matched.target.trace, ops=[_whole_op(op, cases, matched, checks) for op, cases in placed])
        if isinstance(golden, Ranks) or (padding and padding.golden > padding.target):
            golden = _whole_golden(placed, matched, golden_mesh)
        paired = self.mapping(target, golden)
        if paired.is_across:  # with no partner, nothing shows that the ranks hold copies and not shards
            checks = {name: rows for name, rows in checks.items() if name in matched.partners}
        ops = [with_checks(op, checks) for op in paired.ops]
        found = ops, paired.ordered, [*notes, *paired.notes], [*problems, *paired.problems]
        dumped = _dumped(matched.target), _dumped(matched.golden)
        inferred = _inferred(placed, mesh, golden_mesh) if self.declared.infers else None
        outputs = (
            case for _, cases in placed for case in cases if case.fitted and case.target.lead.role is Role.OUTPUT
        )
        owners = {case.target.lead.name: boxes for case in outputs if (boxes := case.target.boxes(case.layout))}
        return Paired(
            *found, dumped=dumped, owners=owners, inferred=inferred, learnt=paired.learnt, absence=paired.absence
        )

    def _matched(self, target: Ranks, golden: Trace) -> tuple[Matched, Mesh, Mesh]:
        given, alone = self.declared.mesh, not isinstance(golden, Ranks)
        golden = _as_ranks(golden)
        mesh = _mesh(given, target, _AXES)
        golden_mesh = _mesh({} if alone else self.declared.golden_mesh or given, golden, _GOLDEN_AXES)
        theirs = gather(golden, golden_mesh, "golden")
        matched = Matched.of(self.declared, self.mapping, gather(target, mesh, "target"), theirs)
        if alone and len(mesh) == 1 and STAGES not in mesh and (given is None or -1 in given.values()):
            # The last ranks may be missing, which only the shapes can show.
            [(axis, size)], shards = mesh.items(), matched.shards_per_tensor()
            if size % shards:
                mesh = {axis: -(-size // shards) * shards}
                matched = replace(matched, target=gather(target, mesh, "target"))
        if given is None:
            meshes = [golden_mesh] if alone else factorings(golden_mesh, _GOLDEN_AXES)
            mesh, golden_mesh = matched.best_meshes(factorings(mesh, _AXES), meshes)
        return matched, mesh, golden_mesh

    def _idle_rules(self, matched: Matched) -> list[str]:
        if not self.declared.own:
            return []
        used = {
            rule for name in {*matched.target.pieces, *matched.golden.pieces} for rule in self.declared.matching(name)
        }
        idle = [rule for rule in self.declared.own if rule not in used]
        return [f"{len(idle)} of the rules of --shards match no tensor in some step, such as {idle[0]}"] if idle else []


def _dumped(side: Gathered) -> Dumped:
    return Dumped(side.trace.ops, {name: by_rank for name, (_, by_rank) in side.pieces.items()})


def _as_ranks(trace: Trace) -> Ranks:
    return trace if isinstance(trace, Ranks) else Ranks(trace.ops, trace.ordered, trace.lone, traces={0: trace})


def _mesh(given: Mesh | None, ranks: Ranks, names: str) -> Mesh:
    return guess_stages(ranks.traces, ranks.count, names[0]) if given is None else filled(given, ranks.count)


def _whole_op(op: Op, cases: Sequence[Case], matched: Matched, checks: dict[str, list[TensorPair]]) -> Op:
    """The rows that hold its copies against each other go into `checks`."""
    if op.communication:
        return _skipped(op)
    by_name, is_cut = {case.target.lead.name: case for case in cases}, any(case.layout for case in cases)
    tensors = []
    for tensor in op.tensors:
        if case := by_name.get(tensor.name):
            tensor, checks[tensor.name] = replicas.rebuilt(case)
        elif tensor.scalar is not None and not tensor.skip:
            tensor = _argument(tensor, matched, is_cut)
        tensors.append(tensor)
    return op._replace(tensors=tensors)


def _argument(lead: Tensor, matched: Matched, is_cut: bool) -> Tensor:
    """Of the values that the ranks have for it, one that the golden does not have, if there is one."""
    values = {piece.scalar for piece in matched.target.pieces[lead.name][1].values()}
    golden = matched.partners.get(lead.name)
    odd = sorted(value for value in values if value is not None and golden and value != golden.scalar)
    if odd and lead.dtype in _SIZE_TYPES and (is_cut or len(values) > 1):
        return lead._replace(skip=_A_SIZE)
    return lead._replace(scalar=odd[0]) if odd else lead


def _whole_golden(placed: Placed, matched: Matched, mesh: Mesh) -> Trace:
    wholes = {case.golden.lead.name: case.reference() for _, cases in placed for case in cases if case.golden}
    alone = matched.golden_alone(mesh)
    ops = [
        _skipped(op) if op.communication else op._replace(tensors=[wholes.get(t.name) or alone(t) for t in op.tensors])
        for op in matched.golden.trace.ops
    ]
    return replace(matched.golden.trace, ops=ops)


def _skipped(op: Op) -> Op:
    return op._replace(communication=None, tensors=[tensor._replace(skip=_BETWEEN_RANKS) for tensor in op.tensors])


def _inferred(placed: Placed, mesh: Mesh, golden_mesh: Mesh) -> Inferred:
    layouts = {
        case.target.lead.name: None if case.is_shared else _of_both(case)
        for _, cases in placed
        for case in cases
        if case.fitted and not case.doubt and (case.target.lead.cuts is None or not case.fixed)
    }
    return Inferred(mesh, golden_mesh if math.prod(golden_mesh.values()) > 1 else None, layouts)


def _of_both(case: Case) -> Layout:
    return *case.layout, *(cut for cut in case.golden_layout if cut[0] not in dict(case.layout))
