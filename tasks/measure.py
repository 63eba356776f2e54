from tensordrift.pipeline import measure as library
from tensordrift.pipeline.run import Run
from tensordrift.pipeline.split import Batch
from tensordrift.tasks.policy import is_last_attempt, stage


@stage("convert and compare", run_name="convert and compare {batch.name}")
def convert_and_compare(run: Run, batch: Batch) -> None:
    """Measure one batch in a worker process."""
    library.measure(run, batch, is_last_attempt())
