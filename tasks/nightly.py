"""The tasks that a night has beside those of a comparison."""

from textwrap import indent

from prefect.artifacts import create_markdown_artifact

from tensordrift.pipeline.nightly import notify as notifying
from tensordrift.pipeline.nightly import request
from tensordrift.reports.html.page import write_page
from tensordrift.reports.nights import Night, as_text
from tensordrift.tasks.artifacts import best_effort
from tensordrift.tasks.policy import task

find_dump = task("find the dump")(request.find_dump)
add_history = task("add history")(request.add_history)
report = task("report")(write_page)
notify = task("notify")(notifying.notify)


def show_nights(nights: list[Night]) -> None:
    """Show the nights in Prefect. They are indented, so that Markdown shows names as they are."""
    parts = [f"## {night.outcome.upper()}: `{night.job}`\n\n{indent(as_text(night), '    ')}\n" for night in nights]
    best_effort(create_markdown_artifact, "\n".join(parts), key="tensordrift-nightly")
