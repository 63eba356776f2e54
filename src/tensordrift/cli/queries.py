"""`tensordrift sql` and `tensordrift runs`."""

import sys
from typing import Annotated, Literal

from cyclopts import Parameter

from tensordrift import startup
from tensordrift.cli import options

Format = Annotated[Literal["table", "csv", "json"], Parameter(name="--format", help="How to print the rows.")]

_RUNS = """
SELECT run_id, kind, name, date_trunc('second', started_at) AS started_at, round(seconds, 1) AS seconds, verdict,
       op AS first_fault, target, golden
FROM runs LEFT JOIN (SELECT run_id, op FROM faults WHERE position = 1) USING (run_id)
ORDER BY runs.started_at DESC LIMIT {limit}
"""


def sql(
    query: Annotated[str, Parameter(allow_leading_hyphen=True)],
    /,
    *,
    form: Format = "table",
    store: options.Store = None,
) -> None:
    """Query the store, read-only. The main views are runs, tensors and faults; SHOW TABLES lists all.

    Parameters
    ----------
    query
        One query in DuckDB's SQL, or - to read it from standard input.
    """
    from tensordrift.reports.rows import WRITERS
    from tensordrift.store import folders
    from tensordrift.store.sql import query as run_query

    with run_query(folders.locate(store), sys.stdin.read() if query == "-" else query) as (header, rows):
        WRITERS[form](header, rows)


def runs(
    run: str | None = None,
    /,
    *,
    limit: Annotated[int, Parameter(help="How many to show.")] = 20,
    form: Format = "table",
    as_json: Annotated[bool, Parameter(name="--json", help="The same as --format json.")] = False,
    store: options.Store = None,
) -> None:
    """List the stored runs, the latest first, or show the summary of one.

    Parameters
    ----------
    run
        An id, the start of one, a name, or "latest".
    """
    if run is None:
        sql(_RUNS.format(limit=max(limit, 0)), form="json" if as_json else form, store=store)
        return
    from tensordrift.reports.stored import stored_summary
    from tensordrift.store import folders
    from tensordrift.store.sql import resolve_run

    startup.spare_pandas()
    folder = folders.locate(store)
    options.present(stored_summary(folder, resolve_run(folder, run)), as_json or form == "json")
