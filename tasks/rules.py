from collections.abc import Sequence

from tensordrift.pairing.parts import Unit
from tensordrift.pipeline import rules as library
from tensordrift.pipeline.run import Run
from tensordrift.tasks.policy import stage


@stage("parse rules")
def parse_rules(run: Run, units: Sequence[Unit]) -> list[Unit]:
    """Read the fusion, quantisation and unfused rules into one graph a model."""
    return library.parse_rules(run, units)
