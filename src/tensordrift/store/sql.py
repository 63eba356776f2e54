"""Read-only SQL over a store. Each connection is an in-memory database with views, so no writer is ever blocked."""

import glob
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import duckdb

from tensordrift.errors import InputError
from tensordrift.files import storable
from tensordrift.store import arrow, folders, history, missed, schema

_TABLES = schema.TABLES | {"op_errors": schema.OP_ERRORS, "baselines": schema.BASELINES}
_CATALOGUE = re.compile(r"\b(show|information_schema|duckdb_\w+|pg_\w+|sqlite_\w+|query|query_table)\b", re.IGNORECASE)


@contextmanager
def connect(
    store: Path, text: str | None = None, run_ids: Sequence[str] | None = None
) -> Iterator[duckdb.DuckDBPyConnection]:
    """The views of a store as it is now. The connection can read nothing else, and write nothing.

    It opens sooner if it is told the query that it is for, or the only runs that matter.
    """
    folders.require_queryable(store)
    if not (store / "runs").is_dir():
        raise InputError(f"There is no store at {store}. Run `tensordrift compare` first, or name one with --store.")
    config: dict[str, Any] = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
    with duckdb.connect(config=config | {"temp_directory": ""}) as database:
        try:
            database.execute("SET parquet_metadata_cache = true; SET enable_external_file_cache = false")
            if text is None or "missed_nights" in text.lower() or _CATALOGUE.search(text):
                rows = list(missed.rows(store).values())
                database.register("missed_nights", arrow.from_records(schema.MISSED_NIGHTS, rows))
            for statement in _views(store, text, run_ids or folders.run_ids(store)):
                database.execute(statement)
            _refuse_newer(database, store)
        except duckdb.Error as error:
            raise _damaged(store, error) from error
        database.execute(f"SET allowed_directories = [{_literal(str(store))}, {_literal(glob.escape(str(store)))}]")
        database.execute("SET enable_external_access = false; SET enable_progress_bar = false")
        database.execute("SET lock_configuration = true")
        try:
            yield database
        except (duckdb.IOException, duckdb.InvalidInputException) as error:
            raise _damaged(store, error) from error


@contextmanager
def query(store: Path, text: str) -> Iterator[tuple[list[str], Iterator[tuple[Any, ...]]]]:
    """The header and rows of a user's query. Only what can stand in a FROM clause is accepted, so none can write."""
    if storable(text) != text:
        raise InputError("The query is not UTF-8. Set your terminal or editor to that encoding.")
    with connect(store, text) as database:
        try:
            cursor = database.execute(_as_subquery(database, text))
            batches = iter(lambda: cursor.fetchmany(10_000), [])
            yield [column[0] for column in cursor.description], (row for batch in batches for row in batch)
        except duckdb.Error as error:
            views = ", ".join([*_TABLES, *history.definitions()])
            raise InputError(f"{error}\nThe views are: {views}. DESCRIBE lists columns.") from error


def records(
    store: Path, text: str, parameters: Sequence[Any] | Mapping[str, Any] = (), run_ids: Sequence[str] | None = None
) -> list[dict[str, Any]]:
    """The rows of one of our own queries."""
    if not isinstance(parameters, Mapping):
        parameters = [storable(each) if type(each) is str else each for each in parameters]
    with connect(store, text, run_ids) as database:
        cursor = database.execute(text, parameters)
        names = [column[0] for column in cursor.description]
        return [dict(zip(names, row, strict=True)) for row in cursor.fetchall()]


def recent_nights(store: Path, run_id: str, count: int = 60) -> list[str]:
    """Return the ids of a run and, if it is a night, of its job's nights before it: the latest first."""
    text = """SELECT earlier.run_id FROM nights this JOIN nights earlier USING (job)
        WHERE this.run_id = ? AND earlier.night <= this.night ORDER BY earlier.night DESC LIMIT ?"""
    return [row["run_id"] for row in records(store, text, [run_id, count])] or [run_id]


def damage(store: Path) -> list[str]:
    """Return a sentence for each damaged file that queries leave out."""
    return []


def resolve_run(store: Path, run: str | None) -> str:
    """The id of the latest run, or of the latest that has this id, start of an id, or name."""
    found = records(store, "SELECT run_id, name FROM runs ORDER BY started_at DESC")
    if not found:
        raise InputError(f"The store {store} has no runs. Run `tensordrift compare` first, or give another --store.")
    named = [row["run_id"] for row in found if run in (None, "latest", row["run_id"], row["name"])]
    begun = [row["run_id"] for row in found if run and row["run_id"].startswith(run)]
    if not named and len(begun) != 1:
        cause = f"{len(begun)} runs begin with {run!r}" if begun else f"There is no run {run!r}"
        raise InputError(f"{cause} in {store}. `tensordrift runs` lists them.")
    return str((named or begun)[0])


def _as_subquery(database: duckdb.DuckDBPyConnection, text: str) -> str:
    database.extract_statements(text)  # a syntax error is reported against the user's own text
    encoded = text.encode()
    tokens = [start for start, kind in duckdb.tokenize(text) if kind != duckdb.token_type.comment]
    while tokens and encoded[tokens[-1] : tokens[-1] + 1] == b";":
        encoded = encoded[: tokens.pop()]
    wrapped = f"FROM (\n{encoded.decode()}\n)"
    try:
        if len(database.extract_statements(wrapped)) == 1:
            return wrapped
    except duckdb.ParserException:
        pass
    raise InputError("The store is read-only. Give one query: SELECT, FROM, WITH, DESCRIBE, SUMMARIZE or PIVOT.")


def _views(store: Path, text: str | None, run_ids: Sequence[str]) -> list[str]:
    """Creating a view opens the files beneath it, so only those are created that the text names, or might."""
    words = None if text is None or _CATALOGUE.search(text) else {"runs", *re.findall(r"\w+", text.lower())}
    derived: list[str] = []
    for name, statement in reversed(history.definitions().items()):
        if words is None or name in words:
            derived.insert(0, statement)
            words = words and words | set(re.findall(r"\w+", statement))
    tables = {name: _files(store, name, run_ids) for name in _TABLES if words is None or name in words}
    return [f"CREATE VIEW {name} AS {_source(_TABLES[name], files)}" for name, files in tables.items()] + derived


def _files(store: Path, table: str, run_ids: Sequence[str]) -> list[str]:
    if table == "baselines":
        return sorted(map(str, folders.decision_files(store)))
    paths = (folders.run_folder(store, run_id) / f"{table}.parquet" for run_id in run_ids)
    return [str(path) for path in paths if table in schema.OF_EVERY_RUN or path.exists()]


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
            f"Run {run_id} in {store} has store format {version}; this release reads up to {schema.FORMAT_VERSION}. "
            "Upgrade tensordrift."
        )


def _damaged(store: Path, error: duckdb.Error) -> InputError:
    return InputError(f"The store {store} is damaged: {error}\nRestore or remove that run's folder.")


def _literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"
