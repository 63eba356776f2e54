"""The nightly flow, with a subflow a job.

Anything short of a pass ends a flow run in the plain state Failed, which is what automations listen for. Neither flow
has retries: a fault would only be found again.
"""

from contextlib import ExitStack
from typing import Any

from prefect import State
from prefect.logging import get_run_logger
from prefect.states import Completed, Failed

from tensordrift.flows.declaring import flow, open_flow_run
from tensordrift.pipeline.nightly.jobs import as_warning, night_of_error, prune
from tensordrift.pipeline.nightly.request import NightRequest
from tensordrift.pipeline.nightly.suite import Suite
from tensordrift.pipeline.request import require_absolute
from tensordrift.reports.nights import Night, Outcome, gravest, night_of, tally
from tensordrift.reports.summary import Summary
from tensordrift.store import folders
from tensordrift.tasks import compare as tasks
from tensordrift.tasks.nightly import add_history, find_dump, notify, report, show_nights


class NotPassedError(Exception):
    """Prefect wants an error in a failed state. This one carries the nights to the caller."""

    def __init__(self, message: str, data: Any = None) -> None:
        super().__init__(message)
        self.data = data


@flow("nightly")
def nightly(
    suite: str, store: str, jobs: list[str] | None = None, again: bool = False, dask: str | None = None
) -> State[Any]:
    """Run the jobs of a suite, one after another. Paths must be absolute, as for the compare flow."""
    require_absolute(suite=suite, store=store)
    names = [chosen.name for chosen in Suite(suite).chosen(jobs)]
    nights = [_data(job(suite, name, store, again, dask, return_state=True)) for name in names]
    show_nights(nights)
    return _state(gravest(nights), tally(nights), nights)


@flow("job", run_name="{name}")
def job(suite: str, name: str, store: str, again: bool, dask: str | None) -> State[Any]:
    """Compare a job's newest dump with its golden, write the report, and tell people what has changed."""
    jobs, folder = Suite(suite), folders.locate(store)
    with ExitStack() as turn:
        try:
            turn.enter_context(folders.turn_of_job(folder, name))
            request = find_dump(jobs, name, folder, again, dask)
            night = night_of(_compare(request))
        except Exception as error:
            night = night_of_error(name, error)
        if night.summary:
            with as_warning(night, "The report was not written"):
                night.report = report(night)
        with as_warning(night, "Nobody was notified"):
            night.warnings += notify(jobs, folder, night)
        prune(jobs, folder, night)
    for warning in night.warnings:
        get_run_logger().warning("%s", warning)
    return _state(night.outcome, f"{night.outcome}: {night.brief}", night)


def _compare(request: NightRequest) -> Summary:
    """Return the summary of the compare flow's steps, with the job's history added before the judge."""
    with open_flow_run(request) as run:
        rank_steps = tasks.discover(run, wait_for=[request])
        if request.has_fusion_rules:
            rank_steps = tasks.parse_fusion_rules(run, rank_steps)
        plans = tasks.pair(run, rank_steps)
        measured = run.map(tasks.convert_and_compare, tasks.split(run, plans))
        recomputed = run.map(tasks.recompute, tasks.split_ops(run, plans))
        further = run.map(tasks.measure_further, tasks.split_further(run, plans))
        tables = add_history(run, tasks.merge_ranks(run, plans, measured, recomputed, further))
        return tasks.publish(run, tables, tasks.judge(run, plans, tables))


def run_request(suite: str, store: str, jobs: list[str] | None, again: bool, dask: str | None) -> list[Night]:
    nights: list[Night] = _data(nightly(suite, store, jobs, again, dask, return_state=True))
    return nights


def _state(outcome: Outcome, message: str, data: Any) -> State[Any]:
    if outcome is Outcome.PASS:
        return Completed(message=message, data=data)
    return Failed(message=message, data=NotPassedError(message, data))


def _data(state: State[Any]) -> Any:
    """Return what a flow put into its state, failed or not. What it raised is raised again."""
    data = getattr(state.data, "result", state.data)
    if isinstance(data, NotPassedError):
        return data.data
    if isinstance(data, BaseException):
        raise data
    return data
