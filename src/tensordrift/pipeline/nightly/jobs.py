"""One job's night, from finding its dump to telling people. Whatever goes wrong ends in a Night, never in an error."""

import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tensordrift.errors import InputError
from tensordrift.pipeline.compare import find_rank_steps, measure_rank_steps
from tensordrift.pipeline.nightly.dumps import NoNewDumpError
from tensordrift.pipeline.nightly.notify import notify
from tensordrift.pipeline.nightly.request import NightRequest, add_history, find_dump
from tensordrift.pipeline.nightly.suite import Suite
from tensordrift.pipeline.run import open_run
from tensordrift.pipeline.stages.judge import judge
from tensordrift.pipeline.stages.publish import publish
from tensordrift.reports.html.page import write_page
from tensordrift.reports.nights import Night, Outcome, night_of
from tensordrift.reports.summary import Summary
from tensordrift.store import folders, pruning


def run_suite(suite: str, store: str, jobs: list[str] | None, again: bool, dask: str | None) -> list[Night]:
    """Return each job's night, with no orchestrator. It takes the steps of flows/nightly.py."""
    loaded = Suite(suite)
    return [_run_job(loaded, job.name, Path(store), again, dask) for job in loaded.chosen(jobs)]


def _run_job(suite: Suite, name: str, store: Path, again: bool, dask: str | None) -> Night:
    with ExitStack() as turn:
        try:
            turn.enter_context(folders.turn_of_job(store, name))
            night = night_of(compare_night(find_dump(suite, name, store, again, dask)))
        except Exception as error:
            night = night_of_error(name, error)
        if night.summary:
            with as_warning(night, "The report was not written"):
                night.report = write_page(night)
        with as_warning(night, "Nobody was notified"):
            night.warnings += notify(suite, store, night)
        prune(suite, store, night)
    return night


def compare_night(request: NightRequest) -> Summary:
    with open_run(request) as run:
        plans, tables = measure_rank_steps(run, find_rank_steps(run))
        tables = add_history(run, tables)
        return publish(run, tables, judge(run, plans, tables))


def night_of_error(job: str, error: Exception) -> Night:
    """Return the night of a job that could make no run."""
    if isinstance(error, NoNewDumpError):
        return Night(job, Outcome.NO_NEW_DUMP, cause=str(error))
    return Night(job, Outcome.ERROR if _is_foreseen(error) else Outcome.BUG, cause=_cause(error))


def prune(suite: Suite, store: Path, night: Night) -> None:
    """Remove the job's nights that are older than the suite's `keep_days`."""
    if night.summary and suite.keep_days:
        with as_warning(night, "Old nights were not pruned"):
            pruning.prune(store, suite.keep_days, night.job)


@contextmanager
def as_warning(night: Night, failure: str) -> Iterator[None]:
    """Turn an error into a warning of the night: what follows the verdict cannot change it."""
    try:
        yield
    except Exception as error:
        night.warnings.append(f"{failure}: {_cause(error)}")


def _is_foreseen(error: Exception) -> bool:
    return isinstance(error, InputError | OSError)


def _cause(error: Exception) -> str:
    return str(error) if _is_foreseen(error) else traceback.format_exc()
