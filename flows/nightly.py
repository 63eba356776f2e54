"""The nightly flow, with a subflow a job. pipeline/nightly/jobs.py takes the same steps with no Prefect.

Anything short of a pass ends a flow run in the plain state Failed, which is what automations listen for. Neither flow
has retries: a fault would only be found again.
"""

from contextlib import ExitStack
from datetime import UTC, datetime
from pathlib import Path

import httpx
from prefect.logging import get_run_logger
from prefect.runtime import deployment

from tensordrift.errors import InputError
from tensordrift.flows.declaring import flow, open_flow_run
from tensordrift.flows.server import home
from tensordrift.flows.server.outages import outlasting
from tensordrift.flows.states import NotPassedError
from tensordrift.pipeline.nightly.jobs import night_of_error, run_job
from tensordrift.pipeline.nightly.request import NightRequest
from tensordrift.pipeline.nightly.side_by_side import each, in_turn
from tensordrift.pipeline.nightly.suite import Suite
from tensordrift.pipeline.nightly.tonight import Tonight
from tensordrift.pipeline.request import require_absolute
from tensordrift.reports.nights import Night, night_of
from tensordrift.reports.summary import Summary
from tensordrift.store import documents, folders
from tensordrift.tasks import compare as comparing
from tensordrift.tasks import nightly as tasks
from tensordrift.tasks.artifacts import is_outage, show_name


@flow("nightly")
def nightly(
    suite: str, store: str, jobs: list[str] | None = None, again: bool = False, dask: str | None = None
) -> list[Night]:
    """Run the jobs of a suite. Paths must be absolute, as for the compare flow."""
    require_absolute(suite=suite, store=store)
    show_name(f"{Path(suite).stem} {datetime.now(UTC):%Y-%m-%d %H:%M}", {})
    try:
        loaded = Suite(suite)
    except InputError as error:
        if not (deployment.id and home.last_good_suite(suite).exists()):
            raise
        nights = _of_broken_suite(suite, store, jobs, error)
    else:
        if deployment.id:
            home.keep_suite(suite)
        names = [chosen.name for chosen in loaded.chosen(jobs)]
        nights = each(lambda name: _night(loaded, name, store, again, dask), names, loaded.parallel)
    tasks.show_nights(nights)
    return nights


@flow("job", run_name="{name}")
def job(suite: str, name: str, store: str, again: bool, dask: str | None) -> Night:
    """Make or find a job's dump, compare it with its golden, write the report, and tell people what has changed."""
    tonight = _tonight(Suite(suite), name, store, again, dask)
    show_name(name, tonight.job.labels)
    with ExitStack() as turn:
        try:
            turn.enter_context(folders.turn_of_job(tonight.store, name))
            made = [tasks.make_dump(tonight)] if tonight.makes_dump else []
            night = night_of(_compare(tonight, tasks.find_dump(tonight, wait_for=made)))
        except Exception as error:
            night = night_of_error(tonight, error)
        night = tasks.report(tonight, night)
        tasks.notify(tonight, night)
    for warning in night.warnings:
        get_run_logger().warning("%s", warning)
    tasks.show_night(night)
    return night


def _compare(tonight: Tonight, request: NightRequest) -> Summary:
    """Return the summary of the compare flow's steps, with the job's history added before the judge."""
    with in_turn(open_flow_run(request)) as run:
        rank_steps = comparing.discover(run, wait_for=[request])
        if request.has_fusion_rules:
            rank_steps = comparing.parse_fusion_rules(run, rank_steps)
        plans = comparing.pair(run, rank_steps)
        fingerprint = tasks.check_freshness(run, tonight, rank_steps, plans)
        measured, recomputed, further = run.map_in_step(
            (comparing.convert_and_compare, comparing.split(run, plans)),
            (comparing.recompute, comparing.split_ops(run, plans)),
            (comparing.measure_further, comparing.split_further(run, plans)),
        )
        tables = comparing.merge_ranks(run, plans, measured, recomputed, further)
        tables = tasks.add_history(run, tonight, tables, fingerprint)
        return comparing.publish(run, tables, comparing.judge(run, plans, tables))


def run_request(suite: str, store: str, jobs: list[str] | None, again: bool, dask: str | None) -> list[Night]:
    try:
        return outlasting(nightly, suite, store, jobs, again, dask)
    except NotPassedError as error:
        nights: list[Night] = error.data
        return nights


def _night(suite: Suite, name: str, store: str, again: bool, dask: str | None) -> Night:
    """Return the night of a job's subflow. If the server is gone before that can begin, the job runs without it."""
    try:
        return outlasting(job, str(suite.path), name, store, again, dask)
    except httpx.HTTPError as error:
        if not is_outage(error):
            raise
    return run_job(_tonight(suite, name, store, again, dask))


def _of_broken_suite(suite: str, store: str, jobs: list[str] | None, error: InputError) -> list[Night]:
    """Return an error for each job that the suite last had. They are recorded, and people are told."""
    last, nights = Suite(home.last_good_suite(suite)), []
    for chosen in last.chosen(jobs):
        tonight = _tonight(last, chosen.name, store)
        nights.append(night := tasks.report(tonight, night_of_error(tonight, error)))
        tasks.notify(tonight, night)
    return nights


def _tonight(suite: Suite, name: str, store: str, again: bool = False, dask: str | None = None) -> Tonight:
    tonight = Tonight(suite, name, folders.locate(store), again, dask)
    tonight.reports_url = tonight.reports_url or home.served_url(documents.location(tonight.store))
    return tonight
