"""Turning paired ops into rows of the `tensors` table, and the jobs that will measure them."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from tensordrift.formats.records import Check, Communication, Statistics, Tensor
from tensordrift.pairing.evidence import basis
from tensordrift.pairing.parts import Unit
from tensordrift.pairing.traces import OpPair
from tensordrift.tensors.placements import Cut, spell_layout
from tensordrift.tensors.transforms import reshape
from tensordrift.tensors.views import View
from tensordrift.vocabulary import Evidence, Role, Side

_OF_OP = ("op_seq", "op", "op_type", "phase", "parent", "forward_op", "source", "producers", "originals", "round_off")
_OF_COMMUNICATION = ("communication", "group_ranks", "peer_rank")
_OF_PAIR = ("role", "name", "golden_name", "evidence", "status", "reason", "check_kind", "check_detail", "check_rank")
_ABSENT = Tensor("", "", Role.OUTPUT)
_LOCAL = (None,) * len(Communication._fields)
_NO_CHECK = (None,) * len(Check._fields)
_NO_STATISTICS = Statistics(None, None, None, None)


class Job(NamedTuple):
    """Two views of one shape to measure."""

    row: int
    target: View
    golden: View


def tabulate(
    unit: Unit, pairs: Sequence[OpPair], ordered: bool, absence: str
) -> tuple[dict[str, Sequence[Any]], list[Job]]:
    """The columns that metadata fills, and a job for each row whose values must be read."""
    rows: list[tuple[Any, ...]] = []
    targets, goldens, jobs = [], [], []
    for op_seq, pair in enumerate(pairs):
        op = pair.target or pair.golden
        assert op is not None
        graph = op.producers or None, op.originals or None, op.round_off, *(op.communication or _LOCAL)
        of_op = (op_seq, op.name, op.type, op.phase, op.parent, op.forward, op.source, *graph)
        for target, golden in pair.tensors:
            lead, found = target or golden or _ABSENT, basis(target, golden, absence)
            if found.evidence and target and golden and (job := _job(len(rows), found.evidence, target, golden)):
                jobs.append(job)
            rows.append(
                (*of_op, lead.role, lead.name, golden.name if golden else None, *found, *(lead.check or _NO_CHECK))
            )
            targets.append(target or _ABSENT)
            goldens.append(golden or _ABSENT)
    names = (*_OF_OP, *_OF_COMMUNICATION, *_OF_PAIR)
    columns: dict[str, Sequence[Any]] = dict(zip(names, zip(*rows, strict=True), strict=False))
    of_unit = {"step": unit.step, "rank": unit.rank, "model": unit.model, "ordered": ordered}
    columns |= {name: [value] * len(rows) for name, value in of_unit.items()}
    if part := unit.golden:
        rank = None if unit.whole_golden else part.rank or 0
        for name, number in (("golden_step", part.step or 0), ("golden_rank", rank)):
            columns[name] = [None if golden is _ABSENT else number for golden in goldens]
    columns["placement"] = [(target.cuts and _placement(target.cuts)) or None for target in targets]
    return {**columns, "seq": range(len(rows)), **_side(Side.TARGET, targets), **_side(Side.GOLDEN, goldens)}, jobs


@lru_cache(maxsize=256)
def _placement(cuts: tuple[Cut, ...]) -> str:
    return spell_layout(tuple((cut.axis, cut.placement) for cut in cuts))


def _job(row: int, evidence: Evidence, target: Tensor, golden: Tensor) -> Job | None:
    if target.view and golden.view:
        return Job(row, target.view, reshape(golden.view, target.view.shape))
    # Against a dump of statistics, a side that has only values is measured against itself to get its own.
    for tensor in (target, golden) if evidence is Evidence.STATISTICS else ():
        if tensor.view and not tensor.statistics:
            return Job(row, tensor.view, tensor.view)
    return None


def _side(side: Side, tensors: Sequence[Tensor]) -> dict[str, Sequence[Any]]:
    prefix = "golden_" if side is Side.GOLDEN else ""
    statistics = zip(*[tensor.statistics or _NO_STATISTICS for tensor in tensors], strict=True)
    return {
        f"{prefix}dtype": [tensor.dtype for tensor in tensors],
        f"{prefix}shape": [tensor.shape for tensor in tensors],
        f"{side}_checksum": [tensor.checksum and tensor.checksum.digest for tensor in tensors],
        f"{side}_value": [tensor.scalar for tensor in tensors],
        **{f"{side}_{name}": values for name, values in zip(Statistics._fields, statistics, strict=False)},
    }
