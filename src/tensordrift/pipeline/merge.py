"""Stage 5: merge the steps and ranks into one table, with the sums of each tensor's chunks folded into its metrics."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from tensordrift.columns import among, flags, text
from tensordrift.metrics import sums
from tensordrift.metrics.derived import at_float16_limit, metric_columns
from tensordrift.metrics.extras import Found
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
        results: list[Measured] = [scratch.load(batch.file("measured")) for batch in batches]
        if resumed := sum(found.resumed for found in results):
            run.notes.append(f"{resumed:,} of {len(results):,} batches were taken from a run that was interrupted.")
        tables["tensors"] = _with_results(tables["tensors"], job_rows, results)
        compared = sum(len(unit.tables["tensors"]) for unit in planned if not unit.is_noise)
        extras = {
            job_rows[p.unit][p.job]: e for found in results for p, e in zip(found.pieces, found.extras, strict=False)
        }
        tables |= _extra_tables(tables["tensors"], {row: extras[row] for row in sorted(extras) if row < compared})
    if noise_rows := sum(len(unit.tables["tensors"]) for unit in planned if unit.is_noise):  # they come last
        rows = tables["tensors"]
        tables["tensors"] = with_noise(run, rows[:-noise_rows], rows[-noise_rows:])
    run.request.amend(tables, run.notes, run.problems)
    path = run.scratch / "merged"
    scratch.save(path, tables)
    return path


def _stacked(name: str, planned: Sequence[Planned]) -> pa.Table:
    rows = pa.concat_tables([unit.tables[name] for unit in planned if name in unit.tables], promote_options="default")
    return arrow.table(schema.TABLES[name], dict(zip(rows.column_names, rows.columns, strict=True)))


def _with_results(rows: pa.Table, job_rows: list[list[int]], results: Sequence[Measured]) -> pa.Table:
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
    is_half = pc.and_(by_values, among(rows["dtype"], "float16"))
    columns["overflow"] = pc.if_else(is_half, pa.array(at_float16_limit(merged)).take(lookup), rows["overflow"])
    return arrow.with_columns(rows, columns)


def _extra_tables(rows: pa.Table, extras: Mapping[int, Found]) -> dict[str, pa.Table]:
    """`tensors` with its KL divergences, and the table of plug-ins' metrics."""
    if not extras:
        return {}
    by_values = flags(among(rows["evidence"], Evidence.VALUES))
    extras = {row: found for row, found in extras.items() if by_values[row]}
    divergences = arrow.column([extras[row].kl if row in extras else None for row in range(len(rows))], schema.FLOAT)
    tables = {"tensors": arrow.with_columns(rows, {"kl_divergence": divergences})}
    if any(found.custom for found in extras.values()):
        keys = rows.select(["step", "rank", "model", "seq", "name"]).to_pylist()
        records = [keys[row] | custom._asdict() for row, found in extras.items() for custom in found.custom]
        tables["custom_metrics"] = arrow.from_records(schema.CUSTOM_METRICS, records)
    return tables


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
