from collections.abc import Sequence

from tensordrift.pairing.parts import Unit
from tensordrift.pipeline import pair as library
from tensordrift.pipeline.plans import UnitPlan
from tensordrift.pipeline.run import Run
from tensordrift.tasks.policy import is_last_attempt, stage


@stage("pair")
def pair(run: Run, units: Sequence[Unit]) -> list[UnitPlan]:
    """Read the metadata of each step and rank, and pair its tensors."""
    return library.pair(run, units, is_last_attempt())
