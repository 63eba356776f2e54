"""Pair: in the workers, read each rank-step's metadata and pair its tensors. The result is a plan in files."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import pyarrow as pa

from tensordrift.errors import UnreadableError, WorkerLostError
from tensordrift.formats.entries import damaged_op
from tensordrift.formats.records import Part, Trace
from tensordrift.pairing import captures
from tensordrift.pairing.attributes import differing_attributes
from tensordrift.pairing.codes import with_real_weights
from tensordrift.pairing.imported import MeasuredPairs
from tensordrift.pairing.logits import Recogniser
from tensordrift.pairing.loose import settled
from tensordrift.pairing.parts import RankStep
from tensordrift.pairing.samples.pairing import SamplePairs
from tensordrift.pairing.shards import pinning
from tensordrift.pairing.traces import Paired, pair_ops, pair_traces, with_checks
from tensordrift.pairing.values import pairing as by_values
from tensordrift.pipeline.run import Run
from tensordrift.pipeline.stages.further import plan_further
from tensordrift.pipeline.stages.rank_errors import rank_jobs
from tensordrift.pipeline.stages.recompute import plan_ops
from tensordrift.pipeline.stages.repeats import repeated
from tensordrift.pipeline.stages.rows import Job, own_places, tabulate
from tensordrift.pipeline.stages.slices import Extent
from tensordrift.pipeline.stages.tokens import token_jobs
from tensordrift.pipeline.stages.updates import plan_updates
from tensordrift.runtime import scratch
from tensordrift.runtime.plans import Plan, fill
from tensordrift.runtime.retries import is_last_attempt
from tensordrift.store import arrow, folders, parquet, schema
from tensordrift.tensors.boxes import Chunks
from tensordrift.vocabulary import Side

_PINNED = (
    ("inferred", "shards", pinning.as_yaml, "Placements were inferred"),
    ("learnt", "mapping", by_values.as_yaml, "Rules for pairing were learnt from the values"),
)


class Planned(NamedTuple):
    """What metadata alone says of a rank-step."""

    tables: dict[str, pa.Table]
    notes: Sequence[str]
    problems: Sequence[str]


def pair(run: Run, rank_steps: Sequence[RankStep]) -> list[Plan]:
    """Return a plan for each rank-step. A retry keeps the finished ones; one that fails at last becomes a row."""
    last_attempt = is_last_attempt()
    places = [None if each.is_noise else each.place for each in rank_steps]
    plans = [Plan(run.scratch, number, place) for number, place in enumerate(places)]

    def attempt(plan: Plan) -> None:
        rank_step = rank_steps[plan.number]
        try:
            run.workers.call(plan_rank_step, rank_step, plan, last_attempt)
        except WorkerLostError as error:
            if not last_attempt:
                raise
            paths = " and ".join(part.path for part in (rank_step.target, rank_step.golden) if part)
            lost = damaged_op(os.path.basename(paths), f"{paths}: on every attempt to read it, {error}")
            _save(rank_step, plan, Paired([pair_ops(lost, None)], ordered=False))

    with run.progress("Pairing tensors", len(plans)) as advance:
        fill(run.workers, plans, attempt, advance)
    _pin(run, plans)
    return plans


def plan_rank_step(rank_step: RankStep, plan: Plan, last_attempt: bool) -> None:
    if found := repeated(rank_step, partial(_pair, rank_step, plan)):
        _save_rows(rank_step, plan, found.paired, found.columns, [])
        return
    target, target_absence = _read(rank_step.target, Side.TARGET, rank_step, last_attempt)
    golden, golden_absence = _read(rank_step.golden, Side.GOLDEN, rank_step, last_attempt)
    if absence := target_absence or golden_absence:  # the run cannot pass, whatever the other side holds
        paired = _pair(rank_step, plan, target, golden, is_whole=False)
        _save(replace(rank_step, reads_unpaired=False), plan, paired, absence)
        return
    target, golden = captures.made_alike(with_real_weights(target, golden), golden)
    paired = _pair(rank_step, plan, target, golden)
    # Rules and shards put the rows in an order of their own.
    _save(rank_step, plan, paired, places={} if paired.dumped else own_places(paired.ops, target, golden))


def _pair(rank_step: RankStep, plan: Plan, target: Trace, golden: Trace, is_whole: bool = True) -> Paired:
    """Return the pairs, and save the jobs of the later stages."""
    paired = (rank_step.pair if is_whole else pair_traces)(target, golden)
    paired = captures.settled(settled(paired, target, golden), target, golden)
    measures_further = rank_step.measures_further and any(t and t.view for op in paired.ops for t, _ in op.tensors)
    if measures_further:
        plan_updates(rank_step, plan, paired, target)
    if measures_further and not rank_step.is_noise:
        plan_further(plan, [*token_jobs(paired, Recogniser(rank_step.logits)), *rank_jobs(paired)])
    paired = captures.without_operands(paired)
    if rank_step.is_alone and target.gap:
        paired = replace(paired, problems=[*paired.problems, f"Some of the dump may be lost: {target.gap}."])
    if target.checks and not rank_step.is_alone:
        paired = replace(paired, ops=[with_checks(op, target.checks) for op in paired.ops])
    notes = [*target.notes, *golden.notes, *paired.notes, *differing_attributes(paired.ops)]
    if rank_step.may_hold_shards and _looks_sharded(paired):
        notes.append("Some of the target's tensors have the shapes of shards. If they are, give --shards auto.")
    if rank_step.recomputes:
        plan_ops(rank_step, plan, paired, target, golden)
    return replace(paired, notes=notes)


def _read(part: Part | None, side: Side, rank_step: RankStep, last_attempt: bool) -> tuple[Trace, str | None]:
    """Return a part's trace; and, if it is missing or damaged, why the other side's tensors have no partners."""
    if part is None:
        rank = "" if rank_step.rank is None else f", rank {rank_step.rank}"
        return Trace([], ordered=False), f"the {side} has no step {rank_step.step}{rank}"
    try:
        return part.read(), None
    except (UnreadableError, OSError) as error:
        if isinstance(error, OSError) and not last_attempt:
            raise
        cause = f"{part.path}: {error}" if isinstance(error, OSError) else str(error)
        lost = damaged_op(os.path.basename(part.path), cause)
        return Trace([lost], ordered=False), f"the {side}'s side cannot be read"


def _looks_sharded(paired: Paired) -> bool:
    shapes = {(t.shape, g.shape) for op in paired.ops for t, g in op.tensors if t and g and t.shape != g.shape}
    sizes = ((math.prod(ours), math.prod(theirs)) for ours, theirs in shapes if ours and theirs)
    return any(0 < ours < theirs and theirs % ours == 0 for ours, theirs in sizes)


def _pin(run: Run, plans: Sequence[Plan]) -> None:
    for kind, flag, as_yaml, words in _PINNED:
        if found := [scratch.load(path) for plan in plans if (path := plan.file(kind)).exists()]:
            (parquet.staged(run.scratch) / f"{flag}.yaml").write_text(as_yaml(found), "utf-8")
            pinned = f"{folders.run_location(run.request.store, run.id)}/{flag}.yaml"
            run.notes.append(f"{words}. To pin them, copy {pinned} and give it to --{flag}.")


def _save(
    rank_step: RankStep,
    plan: Plan,
    paired: Paired,
    absence: str | None = None,
    places: Mapping[str, pa.Array] | None = None,
) -> None:
    columns, jobs = tabulate(rank_step, paired.ops, paired.ordered, absence or paired.absence)
    columns |= places or {}
    if isinstance(paired, SamplePairs):
        columns["by_samples"] = pa.repeat(True, len(columns["seq"]))
    columns |= paired.metrics if isinstance(paired, MeasuredPairs) else {}
    _save_rows(rank_step, plan, paired, columns, jobs)


def _save_rows(
    rank_step: RankStep, plan: Plan, paired: Paired, columns: Mapping[str, pa.Array], jobs: list[Job]
) -> None:
    tables = {"tensors": arrow.table({name: schema.TENSORS[name] for name in columns}, columns)}
    place = {"step": rank_step.step, "rank": rank_step.rank, "model": rank_step.model}
    for name, records in paired.tables.items():
        tables[name] = arrow.from_records(schema.TABLES[name], [{**place, **record} for record in records])
    if paired.inferred:
        scratch.save(plan.file("inferred"), paired.inferred)
    if paired.learnt:
        scratch.save(plan.file("learnt"), paired.learnt)
    if isinstance(paired, SamplePairs):
        scratch.save(plan.file("samples"), (paired.tokens, paired.rows))
    sizes = [(row, target.nbytes + golden.nbytes, Chunks.of(target.shape).count) for row, target, golden in jobs]
    golden_rank = None if rank_step.whole_golden or not rank_step.golden else rank_step.golden.rank or 0
    scratch.save(plan.file("extent"), Extent(len(tables["tensors"]), golden_rank))
    plan.save(Planned(tables, paired.notes, paired.problems), jobs, sizes)
