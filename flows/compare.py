"""The compare flow."""

from functools import partial
from typing import Any, cast

from prefect import flow
from prefect.runtime import flow_run

from tensordrift.pipeline.measure import measure_all
from tensordrift.pipeline.request import Request, require_absolute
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
    config: str | dict[str, Any] | None = None,
    name: str | None = None,
    labels: dict[str, str] | None = None,
) -> Summary:
    """Compare two dumps into a store. Paths must be absolute, since a worker runs flows in a temporary folder."""
    require_absolute(target=target, golden=golden, store=store, mapping=mapping, noise_run=noise_run, config=config)
    request = Request.of(
        target,
        golden,
        store=store,
        steps=steps,
        ranks=ranks,
        mapping=mapping,
        noise_run=noise_run,
        config=config,
        name=name,
        labels=labels,
    )
    with open_run(request) as run:
        run.flow_run_id = flow_run.get_id()
        units = retried(discover, run)(run)
        plans = retried(pair, run)(run, units)
        batches = split(run, plans)
        with progress(sum(batch.bytes for batch in batches)) as advance:
            finished = measure_all(run, batches, partial(retried(convert_and_compare, run), run), advance)
        merged = merge_ranks(run, plans, finished)
        return publish(run, merged, judge(run, plans, merged))


def run_request(request: Request) -> Summary:
    """Run the flow for a request that has been checked. Its parameters show in Prefect's UI."""
    settings = request.settings.model_dump(mode="json")
    given: dict[str, Any] = request.arguments() | {"config": settings, "name": request.name, "labels": request.labels}
    return cast("Summary", compare(request.target, request.golden, str(request.store), **given))
