"""The tasks that a check of checkpoints has of its own. The others are a comparison's."""

from prefect.artifacts import create_markdown_artifact

from tensordrift.pipeline import checkpoint
from tensordrift.reports.keys import keys_as_markdown
from tensordrift.reports.summary import Summary
from tensordrift.tasks.artifacts import best_effort
from tensordrift.tasks.policy import task

discover = task("discover", retried=True)(checkpoint.discover)
judge = task("judge")(checkpoint.judge)


@task("report keys")
def report_keys(summary: Summary) -> None:
    """Show the report of keys in Prefect."""
    report = keys_as_markdown(summary)
    best_effort(create_markdown_artifact, report, key="tensordrift-keys", description=summary.verdict.value)
