"""Stage 5: merge the steps and ranks into one table, with the sums of each tensor's chunks folded into its metrics."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from tensordrift.columns import among, text
from tensordrift.metrics import sums
from tensordrift.metrics.derived import metric_columns
from tensordrift.pipeline import scratch
from tensordrift.pipeline.measure import Measured
from tensordrift.pipeline.noise import with_noise
from tensordrift.pipeline.pair import Planned, UnitPlan
from tensordrift.pipeline.run import Run
from tensordrift.pipeline.split import Batch, Piece
from tensordrift.store import arrow, schema
from tensordrift.vocabulary import Evidence, Status

Rows = NDArray[np.int64]


def merge(run: Run, plans: Sequence[UnitPlan], batches: Sequence[Batch]) -> Path:
    """The file of the run's tables, by name. `tensors` is complete but for the statuses that judging gives."""
    planned: list[Planned] = [scratch.load(plan.rows) for plan in plans]
    run.notes += [note for unit in planned for note in unit.notes]
    run.problems += [problem for unit in planned for problem in unit.problems]
    tables = {name: _stacked(name, planned) for name in {name for unit in planned for name in unit.tables}}
    if batches:
        first_rows = np.cumsum([0, *(len(unit.tables["tensors"]) for unit in planned)])
        job_rows = [(scratch.load(plan.sizes)["row"] + first_rows[plan.number]).tolist() for plan in plans]
        tables["tensors"] = _with_results(tables["tensors"], job_rows, batches)
    if noise_rows := sum(len(unit.tables["tensors"]) for unit in planned if unit.is_noise):  # they come last
        rows = tables["tensors"]
        tables["tensors"] = with_noise(run, rows[:-noise_rows], rows[-noise_rows:])
    path = run.scratch / "merged"
    scratch.save(path, tables)
    return path


def _stacked(name: str, planned: Sequence[Planned]) -> pa.Table:
    rows = pa.concat_tables([unit.tables[name] for unit in planned if name in unit.tables], promote_options="default")
    return arrow.table(schema.TABLES[name], dict(zip(rows.column_names, rows.columns, strict=True)))


def _with_results(rows: pa.Table, job_rows: list[list[int]], batches: Sequence[Batch]) -> pa.Table:
    results: list[Measured] = [scratch.load(batch.file("measured")) for batch in batches]
    failures = {job_rows[piece.unit][piece.job]: reason for found in results for piece, reason in found.failures}
    measured, merged = _fold(results, job_rows, failures)
    assert len(measured) + len(failures) == sum(map(len, job_rows)), "a tensor was neither measured nor reported"
    return _with_failures(_with_metrics(rows, measured, merged), failures)


def _fold(results: Sequence[Measured], job_rows: list[list[int]], failures: dict[int, str]) -> tuple[Rows, sums.Sums]:
    """The measured rows and a record for each. Chunks merge in their own order, whichever worker had them."""
    pieces: list[Piece] = [piece for found in results for piece in found.pieces]
    counts = [piece.stop - piece.start for piece in pieces]
    owners = np.repeat(np.array([job_rows[piece.unit][piece.job] for piece in pieces], np.int64), counts)
    order = np.lexsort((np.repeat([piece.start for piece in pieces], counts), owners))
    order = order[~np.isin(owners[order], list(failures))]
    measured, starts = np.unique(owners[order], return_index=True)
    return measured, sums.merge(np.concatenate([found.sums for found in results])[order], starts)


def _with_metrics(rows: pa.Table, measured: Rows, merged: sums.Sums) -> pa.Table:
    """Rows of values take every metric. A row of statistics takes only the per-side ones that its dump lacks."""
    position = np.full(len(rows), -1)
    position[measured] = np.arange(len(measured))
    lookup = pa.array(position, mask=position < 0)
    by_values = among(rows["evidence"], Evidence.VALUES)
    lacks = {side: pc.is_null(rows[f"{side}_max"]) for side in ("target", "golden")}
    columns = {}
    for name, (values, defined) in metric_columns(merged).items():
        side = name.partition("_")[0]
        wanted = pc.or_(by_values, lacks[side]) if side in lacks else by_values
        columns[name] = pc.if_else(wanted, pa.array(values, mask=~defined).take(lookup), rows[name])
    return arrow.with_columns(rows, columns)


def _with_failures(rows: pa.Table, failures: dict[int, str]) -> pa.Table:
    if not failures:
        return rows
    reasons = arrow.column([failures.get(row) for row in range(len(rows))], schema.TEXT)
    failed = reasons.is_valid()
    columns = {
        "status": pc.if_else(failed, text(Status.UNREADABLE), rows["status"]),
        "evidence": pc.if_else(failed, text(None), rows["evidence"]),
        "reason": pc.coalesce(reasons, rows["reason"]),
    }
    return arrow.with_columns(rows, columns)
