"""Second looks, in the workers, at the few pairs of which the one pass cannot tell enough."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tensordrift.diagnosis import overrides
from tensordrift.diagnosis.faults import Fault, Judgement
from tensordrift.diagnosis.rows import Row, Rows
from tensordrift.diagnosis.table import Table
from tensordrift.diagnosis.verdict.kinds import Named, from_metrics
from tensordrift.errors import UnreadableError, WorkerLostError
from tensordrift.inspection import profile
from tensordrift.inspection.kinds import from_values
from tensordrift.pipeline.run import Run
from tensordrift.runtime.plans import Plan
from tensordrift.store import arrow
from tensordrift.tensors import dtypes
from tensordrift.tensors.boxes import Chunks
from tensordrift.tensors.views import View
from tensordrift.vocabulary import Kind

T = TypeVar("T")
Place = tuple[int, int | None, str | None, int | None]  # step, rank, model, seq

_PLACE = ("step", "rank", "model", "seq")


def with_kinds(run: Run, plans: Sequence[Plan], tensors: pa.Table, judgement: Judgement, most: int) -> Judgement:
    """Return the judgement, with a kind for the first `most` faults that have none yet."""
    vague = [fault for fault in judgement.faults if fault.is_vague][:most]
    if not vague:
        return judgement
    table, asked = arrow.with_columns(tensors, judgement.columns), {}
    candidates = pc.is_in(table["seq"], pa.array([fault.seq or 0 for fault in vague], pa.int64()))
    wanted = {fault.place for fault in vague}
    for row in table.filter(candidates).to_pylist():
        if (place := tuple(row[name] for name in _PLACE)) in wanted and row["rel_l2"]:
            rounding = max(dtypes.round_off(row["dtype"]), dtypes.round_off(row["golden_dtype"]))
            asked[place] = row, rounding if row["limit_rel_l2"] is None else row["limit_rel_l2"]
    found = _look(run, plans, _name, asked)

    def named(fault: Fault) -> Fault:
        if not (fault.is_vague and (name := found.get(fault.place))):
            return fault
        if name[0] is Kind.UNEXPLAINED:  # only a clue
            return replace(fault, kind_detail=fault.kind_detail or name[1])
        return replace(fault, kind=name[0], kind_detail=name[1])

    return replace(judgement, faults=[named(fault) for fault in judgement.faults])


def with_excess(run: Run, plans: Sequence[Plan], tensors: pa.Table) -> pa.Table:
    """Return the table, with what an override's atol and rtol need where the largest error does not settle them."""
    if not any(override.rtol for override in run.settings.rules.overrides):
        return tensors
    rows, rtols = Rows(tensors), dict[int, float]()
    for override, matching in overrides.matched(rows, run.settings.rules.overrides):
        if override.rtol:
            keeps, breaks = overrides.is_settled(rows, override)
            rtols |= dict.fromkeys(matching[(rows.by_values & ~keeps & ~breaks)[matching]].tolist(), override.rtol)
    if not rtols:
        return tensors
    where = np.array(list(rtols))
    places = list(zip(*(rows.take(name, where) for name in _PLACE), strict=True))
    found = _look(run, plans, profile.excess, dict(zip(places, zip(rtols.values()), strict=True)))
    columns = np.full((2, len(rows)), np.nan)
    columns[:, where] = list(rtols.values()), [found.get(place, np.nan) for place in places]
    excess_rtol, excess = (pa.array(column, mask=np.isnan(columns[1])) for column in columns)
    return arrow.with_columns(tensors, {"excess_rtol": excess_rtol, "excess": excess})


def with_infinite_maxima(run: Run, plans: Sequence[Plan], tensors: pa.Table) -> pa.Table:
    """Return the table, with Inf as the maximum of each tensor that holds +Inf. The one pass ignores the sign."""
    rows = Table(tensors)
    if not len(where := np.flatnonzero(rows["target_inf"] > 0)):
        return tensors
    places = list(zip(*(rows.take(name, where) for name in _PLACE), strict=True))
    found, is_positive = _look(run, plans, _has_positive_inf, dict.fromkeys(places, ())), np.zeros(len(rows), bool)
    is_positive[where] = [found.get(place, True) for place in places]
    return arrow.with_columns(tensors, {"target_max": pc.if_else(pa.array(is_positive), np.inf, tensors["target_max"])})


def _has_positive_inf(view: View, _same: View) -> bool:
    return any((view.read(box) == np.inf).any() for box, _ in Chunks.of(view.shape))


def _name(target: View, golden: View, row: Row, noise: float) -> Named | None:
    return from_metrics(row, noise) or from_values(target, golden, row, noise)


def _look(
    run: Run, plans: Sequence[Plan], function: Callable[..., T], asked: Mapping[Any, tuple[Any, ...]]
) -> dict[Place, T]:
    """Return `function` of each pair's views and arguments. A pair that can no longer be read is left out."""
    try:
        return run.workers.call(_look_in_worker, plans, function, asked) if asked else {}
    except WorkerLostError:
        return {}


def _look_in_worker(
    plans: Sequence[Plan], function: Callable[..., T], asked: Mapping[Place, tuple[Any, ...]]
) -> dict[Place, T]:
    found, rows = dict[Place, T](), defaultdict(list)
    for place in asked:
        rows[place[:3]].append(place[3] or 0)
    for plan in plans:
        if plan.place and plan.place in rows:
            for job in plan.jobs(rows[plan.place]):
                with suppress(UnreadableError, OSError):
                    place = *plan.place, job.row
                    found[place] = function(job.target, job.golden, *asked[place])
    return found
