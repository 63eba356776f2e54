"""The tasks of a comparison. They pass each other plans and paths into the run's scratch folder, never arrays."""

from collections.abc import Sequence
from pathlib import Path

from prefect.logging import get_run_logger

from tensordrift.pairing.parts import RankStep
from tensordrift.pipeline.convert import command as converting
from tensordrift.pipeline.run import Run
from tensordrift.pipeline.stages import collect, fusion_rules, measure
from tensordrift.pipeline.stages import discover as discovering
from tensordrift.pipeline.stages import judge as judging
from tensordrift.pipeline.stages import pair as pairing
from tensordrift.pipeline.stages import publish as publishing
from tensordrift.pipeline.stages import split as splitting
from tensordrift.reports.summary import Summary
from tensordrift.runtime.batches import Batch
from tensordrift.runtime.plans import Plan
from tensordrift.tasks.artifacts import show_summary
from tensordrift.tasks.policy import task

LATEST: list[Summary] = []  # of this process: its verdict stands even if the flow's end cannot be recorded


@task("discover", retried=True)
def discover(run: Run) -> list[RankStep]:
    """Return the steps and ranks of both dumps, paired by number."""
    return discovering.discover(run)


@task("parse rules", retried=True)
def parse_fusion_rules(run: Run, rank_steps: Sequence[RankStep]) -> list[RankStep]:
    """Return the rank-steps, each with the compiled graph that pairs its ops."""
    return fusion_rules.parse_fusion_rules(run, rank_steps)


@task("save converted")
def save_converted(run: Run, rank_steps: Sequence[RankStep]) -> None:
    """Write both sides' tensors as plain files."""
    converting.save_converted(run, rank_steps)


@task("pair", retried=True)
def pair(run: Run, rank_steps: Sequence[RankStep]) -> list[Plan]:
    """Return a plan for each rank-step: its tensors, paired from metadata alone."""
    return pairing.pair(run, rank_steps)


@task("split")
def split(run: Run, plans: Sequence[Plan]) -> list[Batch]:
    """Return the batches. Small tensors are packed together, and big ones spread over several."""
    batches, (workers, memory) = splitting.split(run, plans), (run.budget.workers, run.budget.memory >> 20)
    get_run_logger().info("%d batches for %d workers and %d MB", len(batches), workers, memory)
    return batches


@task("convert and compare", run_name="convert and compare {batch.name}", retried=True)
def convert_and_compare(run: Run, batch: Batch) -> Path:
    """Return the file of one batch's measurements, which a worker process takes."""
    return measure.measure(run, batch)


@task("merge ranks")
def merge_ranks(run: Run, plans: Sequence[Plan], measured: Sequence[Path]) -> Path:
    """Return the file of the run's tables, with all steps and ranks in one table of metrics."""
    return collect.collect(run, plans, measured)


@task("judge")
def judge(run: Run, plans: Sequence[Plan], tables: Path) -> Path:
    """Return the file of the judgement: the faults, and each row's status."""
    return judging.judge(run, plans, tables)


@task("publish")
def publish(run: Run, tables: Path, judgement: Path) -> Summary:
    """Return the summary of the run, once its tables are in the store."""
    summary = publishing.publish(run, tables, judgement)
    LATEST[:] = [summary]
    show_summary(summary)
    return summary
