"""Building Arrow tables of the store's schema."""

from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa

from tensordrift.columns import plain
from tensordrift.files import storable
from tensordrift.store import schema

_TYPES = {
    schema.TEXT: pa.string(),
    schema.INT: pa.int64(),
    schema.FLOAT: pa.float64(),
    schema.BOOL: pa.bool_(),
    schema.TIME: pa.timestamp("us"),
    schema.TEXTS: pa.list_(pa.string()),
    schema.INTS: pa.list_(pa.int64()),
    schema.LABELS: pa.map_(pa.string(), pa.string()),
}
_JOINED_ROWS = 1 << 18


def column(values: Sequence[Any], kind: str) -> pa.Array:
    try:
        return pa.array(values, _TYPES[kind])
    except UnicodeEncodeError:
        return pa.array([_storable(value) for value in values], _TYPES[kind])


def struct(columns: Mapping[str, str]) -> pa.DataType:
    return pa.struct({name: _TYPES[kind] for name, kind in columns.items()})


def table(columns: Mapping[str, str], values: Mapping[str, Any]) -> pa.Table:
    """A table with every one of `columns`. `values` holds Arrow arrays or Python lists; the rest is NULL."""
    rows = max(map(len, values.values()), default=0)
    nulls = {kind: pa.nulls(rows, _TYPES[kind]) for kind in {columns[name] for name in columns if name not in values}}

    def filled(name: str, kind: str) -> pa.Array:
        given = values.get(name, nulls.get(kind))
        return given if isinstance(given, pa.Array | pa.ChunkedArray) else column(given, kind)

    return pa.table({name: filled(name, kind) for name, kind in columns.items()})


def completed(columns: Mapping[str, str], rows: pa.Table) -> pa.Table:
    """The same rows, with exactly these columns."""
    return table(columns, dict(zip(rows.column_names, rows.columns, strict=True)))


def from_records(columns: Mapping[str, str], records: Sequence[Mapping[str, Any]]) -> pa.Table:
    return table(columns, {name: [record.get(name) for record in records] for name in columns})


def with_columns(rows: pa.Table, columns: Mapping[str, Any]) -> pa.Table:
    for name, values in columns.items():
        rows = rows.set_column(rows.schema.get_field_index(name), name, values)
    return rows


def decoded(rows: pa.Table) -> pa.Table:
    """Return the rows with their coded text as plain text."""
    return pa.table(list(map(plain, rows.columns)), rows.column_names)


class Stack:
    """Tables put one under another. Small ones are joined as they come, so that they share their dictionaries."""

    def __init__(self) -> None:
        self._joined: list[pa.Table] = []
        self._loose: list[pa.Table] = []
        self._waiting = 0

    def add(self, rows: pa.Table) -> None:
        self._loose.append(rows)
        self._waiting += len(rows)
        if self._waiting >= _JOINED_ROWS:
            self._join()

    def whole(self) -> pa.Table:
        if self._loose:
            self._join()
        return pa.concat_tables(self._joined, promote_options="default")

    def _join(self) -> None:
        self._joined.append(pa.concat_tables(self._loose, promote_options="default").combine_chunks())
        self._loose, self._waiting = [], 0


def _storable(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(map(_storable, value))
    return storable(value) if isinstance(value, str) else value
