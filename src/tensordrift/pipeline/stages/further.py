"""Further measures, in the workers, of the few rows that have them: updates, logits, and each rank's part."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from operator import itemgetter
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tensordrift.columns import among
from tensordrift.pipeline.run import Run, Workplace
from tensordrift.pipeline.stages.updates import update_jobs
from tensordrift.runtime import scratch
from tensordrift.runtime.batches import Batch, make_batches
from tensordrift.runtime.dispatch import BatchResult, JobKey, work_through
from tensordrift.runtime.plans import Plan
from tensordrift.runtime.retries import is_last_attempt
from tensordrift.store import arrow, schema
from tensordrift.vocabulary import Status

_FOLDER = "further"


class Job(Protocol):
    @property
    def row(self) -> int: ...

    @property
    def bytes(self) -> int: ...

    def measure(self) -> Mapping[str, Any]:
        """Return columns of its row; and under the name of another table, that table's columns."""


def plan_further(plan: Plan, jobs: Sequence[Job]) -> None:
    if jobs:
        scratch.save(plan.file("further"), jobs)


def split_further(run: Run, plans: Sequence[Plan]) -> list[Batch]:
    """Return the batches of further measures."""
    own_plans = []
    for plan, of_updates in update_jobs(plans):
        others: Sequence[Job] = scratch.load(plan.file("further")) if plan.file("further").exists() else []
        if jobs := sorted([*of_updates, *others], key=lambda job: job.row):
            own_plans.append(Plan(plan.folder / _FOLDER, plan.number, plan.place))
            own_plans[-1].folder.mkdir(exist_ok=True)
            own_plans[-1].save(None, jobs, [(job.row, job.bytes, 1) for job in jobs])
    return make_batches(own_plans, run.budget, may_cut=False)


def measure_further(run: Run, batch: Batch) -> Path:
    """Return the file of one batch's measurements, which a worker process takes."""
    return run.workers.call(_measure_in_worker, batch, is_last_attempt())


def with_further(
    run: Workplace, rows: pa.Table, first_rows: Mapping[int, int], results: Sequence[BatchResult]
) -> dict[str, pa.Table]:
    """Return `tensors` with the measurements, and their other tables. `first_rows` has each plan's first row."""
    failures = [why for found in results for why in found.failures.values()]
    if failures and not pc.any(among(rows["status"], Status.UNREADABLE)).as_py():
        run.problems.append(f"{len(failures):,} updates or logits could not be measured: {min(failures)}")
    found: dict[int, dict[str, Any]] = defaultdict(dict)
    for (plan, row), columns in sorted((each for result in results for each in result.extras), key=itemgetter(0)):
        found[first_rows[plan] + row] |= columns
    at = pc.index_in(pa.arange(0, len(rows)), pa.array(list(found), pa.int64()))
    names = {name for columns in found.values() for name in columns}
    own = {
        name: arrow.column([each.get(name) for each in found.values()], schema.TENSORS[name])
        for name in names - {*schema.TABLES}
    }
    rows = arrow.with_columns(rows, {name: pc.coalesce(column.take(at), rows[name]) for name, column in own.items()})
    return {"tensors": rows} | {name: _table(name, rows, found) for name in sorted(names & {*schema.TABLES})}


def _table(name: str, rows: pa.Table, found: Mapping[int, Mapping[str, Any]]) -> pa.Table:
    """Return another table, whose rows have the keys of their tensors where they give none of their own."""
    parts = {row: pa.table(columns[name]) for row, columns in found.items() if name in columns}
    table = pa.concat_tables(parts.values())
    owners = pa.array(np.repeat(list(parts), [len(part) for part in parts.values()]))
    keys = {key: rows[key].take(owners) for key in ("step", "rank", "model", "seq", "name")}
    return arrow.table(schema.TABLES[name], keys | dict(zip(table.column_names, table.columns, strict=True)))


def _measure_in_worker(batch: Batch, last_attempt: bool) -> Path:
    found = []

    def measure(job: Job, key: JobKey, _chunks: range) -> None:
        found.append(((key[0], job.row), job.measure()))

    return work_through(batch, last_attempt, measure)._replace(extras=found).save(batch)
