"""The tasks of a comparison. They pass each other plans and paths into the run's scratch folder, never arrays."""

from collections.abc import Sequence
from pathlib import Path

from prefect.logging import get_run_logger

from tensordrift.pipeline.convert import command as converting
from tensordrift.pipeline.run import Run
from tensordrift.pipeline.stages import collect, further, fusion_rules, measure
from tensordrift.pipeline.stages import discover as discovering
from tensordrift.pipeline.stages import judge as judging
from tensordrift.pipeline.stages import pair as pairing
from tensordrift.pipeline.stages import publish as publishing
from tensordrift.pipeline.stages import recompute as recomputing
from tensordrift.pipeline.stages import split as splitting
from tensordrift.reports.summary import Summary
from tensordrift.runtime.batches import Batch
from tensordrift.runtime.plans import Plan
from tensordrift.tasks.artifacts import show_summary
from tensordrift.tasks.policy import task

discover = task("discover", retried=True)(discovering.discover)
parse_fusion_rules = task("parse rules", retried=True)(fusion_rules.parse_fusion_rules)
save_converted = task("save converted")(converting.save_converted)
pair = task("pair", retried=True)(pairing.pair)
convert_and_compare = task("convert and compare", suffix="{batch.name}", retried=True)(measure.measure)
split_ops = task("split ops")(recomputing.split_ops)
recompute = task("recompute", suffix="{batch.name}", retried=True)(recomputing.recompute)
split_further = task("split further")(further.split_further)
measure_further = task("measure further", suffix="{batch.name}", retried=True)(further.measure_further)
merge_ranks = task("merge ranks")(collect.collect)
judge = task("judge")(judging.judge)


@task("split")
def split(run: Run, plans: Sequence[Plan]) -> list[Batch]:
    """Return the batches. Small tensors are packed together, and big ones spread over several."""
    batches, (workers, memory) = splitting.split(run, plans), (run.budget.workers, run.budget.memory >> 20)
    get_run_logger().info("%d batches for %d workers and %d MB", len(batches), workers, memory)
    return batches


@task("publish")
def publish(run: Run, tables: Path, judgement: Path) -> Summary:
    """Return the summary of the run, once its tables are in the store."""
    summary = publishing.publish(run, tables, judgement)
    show_summary(summary)
    return summary
