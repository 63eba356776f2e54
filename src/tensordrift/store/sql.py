"""Read-only SQL over a store. A query starts again if a run is pruned under it, or turns out to be damaged."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

import duckdb

from tensordrift.errors import InputError
from tensordrift.files import storable
from tensordrift.store import documents, entries, folders, index, ledgers, published, views

T = TypeVar("T")

HELD_ROWS = 100_000  # of a user's query: until one is printed, it can start again


@contextmanager
def connect(
    store: Path, text: str | None = None, run_ids: Sequence[str] | None = None
) -> Iterator[duckdb.DuckDBPyConnection]:
    """Yield the views of a store as it is now. The connection can read nothing else, and write nothing.

    It opens sooner if it is told the query that it is for, or the only runs that matter.
    """
    # The caller's queries cannot start again, so the small tables of several runs are read before any can be pruned.
    loaded = views.IN_FILES.keys() - {"tensors"} if len(run_ids or ()) > 1 else ()
    with _started(store, text, run_ids, lambda database: database, loaded) as database:
        if run_ids and len(run_ids) == 1:
            _require(store, database, run_ids[0])
        yield database


@contextmanager
def query(store: Path, text: str) -> Iterator[tuple[list[str], Iterator[tuple[Any, ...]]]]:
    """Yield the header and rows of a user's query. Only what can stand in a FROM clause is accepted: none can write."""
    if storable(text) != text:
        raise InputError("The query is not UTF-8. Set your terminal or editor to that encoding.")

    def start(database: duckdb.DuckDBPyConnection) -> tuple[list[str], Iterator[tuple[Any, ...]]]:
        cursor = database.execute(_as_subquery(database, text))
        later = chain.from_iterable(iter(lambda: cursor.fetchmany(10_000), []))
        return [column[0] for column in cursor.description], chain(cursor.fetchmany(HELD_ROWS), later)

    index.current(store, checked=None)
    try:
        with _started(store, text, None, start) as result:
            yield result
    except duckdb.Error as error:
        raise InputError(f"{error}\nThe views are: {', '.join(views.names())}. DESCRIBE lists columns.") from error


def records(
    store: Path, text: str, parameters: Sequence[Any] | Mapping[str, Any] = (), run_ids: Sequence[str] | None = None
) -> list[dict[str, Any]]:
    """Return the rows of one of our own queries."""
    if not isinstance(parameters, Mapping):
        parameters = [storable(each) if type(each) is str else each for each in parameters]

    def fetch(database: duckdb.DuckDBPyConnection) -> list[dict[str, Any]]:
        cursor = database.execute(text, parameters)
        names = [column[0] for column in cursor.description]
        return [dict(zip(names, row, strict=True)) for row in cursor.fetchall()]

    with _started(store, text, run_ids, fetch) as rows:
        return rows


def recent_nights(store: Path, run_id: str, count: int = 60) -> list[str]:
    """Return the ids of a run and, if it is a night, of its job's nights before it: the latest first."""
    text = """SELECT earlier.run_id FROM nights this JOIN nights earlier USING (job)
        WHERE this.run_id = ? AND earlier.night <= this.night ORDER BY earlier.night DESC LIMIT ?"""
    return [row["run_id"] for row in records(store, text, [run_id, count])] or [run_id]


def damage(store: Path) -> list[str]:
    """Return a warning for each run or file that the views leave out."""
    runs = [entries.describe(store, entry) for _, entry in sorted(index.current(store).damaged.items())]
    return [*runs, *ledgers.decisions(store).flaws.values(), *ledgers.missed_nights(store).flaws.values()]


def resolve_run(store: Path, run: str | None) -> str:
    """Return the id of the latest run, or of the latest that has this id, start of an id, or name.

    Raises if that may be a damaged run: an older one must not stand in for it.
    """
    found = records(store, "SELECT run_id, name, started_at FROM runs ORDER BY started_at DESC")
    named = [row for row in found if run in (None, "latest", row["run_id"], row["name"])]
    begun = [row for row in found if run and row["run_id"].startswith(run)]
    chosen = next(iter(named or begun), None)
    for entry in index.of_runs(store, [chosen["run_id"]] if chosen else []).damaged.values():
        if _may_be_meant(entry, run, chosen):
            raise InputError(f"{entries.describe(store, entry)} For another run, give its id.")
    where = documents.location(store)
    if not found:
        raise InputError(f"The store {where} has no runs. Run `tensordrift compare` first, or give another --store.")
    if not chosen or (not named and len(begun) > 1):
        cause = f"{len(begun)} runs begin with {run!r}" if begun else f"There is no run {run!r}"
        raise InputError(f"{cause} in {where}. `tensordrift runs` lists them.")
    return str(chosen["run_id"])


def _may_be_meant(damaged: entries.Entry, run: str | None, chosen: dict[str, Any] | None) -> bool:
    folder, record = damaged["folder"], damaged["runs"]
    if entries.is_copy(damaged):
        return bool(run == folder)
    if run and (folder.startswith(run) or (chosen and chosen["run_id"].startswith(run))):
        return bool(folder.startswith(run))
    if record:
        return run in (None, "latest", record["name"]) and (not chosen or record["started_at"] >= chosen["started_at"])
    return not chosen or folder >= chosen["run_id"][: folders.TIME_IN_ID]


@contextmanager
def _started(
    store: Path,
    text: str | None,
    run_ids: Sequence[str] | None,
    start: Callable[[duckdb.DuckDBPyConnection], T],
    loaded: Collection[str] = (),
) -> Iterator[T]:
    """Yield `start` of a new connection, which stays open."""
    folders.require_queryable(store)
    needed = views.needed(text)
    checked = () if views.IN_FILES.keys().isdisjoint(needed) else None
    now = index.current(store, checked) if run_ids is None else index.of_runs(store, run_ids)
    with ExitStack() as stack:
        while True:
            database = stack.enter_context(views.database_of(store).cursor())
            try:
                views.create(database, store, now, needed, run_ids, loaded)
                result = start(database)
                break
            except duckdb.Error as error:
                stack.close()
                now = _without_cause(store, now, run_ids, error)
        try:
            yield result
        except duckdb.Error as error:
            damaged = _without_cause(store, now, run_ids, error).damaged
            causes = [entries.describe(store, damaged[run_id]) for run_id in damaged.keys() & now.run_ids]
            raise InputError(" ".join(causes) or "A run was pruned while it was read. Try again.") from error


def _without_cause(store: Path, before: index.Index, run_ids: Sequence[str] | None, error: duckdb.Error) -> index.Index:
    """Return the index, now that it lacks a run which was pruned or is damaged. Else the error is raised again."""
    views.database_of.cache_clear()  # some errors leave a database unusable
    is_bare = type(error) is duckdb.Error  # Parquet's decoder names no file
    doubted = folders.RUN_ID.findall(str(error)) or ((run_ids or before.run_ids) if is_bare else ())
    after = index.current(store, doubted=set(doubted))
    if before.run_ids - after.run_ids:
        return after
    if is_bare or isinstance(error, duckdb.IOException):
        raise InputError(f"Cannot read the store {documents.location(store)}: {error}") from error
    raise error


def _require(store: Path, database: duckdb.DuckDBPyConnection, run_id: str) -> None:
    """Raise if the only run of a connection is not in it. It would seem a run with no rows."""
    if not database.execute("SELECT run_id FROM runs").fetchall():
        entry = index.current(store).damaged.get(run_id)
        raise InputError(entries.describe(store, entry)) if entry else published.gone(store, run_id)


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
