"""The index: an entry for each run, so that history need not open every run's files.

It is a cache. Each use holds it against the folder of runs, and against the files of the runs that are to be read.
"""

import hashlib
import threading
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from io import BytesIO
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from tensordrift.errors import InputError
from tensordrift.store import documents, entries, mirrors, published
from tensordrift.store.atomic import replacing_file
from tensordrift.store.entries import Entry

SAVED_AFTER = 32  # changes; a smaller store has no file of it
_NEWEST = 32  # runs, whose files are checked at every use
# Releases that differ in their columns each keep their own.
_FILE = f"index/{hashlib.sha256(str(entries.SCHEMA).encode()).hexdigest()[:8]}.parquet"


@dataclass(frozen=True)
class Index:
    rows: pa.Table
    unsaved: int = 0
    derived: dict[str, pa.Table] = field(default_factory=dict)  # views that rest on nothing else, once computed

    @cached_property
    def stamps(self) -> dict[str, str | None]:
        return dict(zip(self.rows["folder"].to_pylist(), self.rows["stamps"].to_pylist(), strict=True))

    @cached_property
    def folders(self) -> set[str]:
        return set(self.stamps)

    @cached_property
    def newest(self) -> list[str]:
        return sorted(self.stamps)[-_NEWEST:]

    @cached_property
    def damaged(self) -> dict[str, Entry]:
        """The entries that the views leave out, with what could still be read of them."""
        return {entry["folder"]: entry for entry in self.rows.filter(self.rows["flaw"].is_valid()).to_pylist()}

    @cached_property
    def run_ids(self) -> set[str]:
        return self.folders - self.damaged.keys()

    @cached_property
    def sound(self) -> pa.Table:
        return self.rows.filter(self.rows["flaw"].is_null()) if self.damaged else self.rows

    def view(self, name: str, run_ids: Collection[str] | None) -> pa.Table:
        rows = self.sound[name] if run_ids is None else self.sound[name].filter(_among(self.sound, run_ids))
        return pa.Table.from_batches(
            map(pa.RecordBatch.from_struct_array, rows.drop_null().chunks), pa.schema(rows.type)
        )


_latest: dict[Path, Index] = {}
_updating = threading.Lock()


def current(store: Path, checked: Collection[str] | None = (), doubted: Collection[str] = ()) -> Index:
    """Return the index of a store as it is now. The files of `checked` are looked at; with None, those of all runs.

    Those of `doubted` are read whole.
    """
    with _updating:
        names, known = published.names(store), _latest.get(store) or _load(store)
        differing = names ^ known.folders
        wanted = names if checked is None else {*differing, *known.newest, *known.damaged, *checked, *doubted}
        return _updated(store, known, wanted & names, differing - names, doubted)


def of_runs(store: Path, run_ids: Collection[str]) -> Index:
    """Return an index that is up to date for these runs. It spares listing the others."""
    with _updating:
        return _updated(store, _latest.get(store) or _load(store), set(run_ids), set(), ())


def _updated(store: Path, known: Index, folders: set[str], gone: set[str], doubted: Collection[str]) -> Index:
    listed = published.files_of_many(store, folders, len(known.stamps))

    def examine(folder: str) -> tuple[str, Entry | None]:
        return folder, entries.examine(store, folder, listed.get(folder), known.stamps.get(folder), folder in doubted)

    changed = {folder: entry for folder, entry in documents.at_once(store, examine, sorted(folders)) if entry != {}}
    outdated, fresh = gone | (changed.keys() & known.folders), [entry for entry in changed.values() if entry]
    index = known
    if outdated or fresh:
        kept = known.rows.filter(pc.invert(_among(known.rows, outdated))) if outdated else known.rows
        unsaved = known.unsaved + len(outdated & known.run_ids) + sum("flaw" not in entry for entry in fresh)
        index = Index(pa.concat_tables([kept, pa.Table.from_pylist(fresh, entries.SCHEMA)]), unsaved)
    if index.unsaved >= SAVED_AFTER:
        _save(store, index.sound)
        index = Index(index.rows)
    _latest.clear()
    _latest[store] = index
    return index


def _among(rows: pa.Table, folders: Collection[str]) -> pa.ChunkedArray:
    return pc.is_in(rows["folder"], pa.array(list(folders), pa.string()))


def _load(store: Path) -> Index:
    with suppress(InputError, OSError, pa.ArrowException):
        return _parsed(_cached(store).read_bytes())
    with suppress(OSError, pa.ArrowException):
        return _parsed(documents.read(store, _FILE) or b"")
    return Index(entries.SCHEMA.empty_table())


def _parsed(content: bytes) -> Index:
    file = pq.ParquetFile(pa.BufferReader(content), page_checksum_verification=True)
    return Index(pa.Table.from_arrays(file.read(use_threads=False).columns, schema=entries.SCHEMA))


def _save(store: Path, rows: pa.Table) -> None:
    """Put the index into the store, for all who use it; or, if that is read-only, into the user's cache."""
    pq.write_table(rows, content := BytesIO(), write_page_checksum=True)
    with suppress(InputError, OSError):
        try:
            documents.write(store, _FILE, content.getvalue())
        except InputError:
            with replacing_file(_cached(store)) as partial:
                partial.write_bytes(content.getvalue())
        else:
            _cached(store).unlink(missing_ok=True)


def _cached(store: Path) -> Path:
    return mirrors.cache_path("tensordrift-indexes", documents.location(store, _FILE))
