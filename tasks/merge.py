from collections.abc import Sequence
from pathlib import Path

from tensordrift.pipeline import merge as library
from tensordrift.pipeline.plans import UnitPlan
from tensordrift.pipeline.run import Run
from tensordrift.pipeline.split import Batch
from tensordrift.tasks.policy import stage


@stage("merge ranks")
def merge_ranks(run: Run, plans: Sequence[UnitPlan], batches: Sequence[Batch]) -> Path:
    """Put all steps and ranks into one table of metrics."""
    return library.merge(run, plans, batches)
