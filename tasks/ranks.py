from collections.abc import Sequence

from prefect.artifacts import create_markdown_artifact
from prefect.runtime import flow_run

from tensordrift.pipeline.ranks import merging as library
from tensordrift.pipeline.ranks.hosts import StoredRun
from tensordrift.pipeline.ranks.merging import Merged, MergeRequest
from tensordrift.reports.markdown import as_markdown
from tensordrift.tasks.policy import stage
from tensordrift.tasks.progress import best_effort


@stage("import")
def import_source(request: MergeRequest, path: str) -> StoredRun:
    """Read a folder of msprobe's results into the store, and judge them."""
    return library.import_source(request, path, flow_run.get_id())


@stage("join hosts")
def join(request: MergeRequest, runs: Sequence[StoredRun]) -> StoredRun:
    """Make one run of several that each cover some ranks, and judge it as a whole."""
    return library.join(request, runs, flow_run.get_id())


@stage("side by side")
def arrange(request: MergeRequest, run: StoredRun) -> Merged:
    """Give each rank a column, and write the file."""
    merged = library.arrange(request, run)
    with best_effort():
        summary = merged.summary
        create_markdown_artifact(as_markdown(summary), key="tensordrift-summary", description=summary.verdict.value)
    return merged
