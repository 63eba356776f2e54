"""The tasks that a night has beside those of a comparison."""

from pathlib import Path
from textwrap import indent

from prefect.artifacts import create_markdown_artifact

from tensordrift.pipeline.nightly import notify as notifying
from tensordrift.pipeline.nightly import request
from tensordrift.pipeline.nightly.request import NightRequest
from tensordrift.pipeline.nightly.suite import Suite
from tensordrift.pipeline.run import Run
from tensordrift.reports.html.page import write_page
from tensordrift.reports.nights import Night, as_text
from tensordrift.tasks.artifacts import best_effort
from tensordrift.tasks.policy import task


@task("find the dump")
def find_dump(suite: Suite, name: str, store: Path, again: bool, dask: str | None) -> NightRequest:
    """Return the request that compares the job's newest finished dump with its golden or its baseline."""
    return request.find_dump(suite, name, store, again, dask)


@task("add history")
def add_history(run: Run, tables: Path) -> Path:
    """Return the file of the tables, with the night's inputs and the noise that earlier nights had."""
    return request.add_history(run, tables)


@task("report")
def report(night: Night) -> Path:
    """Return the path of the HTML report, which is written into the store."""
    return write_page(night)


@task("notify")
def notify(suite: Suite, store: Path, night: Night) -> list[str]:
    """Return the warnings from telling people of a new failure or a recovery."""
    return notifying.notify(suite, store, night)


def show_nights(nights: list[Night]) -> None:
    """Show the nights in Prefect. They are indented, so that Markdown shows names as they are."""
    parts = [f"## {night.outcome.upper()}: `{night.job}`\n\n{indent(as_text(night), '    ')}\n" for night in nights]
    best_effort(create_markdown_artifact, "\n".join(parts), key="tensordrift-nightly")
