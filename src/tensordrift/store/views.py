"""A store's views in DuckDB. They are temporary views of one connection, so no writer is ever blocked."""

import glob
import re
from collections.abc import Collection, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import duckdb

from tensordrift.errors import InputError
from tensordrift.store import arrow, documents, entries, history, ledgers, published, schema
from tensordrift.store.index import Index

_LEDGERS = {"baselines": (schema.BASELINES, ledgers.decisions)}
_LEDGERS["missed_nights"] = schema.MISSED_NIGHTS, ledgers.missed_nights
_TABLES = schema.TABLES | {"op_errors": schema.OP_ERRORS}
IN_FILES = {name: columns for name, columns in _TABLES.items() if name not in entries.VIEWS}
_CATALOGUE = re.compile(r"\b(show|information_schema|duckdb_\w+|pg_\w+|sqlite_\w+|query|query_table)\b", re.IGNORECASE)


def names() -> list[str]:
    return [*_TABLES, *_LEDGERS, *history.definitions()]


def needed(text: str | None) -> list[str]:
    """Return the views that a query names, or might, and those beneath them. Creating one opens its files."""
    if text is None or _CATALOGUE.search(text):
        return names()
    words = {"runs", *re.findall(r"\w+", text.lower())}
    for name, statement in reversed(history.definitions().items()):
        if name in words and name not in entries.VIEWS:
            words |= set(re.findall(r"\w+", re.sub("--.*", "", statement)))
    return [name for name in names() if name in words]


@lru_cache(maxsize=1)
def database_of(store: Path) -> duckdb.DuckDBPyConnection:
    """Return an empty database in memory that can read only this store. Starting one takes longer than most queries."""
    config: dict[str, Any] = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
    database = duckdb.connect(config=config | {"temp_directory": ""})
    database.execute("SET GLOBAL parquet_metadata_cache = true; SET enable_external_file_cache = false")
    database.execute(f"SET allowed_directories = [{_literal(str(store))}, {_literal(glob.escape(str(store)))}]")
    database.execute("SET enable_external_access = false; SET allowed_configs = ['enable_progress_bar']")
    return database.execute("SET lock_configuration = true")


def create(
    database: duckdb.DuckDBPyConnection,
    store: Path,
    index: Index,
    views: Sequence[str],
    run_ids: Collection[str] | None,
    loaded: Collection[str] = (),
) -> None:
    """Create views over some runs, or all. Those in `loaded` are read at once."""
    database.execute("SET enable_progress_bar = false")
    chosen = index.run_ids if run_ids is None else index.run_ids.intersection(run_ids)
    for name in views:
        if name in entries.VIEWS:
            database.register(name, index.view(name, run_ids))
        elif name in _LEDGERS:
            columns, read = _LEDGERS[name]
            database.register(name, arrow.from_records(columns, list(read(store).rows.values())))
        elif name in IN_FILES:
            files = _files(index, sorted(chosen), name)
            documents.fetch(store, files)
            source = _source(IN_FILES[name], [f"{store}/{file}" for file in files])
            database.execute(f"CREATE TEMP {'TABLE' if name in loaded else 'VIEW'} {name} AS {source}")
        elif name == "nights" and run_ids is None:  # a night asks for it a dozen times
            if name not in index.derived:
                index.derived[name] = database.sql(history.definitions()[name].partition(" AS\n")[2]).to_arrow_table()
            database.register(name, index.derived[name])
        else:
            database.execute(history.definitions()[name].replace("CREATE", "CREATE TEMP", 1))
    _refuse_newer(database, store)


def _files(index: Index, run_ids: Sequence[str], table: str) -> published.Files:
    found = ((run_id, entries.stat_of(index.stamps[run_id] or "", table)) for run_id in run_ids)
    return {published.file(run_id, table): stat for run_id, stat in found if stat}


def _source(columns: dict[str, str], files: Sequence[str]) -> str:
    """The empty, typed SELECT gives every column its place, also in an empty store."""
    empty = "SELECT " + ", ".join(f'NULL::{kind} AS "{name}"' for name, kind in columns.items()) + " WHERE false"
    if not files:
        return empty
    listed = ", ".join(_literal(glob.escape(file)) for file in files)
    options = "hive_partitioning = false, union_by_name = true, can_have_nan = true"
    return f"{empty} UNION ALL BY NAME FROM read_parquet([{listed}], {options})"


def _refuse_newer(database: duckdb.DuckDBPyConnection, store: Path) -> None:
    newer = f"SELECT run_id, format_version FROM runs WHERE format_version > {schema.FORMAT_VERSION} LIMIT 1"
    for run_id, version in database.execute(newer).fetchall():
        raise InputError(
            f"Run {run_id} in {documents.location(store)} has store format {version}; "
            f"this release reads up to {schema.FORMAT_VERSION}. Upgrade tensordrift."
        )


def _literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"
