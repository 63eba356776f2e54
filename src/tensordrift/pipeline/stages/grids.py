"""Grids: workers read again the weights that are further off than rounding, to see whether they are quantised."""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tensordrift.diagnosis.arrays import Flags, Indices
from tensordrift.diagnosis.rows import Rows
from tensordrift.errors import UnreadableError, WorkerLostError
from tensordrift.formats.order import words
from tensordrift.metrics.grids.fitting import Fit, fit
from tensordrift.pipeline.run import Run
from tensordrift.pipeline.stages.recompute import of_ops
from tensordrift.recomputing.quantised import added_error
from tensordrift.runtime.plans import Plan
from tensordrift.store import arrow, schema

_ROUNDED = 0.75  # round-offs: one rounding gives 0.42
_PER_CALL = 1 << 25  # elements that one call of a worker is given

_Asked = tuple[int, int | None]  # in its plan: a weight's row, and that of its op's result


def with_grids(run: Run, plans: Sequence[Plan], tensors: pa.Table) -> pa.Table:
    """Return the table with the grid of each quantised weight, and the SQNR of the weight and of its layer."""
    rows = Rows(tensors)
    if not (chosen := _may_be_quantised(rows)).any():
        return tensors
    # Calls, steps and ranks repeat a weight. Its measurements tell it.
    marks = rows["rel_l2"] + 1j * rows["golden_norm"]
    where = np.flatnonzero(chosen)[np.sort(np.unique(marks[chosen], return_index=True)[1])]
    places = list(zip(*(rows.take(name, where) for name in ("step", "rank", "model")), strict=True))
    seq, by_place, results = rows["seq"].astype(int), {plan.place: plan for plan in plans}, _results(rows, where)
    calls: dict[tuple[Any, int], list[int]] = {}
    for at, batch in enumerate(np.cumsum(rows.size[where], dtype=float) // _PER_CALL):
        calls.setdefault((places[at], batch), []).append(at)

    def look(place: Any, own: list[int]) -> list[tuple[Fit | None, float | None]]:
        asked = [(int(seq[where[at]]), None if results[at] < 0 else int(seq[results[at]])) for at in own]
        with suppress(WorkerLostError):  # the weights are then held to their dtypes, and fail
            return run.workers.call(_look_in_worker, by_place[place], asked)
        return [(None, None)] * len(own)

    with run.workers.threads() as start:
        started = [(own, start(look, place, own)) for (place, _), own in calls.items()]
        found = {at: each for own, future in started for at, each in zip(own, future.result(), strict=True)}
    fits = {marks[where[at]]: own for at, (own, _) in found.items() if own}
    if not fits:
        return tensors
    on_grid = np.flatnonzero(np.isin(marks, list(fits)))
    at = pc.index_in(pa.arange(0, len(rows)), pa.array(on_grid))
    fields = zip(Fit._fields, zip(*map(fits.get, marks[on_grid]), strict=True), strict=True)
    columns = {name: arrow.column(values, schema.TENSORS[name]).take(at) for name, values in fields}
    errors = {int(where[at]): rows["rel_l2"][where[at]] for at, (own, _) in found.items() if own}
    errors |= {int(results[at]): added for at, (_, added) in found.items() if added}
    decibels = np.full(len(rows), np.nan)
    decibels[list(errors)] = -20 * np.log10(list(errors.values()))
    return arrow.with_columns(tensors, columns | {"sqnr_db": pa.array(decibels, mask=np.isnan(decibels))})


def _may_be_quantised(rows: Rows) -> Flags:
    """Return the first step's weights that are further off than rounding. In a later one, training has moved them."""
    is_off: Flags = rows.is_real & (rows["rel_l2"] > _ROUNDED * rows.round_off()) & ~rows.is_backward
    if not is_off.any():
        return is_off
    is_off &= rows["step"] == rows["step"].min()
    # A dump of APIs has its weights among the inputs, and loose files tell them by their names.
    factors = is_off & rows.is_api & rows.is_product & rows.is_input & (rows.axes == 2) & ~rows.is_trained
    loose = is_off & rows.is_loose & ~rows.is_ordered & (rows.axes > 1)
    names = rows.take("name", np.flatnonzero(loose))
    loose[loose] = [words.content(words.spelled(name)) is words.Content.STATE for name in names]
    found: Flags = (is_off & rows.is_parameter) | loose | (factors & ~rows.named(factors, r"input\.0$"))
    return found


def _results(rows: Rows, weights: Indices) -> Indices:
    """Return the recomputed result of each weight's op, or -1."""
    ops, results = rows["op_seq"], np.append(np.flatnonzero(rows.has("formula")), -1)
    following = results[np.searchsorted(results[:-1], weights)]
    return np.where((ops[following] == ops[weights]) & (rows.axes[weights] > 1), following, -1)


def _look_in_worker(plan: Plan, asked: Sequence[_Asked]) -> list[tuple[Fit | None, float | None]]:
    weights = {job.row: job for job in plan.jobs([weight for weight, _ in asked])}
    results = [result for _, result in asked if result is not None]
    ops = {job.place[1]: job for job in of_ops(plan).jobs(results)} if results and of_ops(plan).is_saved else {}
    found: list[tuple[Fit | None, float | None]] = []
    for weight, result in asked:
        own = added = None
        with suppress(UnreadableError, OSError):
            own = fit(weights[weight].target, weights[weight].golden) if weight in weights else None
            added = added_error(ops[result]) if own and result in ops else None
        found.append((own, added if added and math.isfinite(added) else None))
    return found
