"""Stage 6: judge the merged table."""

from collections.abc import Sequence
from pathlib import Path

import pyarrow as pa

from tensordrift.diagnosis import judge as judging
from tensordrift.pipeline import explain, scratch
from tensordrift.pipeline.plans import UnitPlan
from tensordrift.pipeline.run import Run

_EXPLAINED = 5  # faults that get a second look


def judge(run: Run, plans: Sequence[UnitPlan], merged: Path) -> Path:
    """The file of the judgement."""
    pa.default_memory_pool().release_unused()  # or what merging freed would lie beside the table
    tables = scratch.load(merged)
    tensors = explain.with_excess(run, plans, tables["tensors"])
    if tensors is not tables["tensors"]:
        scratch.save(merged, tables | {"tensors": tensors})
    judgement = judging.judge(tensors, run.settings.rules)
    path = run.scratch / "judgement"
    scratch.save(path, explain.explain(run, plans, tensors, judgement, _EXPLAINED))
    return path
