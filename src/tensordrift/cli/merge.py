"""`tensordrift merge`."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from tensordrift.cli import options
from tensordrift.cli.exits import Exit
from tensordrift.cli.presenting import present, warn_idle
from tensordrift.cli.running import running

Several = Annotated[list[str] | None, Parameter(consume_multiple=1)]


def merge(
    *sources: str,
    op: Several = None,
    metric: Several = None,
    steps: options.Steps = None,
    config: Path | None = None,
    out: Path | None = None,
    store: options.Store = None,
    direct: options.Direct = False,
    as_json: options.Json = False,
) -> Exit:
    """Put ranks side by side, and mark the one that stands out. Exits with the run's verdict.

    Parameters
    ----------
    sources
        A run (default: the latest), a folder of msprobe's results, or another store. Several are judged as one run.
    op
        Only tensors with this among the parts of their name, such as all_reduce or "layers.*.mlp".
    metric
        Columns of the view `tensors`, or msprobe's. Default: rel_l2; for statistics, NormRelativeErr.
    config
        msprobe's YAML file with api and compare_index, or a file of settings.
    out
        Write all of it to this .xlsx, .csv or .parquet file.
    """
    from tensordrift.pipeline.merge import command
    from tensordrift.reports.ranks import print_ranks
    from tensordrift.reports.terminal import print_briefly

    request = command.MergeRequest.of(sources, store=store, ops=op, metrics=metric, steps=steps, config=config, out=out)
    with running("merge", command.merge, request, direct=direct) as merged:
        warn_idle(merged.idle)
        if not as_json:
            print_ranks(merged.view)
        return present(merged.summary, as_json, lambda summary: print_briefly(summary, request.out))
