"""`tensordrift sql` and `tensordrift runs`."""

import sys
from typing import Annotated, Literal

from cyclopts import Parameter, validators

from tensordrift import startup
from tensordrift.cli import options
from tensordrift.cli.presenting import present
from tensordrift.reports.console import warn

_RUNS = """
SELECT run_id, kind, name, date_trunc('second', started_at) AS started_at, round(seconds, 1) AS seconds, verdict,
       op AS first_fault, target, golden
FROM runs LEFT JOIN (SELECT run_id, op FROM first_faults) USING (run_id)
ORDER BY runs.started_at DESC LIMIT {limit}
"""


def sql(
    query: Annotated[str, Parameter(allow_leading_hyphen=True)],
    /,
    *,
    form: Annotated[Literal["table", "csv", "json"], Parameter(name="--format")] = "table",
    store: options.Store = None,
) -> None:
    """Query the store, read-only. The main views are runs, tensors and faults; SHOW TABLES lists all.

    Parameters
    ----------
    query
        One query in DuckDB's SQL, or - to read it from standard input.
    form
        Default: table.
    """
    from tensordrift.reports.rows import WRITERS
    from tensordrift.store import folders
    from tensordrift.store.sql import damage
    from tensordrift.store.sql import query as run_query

    startup.spare_pandas()
    folder = folders.locate(store)
    with run_query(folder, sys.stdin.read() if query == "-" else query) as (header, rows):
        warn(*damage(folder))
        WRITERS[form](header, rows)


def runs(
    run: str | None = None,
    /,
    *,
    limit: Annotated[int, Parameter(validator=validators.Number(gte=0, lte=1 << 62))] = 20,
    as_json: options.Json = False,
    store: options.Store = None,
) -> None:
    """List the stored runs, the latest first, or show the summary of one.

    Parameters
    ----------
    run
        An id, the start of one, a name, or "latest".
    limit
        How many to list. Default: 20.
    """
    if run is None:
        sql(_RUNS.format(limit=limit), form="json" if as_json else "table", store=store)
        return
    from tensordrift.reports.stored import stored_summary

    startup.spare_pandas()
    present(stored_summary(*options.stored_run(store, run)), as_json)
