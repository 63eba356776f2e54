from pathlib import Path
from textwrap import indent

from prefect.artifacts import create_markdown_artifact

from tensordrift.pipeline.nightly import notify as notifying
from tensordrift.pipeline.nightly.request import NightRequest, prepare
from tensordrift.pipeline.nightly.suite import Suite
from tensordrift.reports.html.page import write_page
from tensordrift.reports.nights import Night, as_text
from tensordrift.tasks.policy import stage
from tensordrift.tasks.progress import best_effort


@stage("find the dump")
def find_dump(suite: Suite, name: str, store: Path, again: bool, dask: str | None) -> NightRequest:
    """Find the job's newest finished dump, and check its baseline."""
    return prepare(suite, name, store, again, dask)


@stage("report")
def report(night: Night) -> Path:
    """Write the HTML report into the store."""
    return write_page(night)


@stage("notify")
def notify(suite: Suite, store: Path, night: Night) -> list[str]:
    """Tell people of a new failure or a recovery."""
    return notifying.notify(suite, store, night)


def show_nights(nights: list[Night]) -> None:
    """Indented, so that Markdown shows names as they are."""
    parts = [f"## {night.outcome.upper()}: `{night.job}`\n\n{indent(as_text(night), '    ')}\n" for night in nights]
    best_effort(create_markdown_artifact, "\n".join(parts), key="tensordrift-nightly")
