"""The order of the stages in a comparison, a check of checkpoints and a conversion, with Prefect or without."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from tensordrift.pairing.parts import Unit
from tensordrift.paths import make_folder, output_folder
from tensordrift.pipeline import checkpoint
from tensordrift.pipeline.convert import conversion
from tensordrift.pipeline.convert import stages as writing
from tensordrift.pipeline.convert.conversion import ConvertRequest, Source
from tensordrift.pipeline.convert.stages import Destination
from tensordrift.pipeline.discover import discover
from tensordrift.pipeline.judge import judge
from tensordrift.pipeline.measure import measure, measure_all
from tensordrift.pipeline.merge import merge
from tensordrift.pipeline.pair import pair
from tensordrift.pipeline.plans import UnitPlan
from tensordrift.pipeline.publish import publish
from tensordrift.pipeline.request import Request
from tensordrift.pipeline.retries import retrying
from tensordrift.pipeline.rules import parse_rules
from tensordrift.pipeline.run import Run, open_run
from tensordrift.pipeline.split import Batch, split
from tensordrift.reports.conversion import ConversionSummary
from tensordrift.reports.progress import Advance, terminal_progress
from tensordrift.reports.summary import Summary

T = TypeVar("T")
Plans = Sequence[UnitPlan]


@dataclass(frozen=True)
class Stages:
    """The library's own functions, or a flow's tasks. Each does its own retrying."""

    flow_run_id: Callable[[], str | None]
    progress: Callable[[int], AbstractContextManager[Advance]]
    discover: Callable[[Run], list[Unit]]
    parse_rules: Callable[[Run, Sequence[Unit]], list[Unit]]
    pair: Callable[[Run, Sequence[Unit]], list[UnitPlan]]
    split: Callable[[Run, Plans], list[Batch]]
    measure: Callable[[Run, Batch], None]
    merge: Callable[[Run, Plans, Sequence[Batch]], Path]
    judge: Callable[[Run, Plans, Path], Path]
    publish: Callable[[Run, Path, Path], Summary]
    discover_checkpoints: Callable[[Run], list[Unit]]
    judge_keys: Callable[[Run, Plans, Path], tuple[Path, Path]]
    discover_sources: Callable[[Run], list[Source]]
    plan_conversion: Callable[[Run, Destination, Sequence[Source]], list[UnitPlan]]
    convert: Callable[[Run, Destination, Batch], None]
    write_manifest: Callable[[Run, Destination, Plans, Sequence[Batch]], ConversionSummary]


def _retried(stage: Callable[..., T]) -> Callable[..., T]:
    def attempts(run: Run, *arguments: Any) -> T:
        return retrying(run.settings.resources.retry_delays_seconds, stage, run, *arguments)

    return attempts


DIRECT = Stages(
    flow_run_id=lambda: None,
    progress=terminal_progress,
    discover=_retried(lambda run, _: discover(run)),
    parse_rules=_retried(lambda run, units, _: parse_rules(run, units)),
    pair=_retried(pair),
    split=split,
    measure=_retried(measure),
    merge=merge,
    judge=judge,
    publish=publish,
    discover_checkpoints=_retried(lambda run, _: checkpoint.discover(run)),
    judge_keys=checkpoint.judge,
    discover_sources=_retried(lambda run, _: conversion.discover(run)),
    plan_conversion=_retried(writing.plan),
    convert=_retried(writing.convert),
    write_manifest=writing.write_manifest,
)


def compare(request: Request, stages: Stages = DIRECT) -> Summary:
    with open_run(request) as run:
        run.flow_run_id = stages.flow_run_id()
        units = stages.discover(run)
        if request.has_rules:
            units = stages.parse_rules(run, units)
        if request.save_converted:
            saved = _convert_into(run, stages, Path(request.save_converted), conversion.sources_of(run, units))
            run.notes.append(f"Saved in {saved.out}: {saved.tally}.")
        plans, merged = _measure(run, stages, units)
        return stages.publish(run, merged, stages.judge(run, plans, merged))


def check(request: checkpoint.CheckpointRequest, stages: Stages = DIRECT) -> Summary:
    with open_run(request) as run:
        run.flow_run_id = stages.flow_run_id()
        plans, merged = _measure(run, stages, stages.discover_checkpoints(run))
        return stages.publish(run, *stages.judge_keys(run, plans, merged))


def convert(request: ConvertRequest, stages: Stages = DIRECT) -> ConversionSummary:
    make_folder(request.store)
    with open_run(request) as run:
        return _convert_into(run, stages, request.out, stages.discover_sources(run))


def write(run: Run, stages: Stages, to: Destination, sources: Sequence[Source]) -> tuple[Plans, list[Batch]]:
    """Write the sources' tensors. Files that several workers shared are not yet in place."""
    plans = stages.plan_conversion(run, to, sources)
    return plans, _in_batches(run, stages, plans, partial(stages.convert, run, to))


def _convert_into(run: Run, stages: Stages, out: Path, sources: Sequence[Source]) -> ConversionSummary:
    inputs = run.request.target, run.request.golden
    with writing.destination(run, output_folder(out, inputs), out / conversion.STATE, inputs) as to:
        return stages.write_manifest(run, to, *write(run, stages, to, sources))


def _measure(run: Run, stages: Stages, units: Sequence[Unit]) -> tuple[Plans, Path]:
    plans = stages.pair(run, units)
    return plans, stages.merge(run, plans, _in_batches(run, stages, plans, partial(stages.measure, run)))


def _in_batches(run: Run, stages: Stages, plans: Plans, work: Callable[[Batch], None]) -> list[Batch]:
    batches = stages.split(run, plans)
    with stages.progress(sum(batch.bytes for batch in batches)) as advance:
        return measure_all(run, batches, work, advance)
