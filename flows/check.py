"""The check flow: one dump, and no golden."""

from typing import Any

from tensordrift.flows.declaring import flow, open_flow_run
from tensordrift.flows.server.outages import run_flow
from tensordrift.pipeline.check import request_of
from tensordrift.pipeline.request import Request, require_absolute
from tensordrift.reports.summary import Summary
from tensordrift.tasks import compare as tasks
from tensordrift.tasks.check import discover, judge


@flow("check")
def check(
    target: str,
    store: str,
    steps: list[int] | None = None,
    ranks: list[int] | None = None,
    config: str | dict[str, Any] | None = None,
    name: str | None = None,
    labels: dict[str, str] | None = None,
) -> Summary:
    """Check one dump into a store. Paths must be absolute, as for the compare flow."""
    require_absolute(target=target, store=store, config=config)
    with open_flow_run(request_of(target, steps, ranks, store=store, config=config, name=name, labels=labels)) as run:
        plans = tasks.pair(run, discover(run))
        # Count the NaN and Inf of each tensor, and compute each op again from its own inputs.
        measured = run.map(tasks.convert_and_compare, tasks.split(run, plans))
        recomputed = run.map(tasks.recompute, tasks.split_ops(run, plans))
        tables = tasks.merge_ranks(run, plans, measured, recomputed)
        return tasks.publish(run, tables, judge(run, plans, tables))


def run_request(request: Request) -> Summary:
    """Return the flow's result for a request that has been checked. Its parameters show in Prefect's UI."""
    return run_flow(check, request)
