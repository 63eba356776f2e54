"""The tasks of a conversion."""

from collections.abc import Sequence
from pathlib import Path

from prefect.artifacts import create_table_artifact

from tensordrift.pipeline.convert import sources, stages
from tensordrift.pipeline.convert.stages import Destination
from tensordrift.pipeline.run import Run
from tensordrift.reports.conversion import ConversionSummary
from tensordrift.runtime.plans import Plan
from tensordrift.tasks.artifacts import best_effort
from tensordrift.tasks.policy import task

discover = task("discover", retried=True)(sources.discover)
plan_conversion = task("plan conversion", retried=True)(stages.plan_conversion)
convert_batch = task("convert", suffix="{batch.name}", retried=True)(stages.convert)


@task("write manifest")
def write_manifest(run: Run, plans: Sequence[Plan], written: Sequence[Path], to: Destination) -> ConversionSummary:
    """Return the summary, once the big files are in place and the manifest lists every tensor."""
    summary = stages.write_manifest(run, plans, written, to)
    best_effort(create_table_artifact, [summary.counts], key="tensordrift-converted", description="Tensors")
    return summary
