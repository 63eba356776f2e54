"""`tensordrift report` and `tensordrift export`."""

from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter

from tensordrift.cli import options
from tensordrift.errors import InputError
from tensordrift.paths import output_file


def report(
    run: options.Run = None,
    /,
    *,
    out: Path | None = None,
    form: Annotated[Literal["html", "junit"], Parameter(name="--format")] = "html",
    overview: bool = False,
    store: options.Store = None,
) -> None:
    """Write a run's report, as one HTML file that works offline or as JUnit XML, and print its path.

    Parameters
    ----------
    out
        The file to write. Default: in the store's folder of reports.
    form
        Default: html.
    overview
        Write the page of all nightly jobs instead, reports/index.html in the store.
    """
    from tensordrift.reports.html.overview import write_overview
    from tensordrift.reports.html.page import write_page
    from tensordrift.reports.junit import as_junit
    from tensordrift.reports.nights import night_of
    from tensordrift.reports.saving import save
    from tensordrift.reports.stored import stored_summary
    from tensordrift.store import folders

    if overview:
        if run or out or form != "html":
            raise InputError("The overview is one HTML page beside all reports. Give no run, --out or --format.")
        print(write_overview(folders.locate(store)))
        return
    out = out and output_file(out, [".html", ".htm"] if form == "html" else [".xml"])
    found = options.stored_run(store, run)
    night = night_of(stored_summary(*found))
    if form == "html":
        print(write_page(night, out))
    else:
        print(save(out or folders.report_file(*found).with_suffix(".xml"), as_junit([night])))


def export(run: options.Run = None, /, *, out: Path, table: str | None = None, store: options.Store = None) -> None:
    """Write a run as one file, and print its path.

    Parameters
    ----------
    out
        A .csv, .parquet, .xlsx or .duckdb file. The last two take every table; the others, tensors.
    table
        Only this table, such as faults.
    """
    from tensordrift.reports import exports

    path = output_file(out, exports.SUFFIXES)
    exports.export(*options.stored_run(store, run), path, table)
    print(path)
