"""The two tables that have a file for each row: decisions on baselines, and missed nights."""

import json
from collections.abc import Callable
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from tensordrift.files import storable
from tensordrift.store import documents, schema

Row = dict[str, Any]

_MISSED = ("no new dump", "error", "bug")


class Ledger(NamedTuple):
    """Both go by the names of the files."""

    rows: dict[str, Row]
    flaws: dict[str, str]


def decisions(store: Path) -> Ledger:
    return _read(store, "baselines", ".parquet", _decision)


def missed_nights(store: Path) -> Ledger:
    return _read(store, "missed", ".json", _missed_night)


def _read(store: Path, folder: str, suffix: str, parse: Callable[[bytes], Row]) -> Ledger:
    files = {name: stat for name, stat in documents.stats(store, folder).items() if name.endswith(suffix)}
    documents.fetch(store, files)
    found, seen = Ledger({}, {}), set()
    for name in files:
        try:
            with documents.if_present():
                if (content := (store / name).read_bytes()) not in seen:  # a copy is no second row
                    found.rows[name] = parse(content)
                    seen.add(content)
        except (OSError, ValueError, KeyError, TypeError, pa.ArrowException):
            found.flaws[name] = f"{documents.location(store, name)} cannot be read. Restore it, or remove it."
    return found


def _decision(content: bytes) -> Row:
    [row] = pq.ParquetFile(pa.BufferReader(content)).read(use_threads=False).to_pylist()
    return {name: row[name] for name in schema.BASELINES}


def _missed_night(content: bytes) -> Row:
    row = json.loads(content)
    started_at = datetime.fromisoformat(row["started_at"])
    if started_at.tzinfo or row["outcome"] not in _MISSED or None in (row["job"], row["cause"]):
        raise ValueError(row)
    texts = {name: None if row[name] is None else storable(str(row[name])) for name in schema.MISSED_NIGHTS}
    return texts | {"started_at": started_at}
