"""A comparison with no orchestrator, for `--direct` and for Python. It takes the steps of flows/compare.py."""

from collections.abc import Sequence
from pathlib import Path

from tensordrift.pairing.parts import RankStep
from tensordrift.pipeline.request import Request
from tensordrift.pipeline.run import Run, open_run, retried
from tensordrift.pipeline.stages.collect import collect
from tensordrift.pipeline.stages.discover import discover
from tensordrift.pipeline.stages.further import measure_further, split_further
from tensordrift.pipeline.stages.fusion_rules import parse_fusion_rules
from tensordrift.pipeline.stages.judge import judge
from tensordrift.pipeline.stages.measure import measure
from tensordrift.pipeline.stages.pair import pair
from tensordrift.pipeline.stages.publish import publish
from tensordrift.pipeline.stages.recompute import recompute, split_ops
from tensordrift.pipeline.stages.split import split
from tensordrift.reports.progress import Progress, terminal_progress
from tensordrift.reports.summary import Summary
from tensordrift.runtime.plans import Plan


def compare(request: Request, progress: Progress = terminal_progress) -> Summary:
    with open_run(request, progress=progress) as run:
        rank_steps = find_rank_steps(run)
        if request.save_converted:
            from tensordrift.pipeline.convert.command import save_converted  # few runs need its imports

            save_converted(run, rank_steps)
        plans, tables = measure_rank_steps(run, rank_steps)
        return publish(run, tables, judge(run, plans, tables))


def find_rank_steps(run: Run) -> list[RankStep]:
    """Return the rank-steps of both dumps, each with its way of pairing."""
    rank_steps = retried(discover)(run)
    return retried(parse_fusion_rules)(run, rank_steps) if run.request.has_fusion_rules else rank_steps


def measure_rank_steps(run: Run, rank_steps: Sequence[RankStep]) -> tuple[list[Plan], Path]:
    """Return the plans, and the file of the tables that are ready to be judged."""
    plans = retried(pair)(run, rank_steps)
    return plans, measure_plans(run, plans)


def measure_plans(run: Run, plans: Sequence[Plan]) -> Path:
    """Return the file of the tables that are ready to be judged."""
    measured, recomputed, further = run.map_in_step(
        (retried(measure), split(run, plans)),
        (retried(recompute), split_ops(run, plans)),
        (retried(measure_further), split_further(run, plans)),
    )
    return collect(run, plans, measured, recomputed, further)
