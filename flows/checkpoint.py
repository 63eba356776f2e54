"""The checkpoint flow."""

from typing import Any

from tensordrift.flows.declaring import flow
from tensordrift.flows.outages import run_flow
from tensordrift.pipeline import sequences
from tensordrift.pipeline.checkpoint import CheckpointRequest
from tensordrift.pipeline.request import require_absolute
from tensordrift.reports.summary import Summary
from tensordrift.tasks.checkpoint import report_keys
from tensordrift.tasks.stages import TASKS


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
) -> Summary:
    """Check one checkpoint against another into a store. Paths must be absolute, as for the compare flow."""
    require_absolute(target=target, golden=golden, store=store, aoa=aoa, config=config)
    shared = {"store": store, "config": config, "name": name, "labels": labels}
    request = CheckpointRequest.checked(target, golden, aoa=aoa, aoa_reverse=aoa_reverse, keys_only=keys_only, **shared)
    summary = sequences.check(request, TASKS)
    report_keys(summary)
    return summary


def run_request(request: CheckpointRequest) -> Summary:
    """Run the flow for a request that has been checked. Its parameters show in Prefect's UI."""
    return run_flow(checkpoint, request)
