"""Turning paired ops into rows of the `tensors` table, and the jobs that will measure them.

A rank-step may have a million rows, so the table is built a column at a time, and the facts of an op only once.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from itertools import chain, repeat
from operator import is_
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tensordrift.formats.records import Maker, Op, Statistics, Tensor, Trace
from tensordrift.pairing.evidence import ABSENT, Basis, basis, own_basis
from tensordrift.pairing.masks import comparable
from tensordrift.pairing.parts import RankStep
from tensordrift.pairing.traces import OpPair
from tensordrift.store import arrow, schema
from tensordrift.tensors.placements import Cut, spell_layout
from tensordrift.tensors.transforms import reshape
from tensordrift.tensors.views import View
from tensordrift.vocabulary import Evidence, Side, Status

# Every rank and step repeats these texts. Until a run is published, they are held as codes into a dictionary.
_CODED = {"op", "op_type", "phase", "parent", "forward_op", "source", "role", "name", "golden_name"}
_CODED |= {"dtype", "golden_dtype", "may_precede"}
_NO_STATISTICS = Statistics(None, None, None, None)
_UNPAIRED = (Status.ONLY_TARGET, Status.ONLY_GOLDEN)

_Columns = dict[str, pa.Array]
_Field = Callable[[str], list[Any]]


class Job(NamedTuple):
    """Two views of one shape to measure."""

    row: int
    target: View
    golden: View


def tabulate(rank_step: RankStep, pairs: Sequence[OpPair], ordered: bool, absence: str) -> tuple[_Columns, list[Job]]:
    """Return the columns that metadata fills, and a job for each row whose values must be read."""
    both = list(chain.from_iterable([pair.tensors for pair in pairs]))
    targets, goldens = [target or ABSENT for target, _ in both], [golden or ABSENT for _, golden in both]
    bases = list(map(own_basis, targets) if rank_step.is_alone else map(basis, targets, goldens, repeat(absence)))
    op_seq = pa.array(np.repeat(np.arange(len(pairs)), [len(pair.tensors) for pair in pairs]))
    of_each_op = of_ops([op for pair in pairs if (op := pair.target or pair.golden)], ordered)
    of_rank_step = _columns(step=[rank_step.step], rank=[rank_step.rank], model=[rank_step.model])
    if rank_step.target and rank_step.target.is_device:
        of_rank_step |= _columns(rank_is_device=[True])
    ours, theirs = _transposed(targets, Tensor._fields), _transposed(goldens, Tensor._fields)
    leads = [target or golden or ABSENT for target, golden in both]
    columns = {
        "seq": pa.arange(0, len(both)),
        "op_seq": op_seq,
        **{name: pa.repeat(column[0], len(both)) for name, column in of_rank_step.items()},
        **{name: column.take(op_seq) for name, column in of_each_op.items()},
        **_of_leads(ours if all(map(is_, leads, targets)) else _transposed(leads, Tensor._fields)),
        **_fields(_transposed(bases, Basis._fields), evidence="evidence", status="status", reason="reason"),
        **_of_side(Side.TARGET, ours),
        **_of_side(Side.GOLDEN, theirs),
        **_columns(placement=[(cuts and _placement(cuts)) or None for cuts in ours("cuts")]),
        **_of_goldens(rank_step, goldens),
    }
    has_values = any(ours("view")) or any(theirs("view"))
    return columns, _jobs(targets, goldens, bases, rank_step.reads_unpaired) if has_values else []


def own_places(pairs: Sequence[OpPair], target: Trace, golden: Trace) -> _Columns:
    """Return each tensor's place in its own side's order. It is needed only where some tensor has no partner."""
    both = list(chain.from_iterable([pair.tensors for pair in pairs]))
    if all(map(all, both)):
        return {}
    columns = {}
    for side, trace, tensors in zip(Side, (target, golden), zip(*both, strict=True), strict=True):
        placed = (tensor.name for op in trace.ops if trace.ordered and op.is_placed for tensor in op.tensors)
        places = {name: place for place, name in enumerate(trace.written or placed)}
        columns[f"{side}_place"] = [tensor and places.get(tensor.name, -1) for tensor in tensors]
    return _columns(**columns)


def of_ops(ops: Sequence[Op], ordered: bool) -> _Columns:
    plain = {name: name for name in ("phase", "parent", "source", "round_off", "may_precede")}
    of = _transposed(ops, Op._fields)
    exchanges = of("communication")
    return {
        **_fields(of, op="name", op_type="type", forward_op="forward", **plain),
        **_columns(**{name: [each or None for each in of(name)] for name in ("producers", "originals")}),
        **_columns(ordered=of("is_placed") if ordered else [False] * len(ops)),
        **_unless_empty(hides=[hides or None for hides in of("hides")], head_width=of("head_width")),
        **_optional_fields(exchanges, communication="kind", group_ranks="group", peer_rank="peer", channel="channel"),
    }


def _of_leads(of: _Field) -> _Columns:
    """Return the columns of each pair's target, or of its golden where it has none."""
    return {
        **_fields(of, role="role", name="name"),
        **_optional_fields(of("check"), check_kind="kind", check_detail="detail", check_rank="rank"),
        **_optional_fields(of("maker"), **{f"maker_{name}": name for name in Maker._fields}),
    }


def _of_side(side: Side, of: _Field) -> _Columns:
    prefix = "golden_" if side is Side.GOLDEN else ""
    statistics = _transposed([each or _NO_STATISTICS for each in of("statistics")], Statistics._fields)
    return {
        **_fields(of, **{f"{prefix}dtype": "dtype", f"{prefix}shape": "shape", f"{side}_value": "scalar"}),
        **_fields(statistics, **{f"{side}_{name}": name for name in Statistics._fields}),
        **_optional_fields(of("checksum"), **{f"{side}_checksum": "digest"}),
    }


def _of_goldens(rank_step: RankStep, goldens: Sequence[Tensor]) -> _Columns:
    columns = _columns(golden_name=[None if golden is ABSENT else golden.name for golden in goldens])
    if part := rank_step.golden:
        place = _columns(golden_step=[part.step or 0], golden_rank=[None if rank_step.whole_golden else part.rank or 0])
        is_there, null = columns["golden_name"].is_valid(), pa.scalar(None, pa.int64())
        columns |= {name: pc.if_else(is_there, number[0], null) for name, number in place.items()}
    return columns


def _transposed(records: Iterable[tuple[Any, ...]], fields: Sequence[str]) -> _Field:
    """Return a function that lists one field of the records. They lie far apart in memory, so are visited once."""
    flat = list(chain.from_iterable(records))
    return lambda field: flat[fields.index(field) :: len(fields)]


def _fields(of: _Field, **fields: str) -> _Columns:
    """Return a column for each of the fields."""
    return _columns(**{column: of(field) for column, field in fields.items()})


def _optional_fields(records: Sequence[Any], **fields: str) -> _Columns:
    """Return a column for each field of records that may be None; or none if all are, as in most dumps."""
    if not any(records):
        return {}
    return _columns(**{column: [each and getattr(each, field) for each in records] for column, field in fields.items()})


def _unless_empty(**values: Sequence[Any]) -> _Columns:
    return _columns(**{name: items for name, items in values.items() if any(items)})


def _columns(**values: Sequence[Any]) -> _Columns:
    return coded({name: arrow.column(items, schema.TENSORS[name]) for name, items in values.items()})


def coded(columns: _Columns) -> _Columns:
    return {name: column.dictionary_encode() if name in _CODED else column for name, column in columns.items()}


@lru_cache(maxsize=256)
def _placement(cuts: tuple[Cut, ...]) -> str:
    return spell_layout(tuple((cut.axis, cut.placement) for cut in cuts))


def _jobs(
    targets: Sequence[Tensor], goldens: Sequence[Tensor], bases: Sequence[Basis], reads_unpaired: bool
) -> list[Job]:
    jobs = []
    for row, (target, golden, found) in enumerate(zip(targets, goldens, bases, strict=True)):
        if target.view and golden.view and found.evidence:
            jobs.append(Job(row, *comparable(target.view, reshape(golden.view, target.view.shape), target.slot)))
        elif (target.view or golden.view) and (
            found.evidence is Evidence.STATISTICS or (reads_unpaired and found.status in _UNPAIRED)
        ):
            # Against statistics or nothing, a side that has only values is measured against itself to get its own.
            jobs += [Job(row, side.view, side.view) for side in (target, golden) if side.view and not side.statistics]
    return jobs
