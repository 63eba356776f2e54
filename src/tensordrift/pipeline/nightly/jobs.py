"""One job's night, from making its dump to telling people. Whatever goes wrong ends in a Night, never in an error."""

import threading
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from tensordrift.errors import InputError, NoNewDumpError
from tensordrift.pipeline.compare import find_rank_steps, measure_plans
from tensordrift.pipeline.nightly import freshness
from tensordrift.pipeline.nightly.notify import notify
from tensordrift.pipeline.nightly.request import NightRequest, add_history, find_dump
from tensordrift.pipeline.nightly.side_by_side import each, in_turn
from tensordrift.pipeline.nightly.suite import Suite
from tensordrift.pipeline.nightly.tonight import Tonight, make_dump
from tensordrift.pipeline.run import open_run, retried
from tensordrift.pipeline.stages.judge import judge
from tensordrift.pipeline.stages.pair import pair
from tensordrift.pipeline.stages.publish import publish
from tensordrift.reports.html.overview import write_overview
from tensordrift.reports.html.page import write_page
from tensordrift.reports.nights import Night, Outcome, night_of
from tensordrift.reports.summary import Summary
from tensordrift.store import documents, folders, missed, pruning, sql

_OVERVIEW = threading.Lock()  # or a job that began it earlier could finish later, with older news


def run_suite(suite: str, store: str, jobs: list[str] | None, again: bool, dask: str | None) -> list[Night]:
    """Return each job's night, with no orchestrator. It takes the steps of flows/nightly.py."""
    loaded, folder = Suite(suite), folders.locate(store)
    names = [job.name for job in loaded.chosen(jobs)]
    return each(lambda name: run_job(Tonight(loaded, name, folder, again, dask)), names, loaded.parallel)


def run_job(tonight: Tonight) -> Night:
    with ExitStack() as turn:
        try:
            turn.enter_context(folders.turn_of_job(tonight.store, tonight.job.name))
            if tonight.makes_dump:
                make_dump(tonight)
            night = night_of(compare_night(tonight, find_dump(tonight)))
        except Exception as error:
            night = night_of_error(tonight, error)
        tell(tonight, report(tonight, night))
    return night


def compare_night(tonight: Tonight, request: NightRequest) -> Summary:
    with in_turn(open_run(request)) as run:
        rank_steps = find_rank_steps(run)
        plans = retried(pair)(run, rank_steps)
        fingerprint = retried(freshness.check)(run, tonight, rank_steps, plans) if request.kind == "nightly" else None
        tables = add_history(run, tonight, measure_plans(run, plans), fingerprint)
        return publish(run, tables, judge(run, plans, tables))


def night_of_error(tonight: Tonight, error: Exception) -> Night:
    """Return the night of a job that could make no run."""
    if isinstance(error, NoNewDumpError):
        return Night(tonight.job.name, Outcome.NO_NEW_DUMP, cause=str(error))
    night = Night(tonight.job.name, Outcome.ERROR if _is_foreseen(error) else Outcome.BUG, cause=_cause(error))
    night.commit, night.output = tonight.commit or tonight.checked_out, tonight.last_lines
    return night


def report(tonight: Tonight, night: Night) -> Night:
    """Return the night, once it has a report or a row in `missed_nights`, and the store's overview shows it."""
    suite, store = tonight.suite, tonight.store
    night.warnings += tonight.warnings
    night.log = tonight.log and documents.location(store, tonight.log)
    page = None
    if night.summary:
        with _as_warning(night, "The report was not written"):
            night.report, page = write_page(night), f"{night.summary.run_id}.html"
    else:
        with _as_warning(night, "The night was not recorded"):
            missed.record(store, night.job, night.outcome, night.cause, night.commit, tonight.log, tonight.started_at)
    if suite.keep_days:
        with _as_warning(night, "Old nights were not pruned"):
            pruning.prune(store, suite.keep_days, night.job)
    with _as_warning(night, "The overview was not written"), _OVERVIEW:
        night.overview = write_overview(store)
        night.warnings += sql.damage(store)
    if url := tonight.reports_url:
        names = {"Report": page, "Log": tonight.log and tonight.log.removeprefix("reports/"), "Overview": "index.html"}
        night.links = {label: f"{url}/{name}" for label, name in names.items() if name}
    return night


def tell(tonight: Tonight, night: Night) -> None:
    with _as_warning(night, "Nobody was notified"):
        night.warnings += notify(tonight.suite, tonight.store, night)


@contextmanager
def _as_warning(night: Night, failure: str) -> Iterator[None]:
    """Turn an error into a warning of the night: what follows the verdict cannot change it."""
    try:
        yield
    except Exception as error:
        night.warnings.append(f"{failure}: {_cause(error)}")


def _is_foreseen(error: Exception) -> bool:
    return isinstance(error, InputError | OSError)


def _cause(error: Exception) -> str:
    return str(error) if _is_foreseen(error) else traceback.format_exc()
