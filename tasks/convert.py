"""The tasks of a conversion."""

from collections.abc import Sequence
from pathlib import Path

from prefect.artifacts import create_table_artifact

from tensordrift.pipeline.convert import sources as finding
from tensordrift.pipeline.convert import stages
from tensordrift.pipeline.convert.sources import Source
from tensordrift.pipeline.convert.stages import Destination
from tensordrift.pipeline.run import Run
from tensordrift.reports.conversion import ConversionSummary
from tensordrift.runtime.batches import Batch
from tensordrift.runtime.plans import Plan
from tensordrift.tasks.artifacts import best_effort
from tensordrift.tasks.policy import task


@task("discover", retried=True)
def discover(run: Run) -> list[Source]:
    """Return the steps and ranks of the dump."""
    return finding.discover(run)


@task("plan conversion", retried=True)
def plan_conversion(run: Run, sources: Sequence[Source], to: Destination) -> list[Plan]:
    """Return a plan for each source: its tensors, less those that an earlier run converted."""
    return stages.plan_conversion(run, sources, to)


@task("convert", run_name="convert {batch.name}", retried=True)
def convert_batch(run: Run, batch: Batch, to: Destination) -> Path:
    """Return the file that says what a worker process wrote of one batch."""
    return stages.convert(run, batch, to)


@task("write manifest")
def write_manifest(run: Run, plans: Sequence[Plan], written: Sequence[Path], to: Destination) -> ConversionSummary:
    """Return the summary, once the big files are in place and the manifest lists every tensor."""
    summary = stages.write_manifest(run, plans, written, to)
    best_effort(create_table_artifact, [summary.counts], key="tensordrift-converted", description="Tensors")
    return summary
