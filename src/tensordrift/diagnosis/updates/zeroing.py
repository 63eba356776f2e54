"""Gradients that are off because only one side zeroed them before the backward pass."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tensordrift.columns import among, flags, text
from tensordrift.diagnosis.faults import Fault, Judgement
from tensordrift.diagnosis.rows import Row
from tensordrift.diagnosis.table import Table
from tensordrift.diagnosis.verdict.wording import percent
from tensordrift.vocabulary import Kind, Phase, Role, Status

INHERITED = "the error comes from upstream"

_MARK = r"\.parameters_grad\.\d+\.carried_over$"
_NOT_ZEROED = (
    "zero_grad() is missing: the gradients still hold those of an earlier pass, and the golden's began at zero"
)
_ZEROED = "zero_grad() comes too early: the gradients began this pass at zero, and the golden's hold an earlier pass's"

_Place = tuple[int, int | None, str | None, str | None]  # of an op: its step, rank, model and name


def with_zeroing(tensors: pa.Table, judged: Judgement) -> Judgement:
    """Return the judgement of the passes, with one fault in place of those of all such gradients."""
    table = Table(tensors)
    if not judged.faults or not (causes := _causes(table)):
        return judged
    where = np.flatnonzero(flags(among(judged.columns["status"], Status.FAULT)) & table.among("role", Role.GRADIENT))
    rows = table.only(where, "step", "rank", "model", "op", "seq", "rel_l2").arrow.to_pylist() if len(where) else []
    explained = {
        (*_place(row)[:3], row["seq"]): (at, row) for at, row in zip(where, rows, strict=True) if _place(row) in causes
    }
    if not (first := next((fault for fault in judged.faults if fault.place in explained), None)):
        return judged
    at, row = explained[first.place]
    alike = {other["op"] for _, other in explained.values() if other["step"] == first.step}
    faults = [
        _renamed(first, causes[_place(row)], row, len(alike)) if fault is first else fault
        for fault in judged.faults
        if fault is first or fault.place not in explained
    ]
    follows = np.isin(np.arange(len(table)), [other for other, _ in explained.values() if other != at])
    words = {"status": Status.INHERITED, "reason": INHERITED, "failed_check": None}
    columns = {name: pc.if_else(follows, text(word), judged.columns[name]) for name, word in words.items()}
    return replace(judged, faults=faults, columns=judged.columns | columns)


def _causes(table: Table) -> dict[_Place, str]:
    """Return the ops whose gradients began at zero on one side only. A capture marks all but a step's clean first."""
    is_plain = table.among("phase", Phase.BACKWARD) & (table.has("target_value") | table.has("golden_value"))
    if not len(where := np.flatnonzero(table.named(is_plain, _MARK))):
        return {}
    found = {}
    for row in table.only(where, "step", "rank", "model", "op", "target_value", "golden_value").arrow.to_pylist():
        unmarked = "False" if row["op"].endswith(".0") else None
        marks = row["target_value"] or unmarked, row["golden_value"] or unmarked
        if set(marks) == {"True", "False"}:
            found[_place(row)] = _NOT_ZEROED if marks[0] == "True" else _ZEROED
    return found


def _renamed(fault: Fault, cause: str, row: Row, count: int) -> Fault:
    detail = f"{cause}. This one is {percent(row['rel_l2'])} off" if row["rel_l2"] else cause
    detail += f"; those of {count:,} modules are off alike" * (count > 1)
    return replace(fault, kind=Kind.OPTIMIZER, detail=detail, kind_detail=None, source=None, module=None, family=cause)


def _place(row: Row) -> _Place:
    return row["step"], row["rank"], row["model"], row["op"]
