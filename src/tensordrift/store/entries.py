"""A run's entry in the index: the rows that history needs of it, and whether its files are sound."""

import errno
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from tensordrift.storage.records import Stat
from tensordrift.store import arrow, documents, folders, mirrors, published, schema

Entry = dict[str, Any]  # a row of SCHEMA

VIEWS = {"runs": schema.RUNS, "night_inputs": schema.NIGHT_INPUTS, "first_faults": schema.FAULTS}
SCHEMA = pa.schema(
    dict.fromkeys(("folder", "stamps", "flaw"), pa.string()) | {view: arrow.struct(VIEWS[view]) for view in VIEWS}
)
_VIEW_OF = {"runs": "runs", "night_inputs": "night_inputs", "faults": "first_faults"}
_LASTING = (errno.EACCES, errno.EPERM, errno.ELOOP, errno.EISDIR, errno.ENOENT, errno.ESTALE)


def stamps(files: published.Files) -> str:
    """Return the tables' sizes and times, as JSON."""
    tables = {name.rpartition("/")[2]: stat[:2] for name, stat in files.items() if name.endswith(".parquet")}
    return json.dumps(tables, sort_keys=True)


def stat_of(stamps: str, table: str) -> Stat | None:
    found = json.loads(stamps).get(f"{table}.parquet")
    return Stat(*found) if found else None


def examine(
    store: Path, folder: str, files: published.Files | None, known: str | None, is_doubted: bool
) -> Entry | None:
    """Return a folder's entry, or None if it is no run. It is empty if the `known` stamps still hold.

    Of the large tables only the ends are read, unless the run is in doubt. A failure that may pass is raised.
    """
    entry: Entry = {"folder": folder}
    with _noting(entry, "its folder"):
        files = published.files(store, folder) if files is None else files
    if files is None:
        return entry
    if not files or not (folders.RUN_ID.fullmatch(folder) or published.file(folder, "runs") in files):
        return None
    entry["stamps"] = stamps(files)
    if entry["stamps"] == known and not is_doubted:
        return {}
    for table in (*schema.TABLES, "op_errors"):
        if (name := published.file(folder, table)) in files:
            with _noting(entry, f"{table}.parquet"):
                if table in _VIEW_OF or is_doubted:
                    documents.fetch(store, {name: files[name]})
                    entry |= _read(store / name, _VIEW_OF.get(table), is_doubted)
                elif not mirrors.origin(store):  # where no file can be cut short
                    _check_end(store / name, files[name].size)
        elif table in schema.OF_EVERY_RUN:
            entry.setdefault("flaw", f"{table}.parquet is missing")
    if not entry.get("runs"):
        entry.setdefault("flaw", "runs.parquet holds no run")
    elif (run_id := entry["runs"]["run_id"]) != folder:
        entry["flaw"] = f"it holds run {run_id}"
    return None if "flaw" in entry and not published.files(store, folder) else entry  # it was being pruned


def is_copy(entry: Entry) -> bool:
    folder, run = entry["folder"], entry["runs"]
    return run["run_id"] != folder if run else not folders.RUN_ID.fullmatch(folder)


def describe(store: Path, entry: Entry) -> str:
    """Return the sentences that name a damaged run, and say what to do."""
    remedy = "Remove it, or give it the run's id as its name." if is_copy(entry) else "Restore it, or remove it."
    return f"{folders.run_location(store, entry['folder'])} is left out: {entry['flaw']}. {remedy}"


def _read(path: Path, view: str | None, is_whole: bool) -> Entry:
    """Return the table's first row, under the name of its view."""
    with pa.OSFile(os.fsencode(path)) as source:
        file = pq.ParquetFile(source, pre_buffer=False)
        if "run_id" not in file.schema.names:
            raise ValueError("it is no table of a run")
        for _ in file.iter_batches() if is_whole else ():
            pass
        return {view: next(iter(file.read(use_threads=False)[:1].to_pylist()), None)} if view else {}


def _check_end(path: Path, size: int) -> None:
    with open(path, "rb", buffering=0) as file:
        if os.pread(file.fileno(), 4, max(size - 4, 0)) != b"PAR1":
            raise ValueError("it is cut short, or is not Parquet")


@contextmanager
def _noting(entry: Entry, what: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, OverflowError, pa.ArrowException) as error:
        number = getattr(error, "errno", None)  # pyarrow's OSError for bad content has none
        if number not in (None, *_LASTING):
            raise
        cause = os.strerror(number) if number else str(error).strip().partition("\n")[0].rstrip(".")
        entry.setdefault("flaw", f"{what} cannot be read ({cause})")
        if number:
            entry["stamps"] = None  # a change of permissions leaves the stamps as they are
