"""Stage 2: in the workers, read each unit's metadata and pair its tensors. The result is a plan in files."""

import math
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import pyarrow as pa

from tensordrift.errors import UnreadableError, WorkerLostError
from tensordrift.formats.entries import damaged_op
from tensordrift.formats.records import Part, Trace
from tensordrift.pairing.imported import MeasuredPairs
from tensordrift.pairing.parts import Unit
from tensordrift.pairing.shards.pinning import InferredPairs, as_yaml
from tensordrift.pairing.traces import Paired, pair_ops, pair_traces, with_checks
from tensordrift.pipeline import scratch
from tensordrift.pipeline.plans import UnitPlan, fill
from tensordrift.pipeline.rows import tabulate
from tensordrift.pipeline.run import Run
from tensordrift.store import arrow, folders, parquet, schema
from tensordrift.tensors.boxes import Chunks
from tensordrift.vocabulary import Side

_PINNED = "shards.yaml"


class Planned(NamedTuple):
    """What metadata alone says of a unit."""

    tables: dict[str, pa.Table]
    notes: Sequence[str]
    problems: Sequence[str]


def pair(run: Run, units: Sequence[Unit], last_attempt: bool) -> list[UnitPlan]:
    """Units that an earlier attempt finished are kept. On the last attempt, one that still fails becomes a row."""
    places = [None if unit.is_noise else (unit.step, unit.rank, unit.model) for unit in units]
    plans = [UnitPlan(run.scratch, number, place) for number, place in enumerate(places)]

    def attempt(plan: UnitPlan) -> None:
        unit = units[plan.number]
        try:
            run.workers.call(plan_unit, unit, plan, last_attempt)
        except WorkerLostError as error:
            if not last_attempt:
                raise
            paths = " and ".join(part.path for part in (unit.target, unit.golden) if part)
            lost = damaged_op(os.path.basename(paths), f"{paths}: on every attempt to read it, {error}")
            _save(unit, plan, Paired([pair_ops(lost, None)], ordered=False))

    fill(run.workers, plans, attempt)
    _pin(run, plans)
    return plans


def plan_unit(unit: Unit, plan: UnitPlan, last_attempt: bool) -> None:
    target, target_absence = _read(unit.target, Side.TARGET, unit, last_attempt)
    golden, golden_absence = _read(unit.golden, Side.GOLDEN, unit, last_attempt)
    absence = target_absence or golden_absence
    paired = (pair_traces if absence else unit.pair)(target, golden)
    if target.checks:
        paired = replace(paired, ops=[with_checks(op, target.checks) for op in paired.ops])
    notes = [*target.notes, *golden.notes, *paired.notes]
    if unit.target and unit.target.rank is not None and _looks_sharded(paired):
        notes.append("Some of the target's tensors have the shapes of shards. If they are, give --shards auto.")
    _save(unit, plan, replace(paired, notes=notes), absence)


def _read(part: Part | None, side: Side, unit: Unit, last_attempt: bool) -> tuple[Trace, str | None]:
    """A part's trace; and, if it is missing or damaged, why the other side's tensors have no partners."""
    if part is None:
        rank = "" if unit.rank is None else f", rank {unit.rank}"
        return Trace([], ordered=False), f"the {side} has no step {unit.step}{rank}"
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


def _pin(run: Run, plans: Sequence[UnitPlan]) -> None:
    if found := [scratch.load(path) for plan in plans if (path := plan.file("inferred")).exists()]:
        (parquet.staged(run.scratch) / _PINNED).write_text(as_yaml(found), "utf-8")
        path = folders.run_folder(run.request.store, run.id) / _PINNED
        run.notes.append(f"Placements were inferred. To pin them, copy {path} and give it to --shards.")


def _save(unit: Unit, plan: UnitPlan, paired: Paired, absence: str | None = None) -> None:
    columns, jobs = tabulate(unit, paired.ops, paired.ordered, absence or "no partner of this name")
    columns |= paired.metrics if isinstance(paired, MeasuredPairs) else {}
    tables = {"tensors": arrow.table({name: schema.TENSORS[name] for name in columns}, columns)}
    place = {"step": unit.step, "rank": unit.rank, "model": unit.model}
    for name, records in paired.tables.items():
        tables[name] = arrow.from_records(schema.TABLES[name], [{**place, **record} for record in records])
    if isinstance(paired, InferredPairs):
        scratch.save(plan.file("inferred"), paired.inferred)
    sizes = [(row, target.nbytes + golden.nbytes, Chunks.of(target.shape).count) for row, target, golden in jobs]
    plan.save(Planned(tables, paired.notes, paired.problems), jobs, sizes)
