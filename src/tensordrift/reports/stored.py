"""The summary of a run that is in the store."""

from dataclasses import replace
from pathlib import Path

import pyarrow as pa

from tensordrift.reports import distributions, grids, order
from tensordrift.reports.coverage import COLUMNS
from tensordrift.reports.summary import Summary, summarise
from tensordrift.store import arrow, parquet, schema, sql
from tensordrift.vocabulary import Status

# Only what a summary looks at: a large run has most of a gigabyte in its other columns.
_SHOWN = "name, status, reason, allowance, evidence, rel_l2, cosine, max_abs_err"
_TENSORS = f"SELECT {_SHOWN}, {', '.join((*COLUMNS, *distributions.COLUMNS, *grids.COLUMNS))} FROM tensors"
_COUNTS = "SELECT status, count(*) FROM tensors GROUP BY status"
_ORDER = f"""SELECT {", ".join(order.COLUMNS)} FROM tensors
    WHERE step IN (SELECT step FROM tensors WHERE NOT ordered OR may_precede IS NOT NULL)"""


def stored_summary(store: Path, run_id: str) -> Summary:
    tables = _small_tables(store, run_id)
    with sql.connect(store, _TENSORS, [run_id]) as database:
        return summarise(store, tables | {"tensors": database.sql(_TENSORS).to_arrow_table()})


def brief_summary(store: Path, run_id: str) -> Summary:
    """With no list of worst tensors, which would take reading every row of every rank."""
    tables = _small_tables(store, run_id)
    summary = summarise(store, tables | {"tensors": arrow.table(schema.TENSORS, {})})
    with sql.connect(store, _COUNTS, [run_id]) as database:
        counts = dict(database.execute(_COUNTS).fetchall())
    return replace(summary, counts={status.value: counts[status] for status in Status if status in counts})


def _small_tables(store: Path, run_id: str) -> dict[str, pa.Table]:
    """Return the run, its faults and, if it has any, the rows of the steps whose order is in doubt."""
    tables = {name: parquet.read(store, run_id, name) for name in ("runs", "faults")}
    if len(tables["faults"]):
        with sql.connect(store, _ORDER, [run_id]) as database:
            tables["order"] = database.sql(_ORDER).to_arrow_table()
    return tables
