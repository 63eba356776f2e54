"""The checkpoint flow."""

from functools import partial
from typing import Any

from prefect import flow
from prefect.runtime import flow_run

from tensordrift.flows.outages import run_flow
from tensordrift.pipeline.checkpoint import CheckpointRequest
from tensordrift.pipeline.measure import measure_all
from tensordrift.pipeline.request import require_absolute
from tensordrift.pipeline.run import open_run
from tensordrift.reports.summary import Summary
from tensordrift.tasks.checkpoint import discover, judge, report_keys
from tensordrift.tasks.measure import convert_and_compare
from tensordrift.tasks.merge import merge_ranks
from tensordrift.tasks.pair import pair
from tensordrift.tasks.policy import retried
from tensordrift.tasks.progress import progress
from tensordrift.tasks.publish import publish
from tensordrift.tasks.split import split


@flow(name="tensordrift-checkpoint", persist_result=False)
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
    with open_run(request) as run:
        run.flow_run_id = flow_run.get_id()
        plans = retried(pair, run)(run, retried(discover, run)(run))
        batches = split(run, plans)
        with progress(sum(batch.bytes for batch in batches)) as advance:
            finished = measure_all(run, batches, partial(retried(convert_and_compare, run), run), advance)
        summary = publish(run, *judge(run, plans, merge_ranks(run, plans, finished)))
    report_keys(summary)
    return summary


def run_request(request: CheckpointRequest) -> Summary:
    """Run the flow for a request that has been checked. Its parameters show in Prefect's UI."""
    return run_flow(checkpoint, request)
