"""The tasks that a check of checkpoints has of its own. The others are a comparison's."""

from collections.abc import Sequence
from pathlib import Path

from prefect.artifacts import create_markdown_artifact

from tensordrift.pairing.parts import RankStep
from tensordrift.pipeline import checkpoint
from tensordrift.pipeline.run import Run
from tensordrift.reports.keys import keys_as_markdown
from tensordrift.reports.summary import Summary
from tensordrift.runtime.plans import Plan
from tensordrift.tasks.artifacts import best_effort
from tensordrift.tasks.policy import task


@task("discover", retried=True)
def discover(run: Run) -> list[RankStep]:
    """Return both checkpoints as one rank-step, with the AOA file parsed."""
    return checkpoint.discover(run)


@task("judge")
def judge(run: Run, plans: Sequence[Plan], tables: Path) -> tuple[Path, Path]:
    """Return the files of the tables with a row a key, and of the judgement of each key."""
    return checkpoint.judge(run, plans, tables)


@task("report keys")
def report_keys(summary: Summary) -> None:
    """Show the report of keys in Prefect."""
    report = keys_as_markdown(summary)
    best_effort(create_markdown_artifact, report, key="tensordrift-keys", description=summary.verdict.value)
