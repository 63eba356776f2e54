"""`tensordrift report` and `tensordrift export`."""

from contextlib import nullcontext
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter

from tensordrift.cli import options
from tensordrift.errors import InputError
from tensordrift.paths import location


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
        The file to write, which may be in S3. Default: in the store's folder of reports.
    form
        Default: html.
    overview
        Write the page of all nightly jobs instead, reports/index.html in the store.
    """
    from tensordrift.reports.html.overview import write_overview
    from tensordrift.reports.html.page import write_page
    from tensordrift.reports.html.rendering import OVERVIEW
    from tensordrift.reports.junit import as_junit
    from tensordrift.reports.nights import night_of
    from tensordrift.reports.saving import output, save
    from tensordrift.reports.stored import stored_summary
    from tensordrift.store import documents, folders

    if overview:
        if run or out or form != "html":
            raise InputError("The overview is one HTML page beside all reports. Give no run, --out or --format.")
        print(write_overview(folders.locate(store)))
        return
    with output(out, [".html", ".htm"] if form == "html" else [".xml"]) if out else nullcontext() as path:
        folder, run_id = options.stored_run(store, run)
        night = night_of(stored_summary(folder, run_id))
        if form == "html":
            written = write_page(night, path)
            if night.place["job"] and not (path or documents.read(folder, OVERVIEW)):  # the report links to it
                write_overview(folder)
        elif path:
            written = str(save(path, as_junit([night])))
        else:
            written = documents.write(folder, f"reports/{run_id}.xml", as_junit([night]))
    print(location(out) if out else written)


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

    print(exports.export(*options.stored_run(store, run), out, table))
