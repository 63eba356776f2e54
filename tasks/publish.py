from pathlib import Path

from prefect.artifacts import create_markdown_artifact

from tensordrift.pipeline import publish as library
from tensordrift.pipeline.run import Run
from tensordrift.reports.markdown import as_markdown
from tensordrift.reports.summary import Summary
from tensordrift.tasks.policy import stage
from tensordrift.tasks.progress import best_effort

LATEST: list[Summary] = []  # of this process: its verdict stands even if the flow's end cannot be recorded


@stage("publish")
def publish(run: Run, merged: Path, judged: Path) -> Summary:
    """Move the tables into the store, and show the summary in Prefect."""
    summary = library.publish(run, merged, judged)
    LATEST[:] = [summary]
    show_summary(summary)
    return summary


def show_summary(summary: Summary) -> None:
    verdict = summary.verdict.value
    best_effort(create_markdown_artifact, as_markdown(summary), key="tensordrift-summary", description=verdict)
