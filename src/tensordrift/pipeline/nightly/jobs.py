"""One job's night, from finding its dump to telling people. Whatever goes wrong ends in a Night, never in an error."""

import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from tensordrift.errors import InputError
from tensordrift.pipeline import sequences
from tensordrift.pipeline.nightly.dumps import NoNewDumpError
from tensordrift.pipeline.nightly.notify import notify
from tensordrift.pipeline.nightly.request import prepare
from tensordrift.pipeline.nightly.suite import Suite
from tensordrift.pipeline.request import Request
from tensordrift.reports.html.page import write_page
from tensordrift.reports.nights import Night, Outcome, night_of
from tensordrift.reports.summary import Summary
from tensordrift.store import folders, pruning


@dataclass(frozen=True)
class Steps:
    """The library's own functions. The flow puts its tasks in their place."""

    prepare: Callable[[Suite, str, Path, bool, str | None], Request] = prepare
    compare: Callable[[Request], Summary] = sequences.compare
    report: Callable[[Night], Path] = write_page
    notify: Callable[[Suite, Path, Night], list[str]] = notify


def run_suite(suite: str, store: str, jobs: list[str] | None, again: bool, dask: str | None) -> list[Night]:
    """With no orchestrator."""
    loaded = Suite(suite)
    return [run_job(Steps(), loaded, job.name, Path(store), again, dask) for job in loaded.chosen(jobs)]


def run_job(steps: Steps, suite: Suite, name: str, store: Path, again: bool, dask: str | None) -> Night:
    with ExitStack() as turn:
        try:
            turn.enter_context(folders.turn_of_job(store, name))
            night = night_of(steps.compare(steps.prepare(suite, name, store, again, dask)))
        except NoNewDumpError as error:
            night = Night(name, Outcome.NO_NEW_DUMP, cause=str(error))
        except Exception as error:
            night = Night(name, Outcome.ERROR if _is_foreseen(error) else Outcome.BUG, cause=_cause(error))
        if night.summary:
            with _aside(night, "The report was not written"):
                night.report = steps.report(night)
        with _aside(night, "Nobody was notified"):
            night.warnings += steps.notify(suite, store, night)
        if night.summary and suite.keep_days:
            with _aside(night, "Old nights were not pruned"):
                pruning.remove(store, pruning.expired(store, suite.keep_days, name))
    return night


@contextmanager
def _aside(night: Night, failure: str) -> Iterator[None]:
    """What follows the verdict cannot change it."""
    try:
        yield
    except Exception as error:
        night.warnings.append(f"{failure}: {_cause(error)}")


def _is_foreseen(error: Exception) -> bool:
    return isinstance(error, InputError | OSError)


def _cause(error: Exception) -> str:
    return str(error) if _is_foreseen(error) else traceback.format_exc()
