"""Writing a run's Parquet files, and reading them back."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from tensordrift.columns import Column, plain
from tensordrift.errors import InputError
from tensordrift.store import arrow, documents, folders, published, schema

_GROUP_ROWS = 1 << 17
_DICTIONARY_BYTES = 8 << 20  # all of a rank's names


def staged(scratch: Path) -> Path:
    """The folder that becomes the run's own. A file put there is published with the tables."""
    folder = scratch / "tables"
    folder.mkdir(exist_ok=True)
    return folder


def publish(store: Path, run_id: str, scratch: Path, tables: Mapping[str, pa.Table]) -> None:
    """Write the tables in `scratch`, then put them into the store together."""
    folders.require_queryable(store)
    folder = staged(scratch)
    for name, table in tables.items():
        write([table], folder / f"{name}.parquet")
    published.add(store, run_id, folder)


def stored_tables(store: Path, run_id: str) -> list[str]:
    files = published.files(store, run_id)
    return [name for name in schema.TABLES if name in schema.OF_EVERY_RUN or published.file(run_id, name) in files]


def read(store: Path, run_id: str, name: str) -> pa.Table:
    """Return one table of a stored run, with today's columns."""
    with _opened(store, run_id, name) as file:
        return arrow.completed(schema.TABLES[name], file.read())


def pieces(store: Path, run_id: str, name: str) -> Iterator[pa.Table]:
    """Yield what `read` returns, in at least one piece, and hold no more than that."""
    with _opened(store, run_id, name) as file:
        for group in range(file.num_row_groups or 1):
            yield arrow.completed(schema.TABLES[name], file.read_row_groups([group][: file.num_row_groups]))


@contextmanager
def _opened(store: Path, run_id: str, name: str) -> Iterator[pq.ParquetFile]:
    file = published.file(run_id, name)
    documents.fetch(store, {each: stat for each, stat in published.files(store, run_id).items() if each == file})
    try:
        with pa.OSFile(os.fsencode(store / file)) as source:
            yield pq.ParquetFile(source)
    except (OSError, pa.ArrowException) as error:
        if not published.files(store, run_id):
            raise published.gone(store, run_id) from error
        path = documents.location(store, file)
        raise InputError(f"{path} cannot be read ({error}). Restore it, or remove that run's folder.") from error


def batches(path: Path, columns: Sequence[str]) -> pa.RecordBatchReader:
    """Return a reader of some columns of a file, which holds only a few of its rows at a time."""
    file = pq.ParquetFile(pa.OSFile(os.fsencode(path)), pre_buffer=False)
    fields = pa.schema(map(file.schema_arrow.field, columns))
    return pa.RecordBatchReader.from_batches(fields, file.iter_batches(columns=columns))


def write(tables: Iterable[pa.Table], path: Path) -> None:
    """Write a table, a piece at a time. Coded text is written as it stands, and reads back as plain text."""
    table = next(tables := iter(tables))
    # Parquet's minimum and maximum leave NaN out, and a reader that trusts them would hide it.
    summarised = [name for name in table.column_names if plain(table[name][:0]).type in (pa.string(), pa.int64())]
    options = {"use_dictionary": summarised, "write_statistics": summarised, "store_schema": False}
    with path.open("wb") as file:
        with pq.ParquetWriter(file, table.schema, dictionary_pagesize_limit=_DICTIONARY_BYTES, **options) as to:
            for piece in chain([table], tables):
                for start in range(0, len(piece) or 1, _GROUP_ROWS):
                    group = piece[start : start + _GROUP_ROWS]
                    to.write_table(pa.table(list(map(_with_own_dictionary, group.columns)), schema=table.schema))
        file.flush()
        os.fsync(file.fileno())


def _with_own_dictionary(column: pa.ChunkedArray) -> Column:
    """A row group stores its dictionary whole, and only one."""
    if not pa.types.is_dictionary(column.type):
        return column
    coded = column.combine_chunks()
    return plain(coded).dictionary_encode() if len(coded.dictionary) > len(coded) else coded
