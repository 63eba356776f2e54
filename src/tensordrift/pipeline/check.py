"""Checking one dump with no golden. It takes the stages of a comparison, with a discover and a judge of its own."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tensordrift.diagnosis.alone import judge_alone
from tensordrift.diagnosis.verdict.asked import Asked
from tensordrift.files import StrPath
from tensordrift.pairing.parts import RankStep, pair_parts
from tensordrift.paths import existing_dump
from tensordrift.pipeline.compare import measure_rank_steps
from tensordrift.pipeline.request import Request
from tensordrift.pipeline.run import Run, open_run, retried
from tensordrift.pipeline.stages.discover import find_dump
from tensordrift.pipeline.stages.publish import publish
from tensordrift.pipeline.stages.second_look import with_infinite_maxima
from tensordrift.reports.summary import Summary
from tensordrift.runtime import scratch
from tensordrift.runtime.plans import Plan
from tensordrift.vocabulary import Side


class _CheckRequest(Request):
    def arguments(self) -> dict[str, Any]:
        return {"steps": list(self.steps), "ranks": list(self.ranks)}


def request_of(dump: StrPath, steps: Iterable[int] | None, ranks: Iterable[int] | None, **shared: Any) -> Request:
    """Return a request with no golden. `shared` is the store, the config, the name and the labels."""
    path = existing_dump(dump, "dump")
    return replace(_CheckRequest.of(path, path, steps=steps, ranks=ranks, **shared), golden="", kind="check")


def check(request: Request) -> Summary:
    """Return the summary of a check with no orchestrator. It takes the steps of flows/check.py."""
    with open_run(request) as run:
        plans, tables = measure_rank_steps(run, retried(discover)(run))
        return publish(run, tables, judge(run, plans, tables))


def discover(run: Run) -> list[RankStep]:
    """Return the dump's steps and ranks."""
    request = run.request
    dump = find_dump(run, request.target, Side.TARGET, "dump")
    alone: dict[str, Any] = {"golden": None, "is_alone": True, "recomputes": run.settings.recompute}
    return [replace(each, **alone) for each in pair_parts(dump, dump, request.steps, request.ranks) if each.target]


def judge(run: Run, plans: Sequence[Plan], collected: Path) -> Path:
    """Return the file of the judgement."""
    tables = scratch.load(collected)
    if (tensors := with_infinite_maxima(run, plans, tables["tensors"])) is not tables["tensors"]:
        scratch.save(collected, tables | {"tensors": tensors})
    scratch.save(
        path := run.scratch / "judgement", judge_alone(tensors, run.settings.rules, Asked.of(run.request.arguments()))
    )
    return path
