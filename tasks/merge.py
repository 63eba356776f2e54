"""The tasks of `tensordrift merge`."""

from collections.abc import Sequence

from prefect.runtime import flow_run

from tensordrift.pipeline.merge import command as library
from tensordrift.pipeline.merge.command import Merged, MergeRequest
from tensordrift.pipeline.merge.hosts import StoredRun
from tensordrift.tasks.artifacts import show_summary
from tensordrift.tasks.policy import task


@task("import")
def import_source(request: MergeRequest, path: str) -> StoredRun:
    """Return the judged run that a folder of msprobe's results makes in the store."""
    return library.import_source(request, path, flow_run.get_id())


@task("join hosts")
def join(request: MergeRequest, runs: Sequence[StoredRun]) -> StoredRun:
    """Return one run, judged as a whole, of several that each cover some ranks."""
    return library.join(request, runs, flow_run.get_id())


@task("side by side")
def arrange(request: MergeRequest, run: StoredRun) -> Merged:
    """Return the run with a column for each rank, and write its file."""
    merged = library.arrange(request, run)
    show_summary(merged.summary)
    return merged
