"""Files that stages hand to each other inside a run's own scratch folder. Users' files are never loaded this way."""

import copyreg
import os
import pickle
from pathlib import Path
from typing import Any

import pyarrow as pa


def save(path: Path, value: Any) -> None:
    """Write the value whole or not at all, so that a file which exists is finished work."""
    partial = path.with_name(f"{path.name}.{os.getpid()}")
    with partial.open("wb") as file:
        pickler = pickle.Pickler(file, pickle.HIGHEST_PROTOCOL)
        pickler.dispatch_table = copyreg.dispatch_table | {pa.Table: _without_empty_columns}
        pickler.dump(value)
    partial.replace(path)


def load(path: Path) -> Any:
    with path.open("rb") as file:
        return pickle.load(file)


def _without_empty_columns(table: pa.Table) -> tuple[Any, ...]:
    """Return how to pickle a table less its empty columns, each of which would come back with memory of its own."""
    filled = {name: table[name] for name in table.column_names if table[name].null_count < len(table)}
    return _with_empty_columns, (table.schema, len(table), filled)


def _with_empty_columns(schema: pa.Schema, rows: int, filled: dict[str, pa.ChunkedArray]) -> pa.Table:
    empty = {kind: pa.nulls(rows, kind) for kind in {field.type for field in schema if field.name not in filled}}
    return pa.table([filled.get(field.name, empty.get(field.type)) for field in schema], schema=schema)
