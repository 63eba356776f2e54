"""The checkpoint flow."""

from typing import Any

from tensordrift.flows.declaring import flow, open_flow_run
from tensordrift.flows.server.outages import run_flow
from tensordrift.pipeline.checkpoint import CheckpointRequest
from tensordrift.pipeline.request import require_absolute
from tensordrift.reports.summary import Summary
from tensordrift.tasks.checkpoint import discover, judge, report_keys
from tensordrift.tasks.compare import convert_and_compare, merge_ranks, pair, publish, split


@flow("checkpoint")
def checkpoint(
    target: str,
    golden: str,
    store: str,
    aoa: str | None = None,
    aoa_reverse: bool = False,
    keys_only: bool = False,
    config: str | dict[str, Any] | None = None,
    name: str | None = None,
    labels: dict[str, str] | None = None,
    mapping: list[str] | None = None,
) -> Summary:
    """Check one checkpoint against another into a store. Paths must be absolute, as for the compare flow."""
    require_absolute(target=target, golden=golden, store=store, aoa=aoa, config=config, mapping=mapping)
    shared = {"store": store, "config": config, "name": name, "labels": labels, "mapping": mapping}
    request = CheckpointRequest.checked(target, golden, aoa=aoa, aoa_reverse=aoa_reverse, keys_only=keys_only, **shared)
    with open_flow_run(request) as run:
        checkpoints = discover(run)
        plans = pair(run, checkpoints)
        batches = split(run, plans)
        measured = run.map(convert_and_compare, batches)
        tables = merge_ranks(run, plans, measured)
        keys, judgement = judge(run, plans, tables)
        summary = publish(run, keys, judgement)
    report_keys(summary)
    return summary


def run_request(request: CheckpointRequest) -> Summary:
    """Return the flow's result for a request that has been checked. Its parameters show in Prefect's UI."""
    return run_flow(checkpoint, request)
