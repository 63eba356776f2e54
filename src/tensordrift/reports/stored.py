"""The summary of a run that is in the store."""

from pathlib import Path

from tensordrift.reports.summary import Summary, summarise
from tensordrift.store import parquet, schema


def stored_summary(store: Path, run_id: str) -> Summary:
    return summarise(store, {name: parquet.read(store, run_id, name) for name in schema.OF_EVERY_RUN})
