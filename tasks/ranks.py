from collections.abc import Sequence

from prefect.runtime import flow_run

from tensordrift.pipeline.ranks import merging as library
from tensordrift.pipeline.ranks.hosts import StoredRun
from tensordrift.pipeline.ranks.merging import Merged, MergeRequest
from tensordrift.tasks.policy import stage
from tensordrift.tasks.publish import show_summary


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
    show_summary(merged.summary)
    return merged
