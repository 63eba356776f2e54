from collections.abc import Sequence
from pathlib import Path

from tensordrift.pipeline import judge as library
from tensordrift.pipeline.plans import UnitPlan
from tensordrift.pipeline.run import Run
from tensordrift.tasks.policy import stage


@stage("judge")
def judge(run: Run, plans: Sequence[UnitPlan], merged: Path) -> Path:
    """Give every row its status, and find the faults."""
    return library.judge(run, plans, merged)
