"""The tasks that a night has beside those of a comparison."""

import hashlib
import re
from textwrap import indent

from prefect.artifacts import create_markdown_artifact
from prefect.logging import get_run_logger

from tensordrift.pipeline.nightly import freshness, jobs, request
from tensordrift.pipeline.nightly import tonight as making
from tensordrift.pipeline.nightly.tonight import Tonight
from tensordrift.reports.console import printable
from tensordrift.reports.nights import Night, as_text
from tensordrift.tasks.artifacts import best_effort, show_name
from tensordrift.tasks.policy import task

find_dump = task("find the dump")(request.find_dump)
check_freshness = task("check that it is new", retried=True)(freshness.check)
add_history = task("add history")(request.add_history)
report = task("report")(jobs.report)
notify = task("notify")(jobs.tell)


@task("make the dump")
def make_dump(tonight: Tonight) -> str | None:
    """Return the folder that the job's command has filled. The end of its log goes into the task's."""
    try:
        making.make_dump(tonight)
    finally:
        if tonight.last_lines:
            get_run_logger().info("The command's log ends:\n%s", "\n".join(map(printable, tonight.last_lines)))
    return tonight.dump


def show_night(night: Night) -> None:
    """Show a job's night in Prefect, under a key of the job's own, which lists its earlier nights too."""
    show_name(night.job, {"commit": night.commit} if night.commit else {})
    # A key takes only these characters. The digest keeps apart the names that differ in others.
    slug = re.sub("[^a-z0-9-]", "-", night.job)
    digest = "" if slug == night.job else f"-{hashlib.sha256(night.job.encode()).hexdigest()[:6]}"
    key = f"tensordrift-job-{slug}{digest}"
    best_effort(create_markdown_artifact, _as_markdown(night), key=key, description=night.outcome.value)


def show_nights(nights: list[Night]) -> None:
    best_effort(create_markdown_artifact, "\n".join(map(_as_markdown, nights)), key="tensordrift-nightly")


def _as_markdown(night: Night) -> str:
    """Return the night as an indented block, in which Markdown shows names as they are, under its links."""
    links = " | ".join(f"[{label}](<{url}>)" for label, url in night.links.items())
    return f"## {night.outcome.upper()}: `{night.job}`\n\n{links}\n\n{indent(as_text(night), '    ')}\n"
