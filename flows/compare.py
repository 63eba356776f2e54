"""The compare flow."""

from functools import partial
from pathlib import Path
from typing import Any

from prefect import flow
from prefect.runtime import flow_run

from tensordrift.flows.convert import convert_sources
from tensordrift.flows.outages import run_flow
from tensordrift.pipeline.convert.conversion import sources_of
from tensordrift.pipeline.convert.direct import note_saved
from tensordrift.pipeline.measure import measure_all
from tensordrift.pipeline.request import Request
from tensordrift.pipeline.run import open_run
from tensordrift.reports.summary import Summary
from tensordrift.tasks.discover import discover
from tensordrift.tasks.judge import judge
from tensordrift.tasks.measure import convert_and_compare
from tensordrift.tasks.merge import merge_ranks
from tensordrift.tasks.pair import pair
from tensordrift.tasks.policy import retried
from tensordrift.tasks.progress import progress
from tensordrift.tasks.publish import publish
from tensordrift.tasks.rules import parse_rules
from tensordrift.tasks.split import split


@flow(name="tensordrift-compare", persist_result=False)
def compare(
    target: str,
    golden: str,
    store: str,
    steps: list[int] | None = None,
    ranks: list[int] | None = None,
    mapping: list[str] | None = None,
    noise_run: str | None = None,
    shards: str | None = None,
    fusion_rules: str | None = None,
    quant_rules: str | None = None,
    unfused_rules: str | None = None,
    ops: list[str] | None = None,
    pairs_only: bool = False,
    max_elements: int | None = None,
    kl: bool = False,
    plugins: list[str] | None = None,
    save_converted: str | None = None,
    config: str | dict[str, Any] | None = None,
    name: str | None = None,
    labels: dict[str, str] | None = None,
) -> Summary:
    """Compare two dumps into a store. Paths must be absolute, since a worker runs flows in a temporary folder."""
    return run_stages(Request.of_flow(**locals()))


def run_stages(request: Request) -> Summary:
    """Every stage, as a task of the flow that calls this."""
    with open_run(request) as run:
        run.flow_run_id = flow_run.get_id()
        units = retried(discover, run)(run)
        if request.has_rules:
            units = retried(parse_rules, run)(run, units)
        if request.save_converted:
            note_saved(run, convert_sources(run, Path(request.save_converted), sources_of(run, units)))
        plans = retried(pair, run)(run, units)
        batches = split(run, plans)
        with progress(sum(batch.bytes for batch in batches)) as advance:
            finished = measure_all(run, batches, partial(retried(convert_and_compare, run), run), advance)
        merged = merge_ranks(run, plans, finished)
        return publish(run, merged, judge(run, plans, merged))


def run_request(request: Request) -> Summary:
    """Run the flow for a request that has been checked. Its parameters show in Prefect's UI."""
    return run_flow(compare, request)
