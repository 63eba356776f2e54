"""`tensordrift merge` and `tensordrift export`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from tensordrift import startup
from tensordrift.cli import options
from tensordrift.cli.exits import Exit

if TYPE_CHECKING:
    from tensordrift.pipeline.ranks.merging import Merged, MergeRequest
    from tensordrift.reports.summary import Summary

Several = Annotated[list[str] | None, Parameter(consume_multiple=True)]


def merge(
    *sources: str,
    op: Several = None,
    metric: Several = None,
    step: options.Steps = None,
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
    from tensordrift.pipeline.ranks import merging

    startup.spare_pandas()
    request = merging.MergeRequest.of(sources, store=store, ops=op, metrics=metric, steps=step, config=config, out=out)
    if direct:
        return _present(request, merging.merge(request), as_json)
    from tensordrift.flows.server import prefect_server

    with prefect_server():
        from tensordrift.flows.merge import run_request

        return _present(request, run_request(request), as_json)


def export(run: str | None = None, /, *, out: Path, table: str | None = None, store: options.Store = None) -> None:
    """Write a run as one file, and print its path.

    Parameters
    ----------
    run
        An id, the start of one, or a name. Default: the latest run.
    out
        A .csv, .parquet, .xlsx or .duckdb file. The last two take every table; the others, tensors.
    table
        Only this table, such as faults.
    """
    from tensordrift.reports import exports
    from tensordrift.reports.saving import writable_as
    from tensordrift.store import folders, sql

    folder, path = folders.locate(store), writable_as(out, exports.SUFFIXES)
    exports.export(folder, sql.resolve_run(folder, run), path, table)
    print(path)


def warn_idle(patterns: list[str]) -> None:
    from tensordrift.reports.console import printable

    for pattern in patterns:
        print(printable(f"tensordrift: {pattern!r} selects no tensor."), file=sys.stderr)


def show_outcome(summary: "Summary", written: list[Path]) -> Exit:
    from tensordrift.reports import terminal, text

    terminal.show_verdict(summary, text.headline(summary))
    terminal.show_facts(text.fault_facts(summary.first_fault)[:3] if summary.first_fault else [])
    terminal.show_facts([("Incomplete", problem) for problem in summary.problems])
    terminal.show_facts([("Note", note) for note in summary.notes[:3]])
    terminal.show_facts([("Run", summary.run_id), *(("Wrote", str(path)) for path in written)])
    return Exit.of(summary.verdict)


def _present(request: "MergeRequest", merged: "Merged", as_json: bool) -> Exit:
    from tensordrift.reports.ranks import print_ranks

    warn_idle(merged.idle)
    if as_json:
        return options.present(merged.summary, as_json)
    print_ranks(merged.view)
    return show_outcome(merged.summary, [request.out] if request.out else [])
