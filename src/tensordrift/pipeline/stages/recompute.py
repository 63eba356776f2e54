"""Recompute: workers compute each op again from the target's own inputs, which gives the op's own error."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from tensordrift.columns import among, text
from tensordrift.formats.records import Trace
from tensordrift.pairing.parts import RankStep
from tensordrift.pairing.shards.gathering import Ranks
from tensordrift.pairing.traces import Dumped, Paired
from tensordrift.pipeline.run import Run, Workplace
from tensordrift.recomputing.collectives import Share, collective_jobs, shares
from tensordrift.recomputing.jobs import OpJob, op_jobs
from tensordrift.recomputing.own_error import OwnError, own_error
from tensordrift.runtime import scratch
from tensordrift.runtime.batches import Batch, make_batches
from tensordrift.runtime.dispatch import BatchResult, JobKey, work_through
from tensordrift.runtime.plans import Plan
from tensordrift.runtime.resume import Kept
from tensordrift.runtime.retries import is_last_attempt
from tensordrift.stamps import Stamp, stamp
from tensordrift.store import arrow, schema
from tensordrift.vocabulary import Evidence, Status

_FOLDER = "ops"
_SETTING_UP = 1 << 20  # trying formulas takes about as long as reading this many bytes


def plan_ops(rank_step: RankStep, plan: Plan, paired: Paired, target: Trace, golden: Trace) -> None:
    """Save a rank-step's jobs for recomputing, and its shares in sums over ranks."""
    dumped = paired.dumped or (Dumped(target.ops), Dumped(golden.ops))
    if jobs := list(op_jobs(plan.number, paired.ops, *dumped)):
        _save(of_ops(plan), jobs)
    if rank_step.is_noise:
        return
    traces = target.traces if isinstance(target, Ranks) else {rank_step.rank or 0: target}
    found = shares(plan.number, (rank_step.step, rank_step.model), paired.ops, traces)
    scratch.save(plan.file("shares"), (list(traces) if rank_step.target else [], found))


def op_plans(run: Run, plans: Sequence[Plan]) -> list[Plan]:
    """Return the plans for recomputing: those of the rank-steps that have any, and one for the sums over ranks."""
    ranks, found = set[int](), list[Share]()
    for path in filter(Path.exists, (plan.file("shares") for plan in plans)):
        own, more = scratch.load(path)
        ranks.update(own)
        found += more
    is_all = not run.request.ranks and ranks == {*range(len(ranks))}
    of_sums = of_ops(Plan(run.scratch, len(plans)))
    if jobs := list(collective_jobs(found, sorted(ranks) if is_all else None)):
        _save(of_sums, jobs)
    return [plan for plan in (*map(of_ops, plans), of_sums) if plan.is_saved]


def split_ops(run: Run, plans: Sequence[Plan]) -> list[Batch]:
    """Return the batches of ops to recompute. An op stays whole, and its worker reads it a block at a time."""
    return make_batches(op_plans(run, plans), run.budget, may_cut=False, opening=_SETTING_UP)


def recompute(run: Run, batch: Batch) -> Path:
    """Return the file of one batch's own errors, which a worker process measures."""
    return run.workers.call(
        _recompute_in_worker, batch, is_last_attempt(), None if run.request.plugins else run.unfinished
    )


def with_own_errors(
    run: Workplace, rows: pa.Table, first_rows: Mapping[int, int], results: Sequence[BatchResult]
) -> pa.Table:
    """Return the rows with their own errors. `first_rows` gives the row at which each plan begins."""
    # A file that is compared too has an unreadable row. One that only the target has was read only here.
    reported = set(rows["reason"].filter(among(rows["status"], Status.UNREADABLE)).to_pylist())
    if not reported and (failures := [why for found in results for why in found.failures.values()]):
        run.problems.append(f"{len(failures):,} results could not be recomputed: {min(failures)}")
    found = [(first_rows[plan] + row, own) for each in results for (plan, row), own in each.extras]
    # The groups of a sharded run share one row, which takes the worst.
    found.sort(key=lambda each: (each[0], each[1].local_rel_l2 / (each[1].local_rounding or 1), each[1].local_rank))
    if not (by_row := dict(found)):
        return rows
    at = pc.index_in(pa.arange(0, len(rows)), pa.array(list(by_row), pa.int64()))
    fields = zip(OwnError._fields, zip(*by_row.values(), strict=True), strict=True)
    columns = {name: arrow.column(values, schema.TENSORS[name]).take(at) for name, values in fields}
    is_alone = pc.and_(at.is_valid(), among(rows["status"], Status.ONLY_TARGET, Status.SKIPPED))
    evidence = pc.if_else(is_alone, text(Evidence.FORMULA), rows["evidence"])
    return arrow.with_columns(rows, columns | {"evidence": evidence})


def _recompute_in_worker(batch: Batch, last_attempt: bool, keep_in: Path | None) -> Path:
    kept = keep_in and Kept.of(keep_in, batch)
    if kept and (earlier := kept.load()) is not None:
        extras = [(place, OwnError(*own)) for place, own in json.loads(earlier)]
        return BatchResult(batch.pieces(), {}, extras=extras, resumed=True).save(batch)
    found, stamps = [], dict[str, Stamp | None]()

    def measure(job: OpJob, _key: JobKey, _chunks: range) -> None:
        stamps.update({path: stamp(path) for view in job.views for path in view.paths() if path not in stamps})
        if own := own_error(job):
            found.append((job.place, own))

    done = work_through(batch, last_attempt, measure)
    if kept and not done.failures:
        kept.save(stamps, json.dumps(found).encode())
    return done._replace(extras=found).save(batch)


def of_ops(plan: Plan) -> Plan:
    """Return the plan for recomputing a rank-step's ops."""
    return Plan(plan.folder / _FOLDER, plan.number, plan.place)


def _save(plan: Plan, jobs: Sequence[OpJob]) -> None:
    plan.folder.mkdir(exist_ok=True)
    plan.save(None, jobs, [(job.place[1], job.bytes, 1) for job in jobs])
