"""Judge: find the faults in the collected table, and take a second look at the first few."""

from collections.abc import Sequence
from pathlib import Path

import pyarrow as pa

from tensordrift.diagnosis import judge as judging
from tensordrift.diagnosis.verdict.asked import Asked
from tensordrift.pipeline.run import Run
from tensordrift.pipeline.stages import second_look
from tensordrift.pipeline.stages.grids import with_grids
from tensordrift.runtime import scratch
from tensordrift.runtime.plans import Plan

_EXPLAINED = 5  # faults that get a second look


def judge(run: Run, plans: Sequence[Plan], collected: Path) -> Path:
    """Return the file of the judgement: the faults, and each row's status."""
    pa.default_memory_pool().release_unused()  # or what collecting freed would lie beside the table
    tables = scratch.load(collected)
    tensors = second_look.with_excess(run, plans, with_grids(run, plans, tables["tensors"]))
    if tensors is not tables["tensors"]:
        scratch.save(collected, tables | {"tensors": tensors})
    judgement = judging.judge(tensors, run.settings.rules, asked=Asked.of(run.request.arguments()))
    path = run.scratch / "judgement"
    for look in second_look.with_kinds, second_look.with_places:
        judgement = look(run, plans, tensors, judgement, _EXPLAINED)
    scratch.save(path, second_look.with_error_maps(run, plans, tensors, judgement))
    return path
