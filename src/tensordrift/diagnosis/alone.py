"""Judging one dump with no golden: its ops against their formulas, and where its first NaN or Inf arises."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tensordrift.columns import among, text
from tensordrift.diagnosis.arrays import Flags, Indices, changes
from tensordrift.diagnosis.faults import Fault, Judgement
from tensordrift.diagnosis.graph.calls import Calls
from tensordrift.diagnosis.graph.exchanges import Exchanges
from tensordrift.diagnosis.graph.timeline import Timeline
from tensordrift.diagnosis.measures.own_errors import OwnErrors
from tensordrift.diagnosis.measures.recomputed import Recomputed
from tensordrift.diagnosis.measures.working_precision import of_dtypes
from tensordrift.diagnosis.rows import Row, Rows
from tensordrift.diagnosis.verdict import completeness, own_faults, remarks, wording
from tensordrift.diagnosis.verdict.asked import Asked
from tensordrift.diagnosis.verdict.statuses import ratio_column
from tensordrift.ops.spec import Trait
from tensordrift.settings import Rules
from tensordrift.vocabulary import Check, Kind, Status


@np.errstate(all="ignore")
def judge_alone(tensors: pa.Table, rules: Rules, asked: Asked) -> Judgement:
    """Return the faults, a status for each row, and the problems."""
    rows = Rows(tensors)
    if not (rows.compared & ~rows.is_scalar).any():
        return Judgement(
            {}, [], completeness.unreadable(rows) or ["Nothing was checked: the dump has no values or statistics."], []
        )
    calls, recomputed = Calls(rows), Recomputed(rows, rules)
    problems, left_out = completeness.of_one_dump(rows, calls, rules, asked)
    own = OwnErrors(rows, calls, recomputed, rules, of_dtypes(rows, rules))
    timeline = Timeline(rows, calls, Exchanges(rows, calls))

    off = own.worst > own.limit
    born = own_faults.without_echoes(off, off, calls)
    has_nan, has_inf = _nonfinite(rows, calls)
    origin = _origin(rows, calls, timeline, has_nan, has_inf)
    is_origin = np.isin(np.arange(len(rows)), origin)
    order = _in_order(rows, timeline, born | is_origin)

    flags = born | is_origin, off | ((has_nan | has_inf) & is_origin.any()), rows.compared
    status = np.select(flags, range(3), -1)
    words = pa.array([Status.FAULT, Status.INHERITED, Status.OK]).take(pa.array(status, mask=status < 0))
    check = pc.if_else(pa.array(is_origin), text(Check.NONFINITE), text(Check.LOCAL_ERROR))
    columns = {
        "status": pc.coalesce(words, tensors["status"]),
        "failed_check": pc.if_else(among(words, Status.FAULT), check, text(None)),
        "local_ratio": ratio_column(own),
    }
    harmless = [] if len(origin) else rows.take("name", np.flatnonzero(has_inf)[:1])
    notes = [f"{name} holds Inf, which reaches no result and makes no NaN." for name in harmless]
    notes += [*remarks.rounded_buffers(rows, own), *([recomputed.shared.note] if recomputed.shared else [])]
    return Judgement(columns, list(_faults(rows, calls, own, order, is_origin)), problems, [*left_out, *notes])


def _nonfinite(rows: Rows, calls: Calls) -> tuple[Flags, Flags]:
    """Return the rows that hold NaN, and those that hold an Inf which is no mask."""
    has_nan = (rows["target_nan"] > 0) | (rows.has("target_max") & np.isnan(rows["target_max"]))
    any_inf = (rows["target_inf"] > 0) | np.isinf(rows["target_min"]) | np.isinf(rows["target_max"])
    # Masks are made of -Inf. It is an overflow where a product of finite numbers gives it, and in a gradient.
    overflows = rows.is_backward | (
        rows.is_product & rows.is_output & ~calls.any(any_inf & ~rows.is_output)[calls.of_row]
    )
    has_inf = np.isposinf(rows["target_max"]) | (any_inf & overflows)
    return has_nan & rows.compared, has_inf & rows.compared


def _origin(rows: Rows, calls: Calls, timeline: Timeline, has_nan: Flags, has_inf: Flags) -> Indices:
    """Return the row where the first NaN or harmful Inf arises, on any rank; or no row."""
    is_last = np.roll(changes(calls.rank_step, calls.is_backward), -1) | ~np.any(rows.is_ordered)
    is_result = rows.is_gradient | rows.is_parameter | (rows.is_output & is_last[calls.of_row])
    if not len(harmful := _in_order(rows, timeline, has_nan | (has_inf & is_result))):
        return harmful
    # It may come of an earlier Inf, but not of one that a tanh or a clamp has since brought back in range.
    absorbs = calls.any(has_inf & rows.is_input & rows.is_a(Trait.SATURATES)) & ~calls.any(
        (has_nan | has_inf) & rows.is_output
    )
    absorbers = np.flatnonzero(absorbs[calls.of_row] & rows.is_output)
    absorbers = absorbers[timeline.shared(absorbers) < timeline.shared(harmful[:1])]
    absorbed = np.full(len(calls.first_op), -1)
    np.maximum.at(absorbed, calls.rank_step_of_row[absorbers], absorbers)
    is_live = (
        has_inf & (np.arange(len(rows)) > absorbed[calls.rank_step_of_row]) & (rows["step"] == rows["step"][harmful[0]])
    )
    is_live[harmful[0]] = True
    return _in_order(rows, timeline, is_live)[:1]


def _in_order(rows: Rows, timeline: Timeline, chosen: Flags) -> Indices:
    where = np.flatnonzero(chosen)
    return where[np.lexsort((timeline.shared(where), rows["step"][where]))] if len(where) else where


def _faults(rows: Rows, calls: Calls, own: OwnErrors, order: Indices, is_origin: Flags) -> Iterator[Fault]:
    order = order[np.sort(np.unique(calls.of_row[order], return_index=True)[1])]
    same, alike = own_faults.alike(rows, own, order[~is_origin[order]])
    order = order[~np.isin(order, same[1:])]
    for at, row in zip(order.tolist(), rows.only(order).arrow.to_pylist() if len(order) else (), strict=True):
        kind, detail, words = _arises(row) if is_origin[at] else own_faults.describe_own(row, own, at, None)
        check = wording.failed_check(Check.NONFINITE if is_origin[at] else Check.LOCAL_ERROR, None, None)
        place = row["source"], row["parent"], row["model"], row["seq"]
        detail = f"{alike}: {detail}" if at in same[:1] else detail
        yield Fault(row["step"], row["rank"], row["op"], row["name"], kind, detail, *place, words, check)


def _arises(row: Row) -> wording.Described:
    return Kind.NONFINITE, wording.first_nonfinite(row), None
