from collections.abc import Sequence

from prefect.logging import get_run_logger

from tensordrift.pipeline import split as library
from tensordrift.pipeline.plans import UnitPlan
from tensordrift.pipeline.run import Run
from tensordrift.pipeline.split import Batch
from tensordrift.tasks.policy import stage


@stage("split")
def split(run: Run, plans: Sequence[UnitPlan]) -> list[Batch]:
    """Pack small tensors into batches, and spread big ones over several."""
    batches = library.split(run, plans)
    get_run_logger().info(
        "%d batches for %d workers and %d MB", len(batches), run.budget.workers, run.budget.memory >> 20
    )
    return batches
