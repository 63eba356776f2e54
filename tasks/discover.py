from tensordrift.pairing.parts import Unit
from tensordrift.pipeline import discover as library
from tensordrift.pipeline.run import Run
from tensordrift.tasks.policy import stage


@stage("discover")
def discover(run: Run) -> list[Unit]:
    """Find the steps and ranks of both dumps, and pair them by number."""
    return library.discover(run)
