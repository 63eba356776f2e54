from collections.abc import Sequence

from prefect.artifacts import create_table_artifact

from tensordrift.pipeline.convert import conversion, stages
from tensordrift.pipeline.convert.conversion import Source
from tensordrift.pipeline.convert.stages import Destination
from tensordrift.pipeline.plans import UnitPlan
from tensordrift.pipeline.run import Run
from tensordrift.pipeline.split import Batch
from tensordrift.reports.conversion import ConversionSummary
from tensordrift.tasks.policy import is_last_attempt, stage
from tensordrift.tasks.progress import best_effort


@stage("discover")
def discover(run: Run) -> list[Source]:
    """Find the steps and ranks of the dump."""
    return conversion.discover(run)


@stage("plan conversion")
def plan(run: Run, to: Destination, sources: Sequence[Source]) -> list[UnitPlan]:
    """List the tensors, and find those that an earlier run converted."""
    return stages.plan(run, to, sources, is_last_attempt())


@stage("convert", run_name="convert {batch.name}")
def convert(run: Run, to: Destination, batch: Batch) -> None:
    """Write one batch in a worker process."""
    stages.convert(run, to, batch, is_last_attempt())


@stage("write manifest")
def write_manifest(run: Run, to: Destination, plans: Sequence[UnitPlan], batches: Sequence[Batch]) -> ConversionSummary:
    """Put the big files in place, and list what became of every tensor."""
    summary = stages.write_manifest(run, to, plans, batches)
    best_effort(create_table_artifact, [summary.counts], key="tensordrift-converted", description="Tensors")
    return summary
