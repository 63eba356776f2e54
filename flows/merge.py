"""The merge flow."""

from tensordrift.flows.declaring import flow
from tensordrift.flows.server.outages import outlasting
from tensordrift.pipeline.merge.command import Merged, MergeRequest
from tensordrift.pipeline.request import require_absolute
from tensordrift.store import documents, folders
from tensordrift.tasks.merge import arrange, import_source, join


@flow("merge")
def merge(
    store: str,
    sources: list[str] | None = None,
    ops: list[str] | None = None,
    metrics: list[str] | None = None,
    steps: list[int] | None = None,
    config: str | None = None,
    out: str | None = None,
) -> Merged:
    """Put ranks side by side. A source is a run, or an absolute path: of msprobe's results, a store or a run."""
    require_absolute(store=store, config=config, out=out)
    request = MergeRequest.of(sources or [], store=store, ops=ops, metrics=metrics, steps=steps, config=config, out=out)
    runs = [import_source(request, source) if isinstance(source, str) else source for source in request.sources]
    run = join(request, runs) if len(runs) > 1 else runs[0]
    return arrange(request, run)


def run_request(request: MergeRequest) -> Merged:
    """Return the flow's result for a request that has been checked. Its parameters show in Prefect's UI."""
    sources = [source if isinstance(source, str) else folders.run_location(*source) for source in request.sources]
    chosen, out = request.selection, request.out and str(request.out)
    lists = [*chosen.ops], [*chosen.names], [*chosen.steps]
    return outlasting(merge, documents.location(request.store), sources, *lists, request.config, out or None)
