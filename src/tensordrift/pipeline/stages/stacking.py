"""Stacking steps and ranks into one table, and turning the sums of each tensor's chunks into its metrics."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from tensordrift.columns import among, flags, text
from tensordrift.metrics import sums
from tensordrift.metrics.derived import at_float16_limit, metric_columns
from tensordrift.metrics.extras import Found
from tensordrift.pipeline.run import Workplace
from tensordrift.pipeline.stages.further import with_further
from tensordrift.pipeline.stages.noise import with_noise
from tensordrift.pipeline.stages.pair import Planned
from tensordrift.pipeline.stages.recompute import with_own_errors
from tensordrift.runtime.batches import Pieces
from tensordrift.runtime.dispatch import BatchResult
from tensordrift.runtime.plans import Plan
from tensordrift.store import arrow, schema
from tensordrift.vocabulary import Evidence, Status

Rows = NDArray[np.int64]


class Results(NamedTuple):
    measured: Sequence[BatchResult]
    recomputed: Sequence[BatchResult]
    further: Sequence[BatchResult]


def tables_of(run: Workplace, plans: Sequence[Plan], results: Results) -> dict[str, pa.Table]:
    """Return the tables of these plans, with the results of their batches in them."""
    tables, first_rows = _stacked(run, plans)
    end = len(tables["tensors"])
    compared = next((first_rows[plan.number] for plan in plans if not plan.place), end)  # a noise run's rows come last
    if results.measured:
        job_rows = [np.zeros(0, np.int64)] * (max(first_rows) + 1)
        for plan in plans:
            job_rows[plan.number] = plan.sizes()["row"] + first_rows[plan.number]
        tables |= _with_results(tables["tensors"], job_rows, results.measured, compared)
    if results.recomputed:
        tables["tensors"] = with_own_errors(run, tables["tensors"], first_rows, results.recomputed)
    if results.further:
        tables |= with_further(run, tables["tensors"], first_rows, results.further)
    if compared < end:
        tables["tensors"] = with_noise(run, tables["tensors"][:compared], tables["tensors"][compared:])
    return tables


def _stacked(run: Workplace, plans: Sequence[Plan]) -> tuple[dict[str, pa.Table], dict[int, int]]:
    """Return the plans' tables stacked, and by each plan's number the row of `tensors` at which it begins."""
    stacks, first_rows, end = defaultdict[str, arrow.Stack](arrow.Stack), {}, 0
    for plan in plans:
        planned: Planned = plan.rows()
        run.notes += planned.notes
        run.problems += planned.problems
        first_rows[plan.number], end = end, end + len(planned.tables["tensors"])
        for name, rows in planned.tables.items():
            stacks[name].add(rows)
    return {name: arrow.completed(schema.TABLES[name], stack.whole()) for name, stack in stacks.items()}, first_rows


def _with_results(
    rows: pa.Table, job_rows: Sequence[Rows], results: Sequence[BatchResult], compared: int
) -> dict[str, pa.Table]:
    """Return the tables with the batches' results in them. `job_rows` gives, for each plan, the row of each job."""
    failures = {int(job_rows[plan][job]): why for found in results for (plan, job), why in found.failures.items()}
    pieces, first_jobs = np.concatenate([found.pieces for found in results]), np.cumsum([0, *map(len, job_rows)])
    owners = np.concatenate(job_rows)[first_jobs[pieces["plan"]] + pieces["job"]]
    measured, totals = _fold(pieces, owners, np.concatenate([found.sums for found in results]), list(failures))
    assert len(measured) + len(failures) == first_jobs[-1], "a tensor was neither measured nor reported"
    rows = _with_failures(_with_metrics(rows, measured, totals), failures)
    extras = dict(zip(owners.tolist(), (each for found in results for each in found.extras), strict=False))
    return {"tensors": rows} | _extra_tables(rows, {row: extras[row] for row in sorted(extras) if row < compared})


def _fold(pieces: Pieces, owners: Rows, chunks: sums.Sums, failed: Sequence[int]) -> tuple[Rows, sums.Sums]:
    """Return the measured rows and the sums of each. Chunks combine in their order, whichever worker had them."""
    counts = pieces["stop"] - pieces["start"]
    owners = np.repeat(owners, counts)
    order = np.lexsort((np.repeat(pieces["start"], counts), owners))
    order = order[~np.isin(owners[order], failed)]
    measured, starts = np.unique(owners[order], return_index=True)
    return measured, sums.combine(chunks[order], starts)


def _with_metrics(rows: pa.Table, measured: Rows, totals: sums.Sums) -> pa.Table:
    """Return the rows with their metrics. One not compared by values takes only the statistics that its dump lacks."""
    position = np.full(len(rows), -1)
    position[measured] = np.arange(len(measured))
    lookup = pa.array(position, mask=position < 0)
    by_values = among(rows["evidence"], Evidence.VALUES)
    shapes = {"target": "shape", "golden": "golden_shape"}
    lacks = {side: pc.and_(rows[f"{side}_max"].is_null(), rows[shape].is_valid()) for side, shape in shapes.items()}
    columns = {}
    for name, (values, defined) in metric_columns(totals).items():
        side = name.partition("_")[0]
        wanted = pc.or_(by_values, lacks[side]) if side in lacks else by_values
        columns[name] = pc.if_else(wanted, pa.array(values, mask=~defined).take(lookup), rows[name])
    is_half = pc.and_(by_values, among(rows["dtype"], "float16"))
    columns["overflow"] = pc.if_else(is_half, pa.array(at_float16_limit(totals)).take(lookup), rows["overflow"])
    return arrow.with_columns(rows, columns)


def _extra_tables(rows: pa.Table, extras: Mapping[int, Found]) -> dict[str, pa.Table]:
    """Return `tensors` with its KL divergences, and the table of plug-ins' metrics."""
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
