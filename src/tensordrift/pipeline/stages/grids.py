"""Grids: workers read again the weights that are further off than rounding, to see whether they are quantised."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tensordrift import storage
from tensordrift.diagnosis.arrays import Flags, Indices
from tensordrift.diagnosis.rows import Rows
from tensordrift.errors import UnreadableError, WorkerLostError
from tensordrift.formats.order import words
from tensordrift.metrics.grids import fit
from tensordrift.ops.onnx import QUANTISER
from tensordrift.pipeline.run import Workplace
from tensordrift.pipeline.stages.recompute import of_ops
from tensordrift.pipeline.stages.rows import Job
from tensordrift.recomputing.jobs import OpJob
from tensordrift.recomputing.quantised import added_error
from tensordrift.runtime.plans import Plan
from tensordrift.runtime.retries import with_retries
from tensordrift.store import arrow, schema
from tensordrift.tensors.extents import extents

_ROUNDED = 0.75  # round-offs: one rounding gives 0.42
_PER_CALL = 1 << 25  # elements that one call of a worker is given
_PROBED = 4  # inputs: if none of them lies on a grid, the others are not read

_Found = dict[int, dict[str, Any]]  # columns, by row


def with_grids(run: Workplace, plans: Sequence[Plan], tensors: pa.Table) -> pa.Table:
    """Return the table with the grid of each quantised weight, and the SQNR of the weight and of its layer."""
    rows = Rows(tensors)
    found = _of_weights(run, plans, rows)
    for row in np.flatnonzero(rows.among("formula", QUANTISER) & (rows["local_rel_l2"] > 0)).tolist():
        found.setdefault(row, {})["sqnr_db"] = _decibels(tensors["local_rel_l2"][row].as_py())
    if not found:
        return tensors
    at = pc.index_in(pa.arange(0, len(rows)), pa.array(list(found), pa.int64()))
    names = {name for columns in found.values() for name in columns}
    values = {name: arrow.column([each.get(name) for each in found.values()], schema.TENSORS[name]) for name in names}
    return arrow.with_columns(tensors, {name: column.take(at) for name, column in values.items()})


def _of_weights(run: Workplace, plans: Sequence[Plan], rows: Rows) -> _Found:
    """Return the columns of the quantised weights, and of their ops' inputs and results."""
    if not (chosen := _may_be_quantised(rows)).any():
        return {}
    # Calls, steps and ranks repeat a weight. Its measurements tell it.
    marks = rows["rel_l2"] + 1j * rows["golden_norm"]
    firsts = np.flatnonzero(chosen)[np.sort(np.unique(marks[chosen], return_index=True)[1])]
    if not (weights := _look(run, plans, rows, firsts, _of_weight)):
        return {}
    by_mark = {marks[row]: columns for row, columns in weights.items()}
    is_weight = np.isin(marks, list(by_mark))
    found = {row: dict(by_mark[marks[row]]) for row in np.flatnonzero(is_weight).tolist()}
    inputs = _beside(rows, list(found), rows.is_input & rows.is_real & (marks.real > 0) & ~is_weight)
    if _look(run, plans, rows, inputs[:_PROBED], _of_input):
        found |= _look(run, plans, rows, inputs, _of_input)
    for row in weights:
        found[row]["sqnr_db"] = _decibels(marks[row].real)
    results = _beside(rows, [row for row in weights if rows.axes[row] > 1], rows.has("formula"))
    return found | _look(run, [plan for plan in map(of_ops, plans) if plan.is_saved], rows, results, _of_layer)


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


def _beside(rows: Rows, weights: Sequence[int], chosen: Flags) -> Indices:
    """Return the chosen rows of the weights' ops."""
    ops = np.cumsum(np.diff(rows["op_seq"], prepend=-1) != 0)
    return np.flatnonzero(chosen & np.isin(ops, ops[weights]))


def _of_weight(job: Job) -> dict[str, Any] | None:
    return found._asdict() if (found := fit(job.target, job.golden)) else None


def _of_input(job: Job) -> dict[str, Any] | None:
    found = fit(job.target, job.golden)
    return {"grid_rel_l2": found.grid_rel_l2} if found and found.grid.startswith(("int8", "float8_e4")) else None


def _of_layer(job: OpJob) -> dict[str, Any] | None:
    error = added_error(job)
    return {"sqnr_db": _decibels(error)} if error and math.isfinite(error) else None


def _decibels(error: float) -> float:
    return -20 * math.log10(error)


def _look(run: Workplace, plans: Sequence[Plan], rows: Rows, where: Indices, function: Callable[[Any], Any]) -> _Found:
    """Return the function of those rows' jobs, where it gives any. What cannot be read is held to its dtypes."""
    by_place, calls = {plan.place: plan for plan in plans}, defaultdict[Any, dict[int, int]](dict)
    keys = zip(*(rows.take(name, where) for name in ("step", "rank", "model", "seq")), strict=True)
    batches = np.cumsum(rows.size[where], dtype=float) // _PER_CALL
    for row, (*place, seq), batch in zip(where.tolist(), keys, batches, strict=True):
        if plan := by_place.get(tuple(place)):
            calls[plan, batch][seq] = row

    def call(plan: Plan, asked: Mapping[int, int]) -> _Found:
        look = partial(run.workers.call, _look_in_worker, plan, asked, function)
        with suppress(WorkerLostError):
            return with_retries(look, run.settings.resources.retry_delays_seconds)
        return {}

    with run.workers.threads() as start:
        started = [start(call, plan, asked) for (plan, _), asked in calls.items()]
        return {row: columns for future in started for row, columns in future.result().items()}


def _look_in_worker(plan: Plan, asked: Mapping[int, int], function: Callable[[Any], Any]) -> _Found:
    found, seqs = {}, plan.sizes()["row"]
    for seq, job in zip(
        seqs[np.isin(seqs, list(asked))].tolist(), storage.ahead(plan.jobs(list(asked)), extents), strict=True
    ):
        with suppress(UnreadableError):
            if columns := function(job):
                found[asked[seq]] = columns
    return found
