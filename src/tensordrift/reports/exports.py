"""A stored run as one file."""

import json
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa

from tensordrift import storage
from tensordrift.errors import InputError
from tensordrift.paths import location
from tensordrift.reports.saving import output, replacing
from tensordrift.reports.sheets import Sheet, write_csv, write_xlsx
from tensordrift.store import documents, parquet, schema

SUFFIXES = (".csv", ".xlsx", ".parquet", ".duckdb")
_DATABASE_MEMORY = "1GB"  # DuckDB would keep all that it writes


def export(store: Path, run_id: str, out: Path, table: str | None) -> str:
    """Return the file's location. A workbook or a database takes every table, unless one is named; else, `tensors`."""
    if storage.resolved(where := location(out)).startswith(f"{storage.resolved(documents.location(store, 'runs'))}/"):
        raise InputError(f"{where} lies among the store's own runs. Choose a file elsewhere.")
    with output(out, SUFFIXES) as path:
        _write(store, run_id, path, table)
    return where


def _write(store: Path, run_id: str, path: Path, table: str | None) -> None:
    suffix, names = path.suffix.lower(), parquet.stored_tables(store, run_id)
    if table is not None and table not in names:
        raise InputError(f"Run {run_id} has no table {table!r}. It has: {', '.join(names)}.")
    names = [table] if table else names if suffix in (".xlsx", ".duckdb") else ["tensors"]
    tables = {name: parquet.pieces(store, run_id, name) for name in names}
    sheets = [Sheet(name, list(schema.TABLES[name]), _rows(pieces)) for name, pieces in tables.items()]
    if suffix == ".csv":
        write_csv(path, sheets[0].with_header())
    elif suffix == ".xlsx":
        write_xlsx(path, sheets)
    else:
        with replacing(path) as partial:
            if suffix == ".parquet":
                parquet.write(tables[names[0]], partial)
            else:
                _write_database(tables, partial)


def _write_database(tables: dict[str, Iterator[pa.Table]], path: Path) -> None:
    """DuckDB misreads a path with a ?, a backslash or bytes that are not UTF-8, so it writes elsewhere first."""
    try:
        with tempfile.TemporaryDirectory() as folder:
            with duckdb.connect(f"{folder}/run.duckdb", config={"memory_limit": _DATABASE_MEMORY}) as database:
                for name, pieces in tables.items():
                    database.from_arrow(next(pieces)).create(name)
                    for piece in pieces:
                        database.from_arrow(piece).insert_into(name)
            shutil.copyfile(f"{folder}/run.duckdb", path)
    except duckdb.IOException as error:
        raise OSError(str(error)) from error


def _rows(pieces: Iterator[pa.Table]) -> Iterator[tuple[Any, ...]]:
    for batch in (batch for piece in pieces for batch in piece.to_batches(10_000)):
        yield from zip(*map(_cells, batch.columns), strict=True)


def _cells(column: pa.Array) -> list[Any]:
    """Lists and maps become JSON."""
    if column.null_count == len(column):
        return [None] * len(column)
    if not pa.types.is_nested(column.type):
        return list(column.to_pylist())
    values = column.to_pylist(maps_as_pydicts="lossy")
    return [None if value is None else json.dumps(value, ensure_ascii=False) for value in values]
