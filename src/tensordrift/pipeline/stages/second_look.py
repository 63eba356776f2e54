"""Second looks, in the workers, at the few pairs of which the one pass cannot tell enough."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tensordrift.diagnosis import overrides
from tensordrift.diagnosis.faults import Fault, Judgement
from tensordrift.diagnosis.rows import Row, Rows
from tensordrift.diagnosis.table import Table
from tensordrift.diagnosis.verdict.kinds import Named, from_metrics
from tensordrift.errors import UnreadableError
from tensordrift.inspection import profile, samples
from tensordrift.inspection.error_maps import error_map
from tensordrift.inspection.kinds import from_values
from tensordrift.pipeline.run import Workplace
from tensordrift.runtime import scratch
from tensordrift.runtime.plans import Plan
from tensordrift.runtime.retries import TRANSIENT, with_retries
from tensordrift.store import arrow, schema
from tensordrift.tensors import dtypes
from tensordrift.tensors.boxes import Chunks
from tensordrift.tensors.views import View
from tensordrift.vocabulary import Kind

T = TypeVar("T")
Place = tuple[int, int | None, str | None, int | None]  # step, rank, model, seq

_PLACE = ("step", "rank", "model", "seq")
_MAPPED = 5  # faults


def with_kinds(run: Workplace, plans: Sequence[Plan], tensors: pa.Table, judgement: Judgement, most: int) -> Judgement:
    """Return the judgement, with a kind for the first `most` faults that have none yet."""
    vague = [fault for fault in judgement.faults if fault.is_vague][:most]
    if not vague:
        return judgement
    rows, wanted = _rows_of(vague, tensors, judgement), {fault.place for fault in vague}
    asked = {place: (row, _noise(row)) for place, row in rows.items() if place in wanted}
    found = _look(run, plans, _name, asked)

    def named(fault: Fault) -> Fault:
        if not (fault.is_vague and (name := found.get(fault.place))):
            return fault
        if name[0] is Kind.UNEXPLAINED:  # only a clue
            return replace(fault, kind_detail=fault.kind_detail or name[1])
        return replace(fault, kind=name[0], kind_detail=name[1])

    return replace(judgement, faults=[named(fault) for fault in judgement.faults])


def with_places(run: Workplace, plans: Sequence[Plan], tensors: pa.Table, judgement: Judgement, most: int) -> Judgement:
    """Return the judgement, in which the first `most` faults name their tokens, and what they do to logits."""
    table, faults = Table(tensors), judgement.faults[:most]
    logits = table.only(np.flatnonzero(table.has("softmax_kl")), "step", "target_norm", "golden_norm").arrow.to_pylist()
    if not (faults and (logits or table.has("by_samples").any())):
        return judgement
    files = {plan.place: plan.file("samples") for plan in plans}
    asked = {}
    for place, row in _rows_of(faults, tensors, judgement).items():
        if not row["check_kind"]:
            is_logits = {name: row[name] for name in ("step", "target_norm", "golden_norm")} in logits
            asked[place] = row, files.get(place[:3]) if row["by_samples"] else None, is_logits
    found = _look(run, plans, _place, asked)

    def placed(fault: Fault) -> Fault:
        named, located = next((found[key] for key in _keys(fault) if key in found), (None, None))
        if named:
            fault = replace(fault, kind=named[0], kind_detail=named[1])
        if not located:
            return fault
        # An index along the joined axis would mean nothing.
        is_open = fault.kind in (Kind.UNEXPLAINED, Kind.LOCALISED)
        is_kept = fault.kind_detail and (not is_open or f"axis {located.last_axis}" in fault.kind_detail)
        words = f"{fault.kind_detail}; {located.words}" if is_kept else located.words
        kind = (Kind.LOCALISED if located.is_local else Kind.UNEXPLAINED) if is_open else fault.kind
        return replace(fault, kind=kind, kind_detail=words, rank=fault.rank if located.rank is None else located.rank)

    return replace(judgement, faults=list(map(placed, judgement.faults)))


def with_error_maps(run: Workplace, plans: Sequence[Plan], tensors: pa.Table, judgement: Judgement) -> Judgement:
    """Return the judgement, with pictures of where in their tensors the error of the first faults lies."""
    if not judgement.faults:
        return judgement
    rows = _rows_of(judgement.faults[:_MAPPED], tensors, judgement)
    found = _look(run, plans, error_map, {place: (row,) for place, row in rows.items()})
    keys = {place: {name: rows[place][name] for name in (*_PLACE, "name")} for place in found}
    cells = [keys[place] | cell for place in found for cell in found[place]]
    return replace(judgement, tables={"error_maps": arrow.from_records(schema.ERROR_MAPS, cells)} if cells else {})


def with_excess(run: Workplace, plans: Sequence[Plan], tensors: pa.Table) -> pa.Table:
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


def with_infinite_maxima(run: Workplace, plans: Sequence[Plan], tensors: pa.Table) -> pa.Table:
    """Return the table, with Inf as the maximum of each tensor that holds +Inf. The one pass ignores the sign."""
    rows = Table(tensors)
    if not len(where := np.flatnonzero(rows["target_inf"] > 0)):
        return tensors
    places = list(zip(*(rows.take(name, where) for name in _PLACE), strict=True))
    found, is_positive = _look(run, plans, _has_positive_inf, dict.fromkeys(places, ())), np.zeros(len(rows), bool)
    is_positive[where] = [found.get(place, True) for place in places]
    return arrow.with_columns(tensors, {"target_max": pc.if_else(pa.array(is_positive), np.inf, tensors["target_max"])})


def _rows_of(faults: Sequence[Fault], tensors: pa.Table, judgement: Judgement) -> dict[Place, Row]:
    """Return the judged rows of those faults whose values differ."""
    judged, wanted = arrow.with_columns(tensors, judgement.columns), {key for each in faults for key in _keys(each)}
    rows = judged.filter(pc.is_in(judged["seq"], pa.array([each.seq or 0 for each in faults], pa.int64()))).to_pylist()
    placed = {(row["step"], row["rank"], row["model"], row["seq"]): row for row in rows if row["rel_l2"]}
    return {place: row for place, row in placed.items() if place in wanted}


def _noise(row: Row) -> float:
    rounding = max(dtypes.round_off(row["dtype"]), dtypes.round_off(row["golden_dtype"]))
    return rounding if row["limit_rel_l2"] is None else float(row["limit_rel_l2"])


def _keys(fault: Fault) -> list[Place]:
    """Return where the fault's row may be. That of a joined row may name a rank, which its row has not."""
    return [fault.place, (fault.step, None, fault.model, fault.seq)]


def _has_positive_inf(view: View, _same: View) -> bool:
    return any((view.read(box) == np.inf).any() for box, _ in Chunks.of(view.shape))


def _place(
    target: View, golden: View, row: Row, file: Path | None, is_logits: bool
) -> tuple[Named | None, samples.Located | None]:
    noise = _noise(row)
    tokens, rows = scratch.load(file) if file else (None, {})
    name = row["name"]
    located = samples.locate(target, golden, tokens, rows[name], noise, name) if tokens and name in rows else None
    return samples.of_logits(target, golden, row, noise) if is_logits else None, located


def _name(target: View, golden: View, row: Row, noise: float) -> Named | None:
    found = from_metrics(row, noise) or from_values(target, golden, row, noise)
    # A quantised weight's grid has said what is wrong with it, unless its elements have moved.
    return None if row["grid"] and found and found[0] not in (Kind.TRANSPOSED, Kind.REORDERED) else found


def _look(
    run: Workplace, plans: Sequence[Plan], function: Callable[..., T], asked: Mapping[Any, tuple[Any, ...]]
) -> dict[Place, T]:
    """Return `function` of each pair's views and arguments. A pair that can no longer be read is left out."""
    look = partial(run.workers.call, _look_in_worker, plans, function, asked)
    try:
        return with_retries(look, run.settings.resources.retry_delays_seconds) if asked else {}
    except TRANSIENT:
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
                with suppress(UnreadableError):
                    place = *plan.place, job.row
                    found[place] = function(job.target, job.golden, *asked[place])
    return found
