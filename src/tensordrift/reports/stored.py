"""The summary of a run that is in the store."""

from dataclasses import replace
from pathlib import Path

import pyarrow as pa

from tensordrift.reports.summary import COLUMNS, Digest, Summary
from tensordrift.store import arrow, parquet, schema, sql
from tensordrift.vocabulary import Status

_TENSORS = f"SELECT {', '.join(COLUMNS)} FROM tensors"
_COUNTS = "SELECT status, count(*) FROM tensors GROUP BY status"
_IN_DOUBT = f"{_TENSORS} WHERE step IN (SELECT step FROM tensors WHERE NOT ordered OR may_precede IS NOT NULL)"
_PIECE = 1 << 18  # rows


def stored_summary(store: Path, run_id: str) -> Summary:
    return _of_rows(store, run_id, _TENSORS)


def brief_summary(store: Path, run_id: str) -> Summary:
    """Return a summary with no list of worst tensors, which would take reading every row of every rank."""
    bare = _of_rows(store, run_id, None)
    rival = _of_rows(store, run_id, _IN_DOUBT).rival if bare.first_fault else None
    with sql.connect(store, _COUNTS, [run_id]) as database:
        counts = dict(database.execute(_COUNTS).fetchall())
    return replace(bare, rival=rival, counts={status.value: counts[status] for status in Status if status in counts})


def _of_rows(store: Path, run_id: str, query: str | None) -> Summary:
    digest = Digest({name: parquet.read(store, run_id, name) for name in ("runs", "faults")})
    digest.add(arrow.table(schema.TENSORS, {}))
    if query:
        with sql.connect(store, query, [run_id]) as database:
            for batch in database.sql(query).to_arrow_reader(_PIECE):
                digest.add(pa.table(batch))
    return digest.summary(store)
