from collections.abc import Sequence
from pathlib import Path

from prefect.artifacts import create_markdown_artifact

from tensordrift.pairing.parts import Unit
from tensordrift.pipeline import checkpoint as library
from tensordrift.pipeline.plans import UnitPlan
from tensordrift.pipeline.run import Run
from tensordrift.reports.keys import keys_as_markdown
from tensordrift.reports.summary import Summary
from tensordrift.tasks.policy import stage
from tensordrift.tasks.progress import best_effort


@stage("discover")
def discover(run: Run) -> list[Unit]:
    """Tell the format of both checkpoints, and parse the AOA file."""
    return library.discover(run)


@stage("judge")
def judge(run: Run, plans: Sequence[UnitPlan], merged: Path) -> tuple[Path, Path]:
    """Give every key its status, and say how the differing ones differ."""
    return library.judge(run, plans, merged)


@stage("report keys")
def report_keys(summary: Summary) -> None:
    """Show the report of keys in Prefect."""
    best_effort(
        create_markdown_artifact, keys_as_markdown(summary), key="tensordrift-keys", description=summary.verdict.value
    )
