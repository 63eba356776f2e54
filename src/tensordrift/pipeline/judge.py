"""Stage 6: judge the merged table."""

from collections.abc import Sequence
from pathlib import Path

from tensordrift.diagnosis import judge as judging
from tensordrift.pipeline import scratch
from tensordrift.pipeline.pair import UnitPlan
from tensordrift.pipeline.run import Run


def judge(run: Run, plans: Sequence[UnitPlan], merged: Path) -> Path:
    """The file of the judgement."""
    path = run.scratch / "judgement"
    scratch.save(path, judging.judge(scratch.load(merged)["tensors"], run.settings.rules))
    return path
