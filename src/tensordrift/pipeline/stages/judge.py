"""Judge: find the faults in the collected table, and take a second look at the first few."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from tensordrift.diagnosis import judge as judging
from tensordrift.diagnosis import whole
from tensordrift.diagnosis.faults import Judgement
from tensordrift.diagnosis.joining import joined
from tensordrift.diagnosis.verdict.asked import Asked
from tensordrift.pipeline.run import Run, Workplace
from tensordrift.pipeline.stages import second_look
from tensordrift.pipeline.stages.grids import with_grids
from tensordrift.pipeline.stages.slices import RankSlice, Sliced, in_workers
from tensordrift.runtime import scratch
from tensordrift.runtime.plans import Plan
from tensordrift.settings import Rules
from tensordrift.store import arrow, schema

_EXPLAINED = 5  # faults that get a second look


def judge(run: Run, plans: Sequence[Plan], collected: Path) -> Path:
    """Return the file of the judgement: the faults, and each row's status. A slice keeps its own statuses."""
    pa.default_memory_pool().release_unused()  # or what collecting freed would lie beside the table
    tables, asked = scratch.load(collected), Asked.of(run.request.arguments())
    if isinstance(tables, Sliced):
        judgement = of_slices(run, tables.slices, asked)
        tensors = _around_first_faults(tables.slices, judgement)
    else:
        tensors = second_look.with_excess(run, plans, with_grids(run, plans, tables["tensors"]))
        if tensors is not tables["tensors"]:
            scratch.save(collected, tables | {"tensors": tensors})
        judgement = judging.judge(tensors, run.settings.rules, asked=asked)
    for look in (second_look.with_kinds, second_look.with_places) if judgement.faults else ():
        judgement = look(run, plans, tensors, judgement, _EXPLAINED)
    scratch.save(path := run.scratch / "judgement", second_look.with_error_maps(run, plans, tensors, judgement))
    return path


def of_slices(run: Workplace, slices: Sequence[RankSlice], asked: Asked) -> Judgement:
    """Return the judgement of the run. Workers judge its slices, and again those that were misled about the others."""
    passes = count(1)

    def judge_some(due: dict[int, whole.Answers | None]) -> list[whole.Questions]:
        arguments = [(slices[at], run.settings.rules, asked, due[at]) for at in due]
        return in_workers(run, f"Judging, pass {next(passes)}", _judge_slice, arguments)

    if not whole.settle(len(slices), judge_some):
        run.problems.append(
            "The ranks' errors did not settle when they were judged in slices. Compare fewer, with --rank."
        )
    return joined([scratch.load(each.folder / "judgement") for each in slices], [each.ranks for each in slices])


def _judge_slice(ranks: RankSlice, rules: Rules, asked: Asked, answers: whole.Answers | None) -> whole.Questions:
    """Return the slice's questions about the whole run, once its judgement is saved."""
    tensors, others = ranks.load("rows"), whole.Slice(answers)
    judgement = judging.judge(tensors, rules, asked=asked, whole=others)
    if others.has_answers:
        ranks.save("judged", pa.table(judgement.columns), tensors["step"])
        scratch.save(ranks.folder / "judgement", replace(judgement, columns={}))
    return others.asked


def _around_first_faults(slices: Sequence[RankSlice], judgement: Judgement) -> pa.Table:
    """Return the judged rows of the rank-steps whose faults may get a second look."""
    vague = [fault for fault in judgement.faults if fault.is_vague]
    places = {fault.place[:3] for fault in (*judgement.faults[:_EXPLAINED], *vague[:_EXPLAINED])}
    found = []
    for each in slices:
        for step, rank, _ in places & {plan.place for plan in each.plans}:
            found.append(each.judged(step).filter(pc.field("rank") == rank))
    return pa.concat_tables(map(arrow.decoded, found)) if found else arrow.table(schema.TENSORS, {})
