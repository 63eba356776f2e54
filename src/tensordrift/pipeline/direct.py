"""A comparison with no orchestrator: the same stages, retries and workers as the flow's."""

from functools import partial

from tensordrift.pipeline.convert.direct import save_converted
from tensordrift.pipeline.discover import discover
from tensordrift.pipeline.judge import judge
from tensordrift.pipeline.measure import measure, measure_all
from tensordrift.pipeline.merge import merge
from tensordrift.pipeline.pair import pair
from tensordrift.pipeline.publish import publish
from tensordrift.pipeline.request import Request
from tensordrift.pipeline.retries import retrying
from tensordrift.pipeline.rules import parse_rules
from tensordrift.pipeline.run import open_run
from tensordrift.pipeline.split import split
from tensordrift.reports.progress import terminal_progress
from tensordrift.reports.summary import Summary


def compare(request: Request, *, show_progress: bool = False) -> Summary:
    with open_run(request) as run:
        retry = partial(retrying, run.settings.resources.retry_delays_seconds)
        units = retry(lambda _: discover(run))
        if request.has_rules:
            units = retry(lambda _: parse_rules(run, units))
        if request.save_converted:
            save_converted(run, request.save_converted, units, show_progress)
        plans = retry(pair, run, units)
        batches = split(run, plans)
        with terminal_progress(sum(batch.bytes for batch in batches), show=show_progress) as advance:
            finished = measure_all(run, batches, partial(retry, measure, run), advance)
        merged = merge(run, plans, finished)
        return publish(run, merged, judge(run, plans, merged))
