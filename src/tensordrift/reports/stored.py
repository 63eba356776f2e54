"""The summary of a run that is in the store."""

from pathlib import Path

from tensordrift.reports.summary import Summary, summarise
from tensordrift.store import parquet, sql

# Only what a summary looks at: a large run has most of a gigabyte in its other columns.
_TENSORS = "SELECT step, rank, name, status, evidence, rel_l2, cosine, max_abs_err FROM tensors"


def stored_summary(store: Path, run_id: str) -> Summary:
    tables = {name: parquet.read(store, run_id, name) for name in ("runs", "faults")}
    with sql.connect(store, _TENSORS, [run_id]) as database:
        return summarise(store, tables | {"tensors": database.sql(_TENSORS).to_arrow_table()})
