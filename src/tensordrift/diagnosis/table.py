"""An Arrow table as NumPy columns. Judging works on whole columns, so that a million rows take a moment."""

import zlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from tensordrift import columns
from tensordrift.diagnosis.arrays import Flags, Indices, Numbers, constant

_BLOCK = 1 << 15  # rows


class Table:
    """The table may be large, so this keeps no column of numbers, and never copies one of text."""

    def __init__(self, table: pa.Table) -> None:
        self.arrow = table
        self._codes: dict[str, tuple[Indices, list[Any]]] = {}

    def __len__(self) -> int:
        return len(self.arrow)

    def __getitem__(self, name: str) -> Numbers:
        """Return a column of numbers, with NaN for NULL."""
        column = self.arrow[name]
        return constant(np.nan, len(self)) if column.null_count == len(self) else columns.numbers(column)

    def has(self, name: str) -> Flags:
        column = self.arrow[name]
        if column.null_count in (0, len(self)):
            return np.full(len(self), not column.null_count)
        return columns.flags(pc.is_valid(column))

    def codes(self, name: str) -> tuple[Indices, list[Any]]:
        if name not in self._codes:
            codes, words = columns.codes(self.arrow[name])
            self._codes[name] = codes.astype(np.min_scalar_type(len(words))), words
        return self._codes[name]

    def mapped(self, name: str, function: Callable[[Any], Any], dtype: type = float) -> NDArray[Any]:
        """Return a function of each item of a column of words. It is called once for each distinct word."""
        codes, words = self.codes(name)
        results: NDArray[Any] = np.array([function(word) for word in words], dtype)
        return results.take(codes) if results.any() else np.zeros(len(self), dtype)

    def hashes(self, name: str) -> Indices:
        """Return a number for each item of a column of words. Unlike a code, it is the same in every table."""
        return self.mapped(name, lambda word: zlib.crc32(ascii(word).encode()), np.int64)

    def among(self, name: str, *words: str) -> Flags:
        return self.mapped(name, frozenset(words).__contains__, bool)

    def words(self, name: str, chosen: Flags) -> set[Any]:
        """Return the distinct words of the chosen rows."""
        codes, words = self.codes(name)
        return {words[code] for code in np.flatnonzero(np.bincount(codes[chosen]))}

    def named(self, chosen: Flags, pattern: str) -> Flags:
        """Return the chosen rows whose name holds the pattern."""
        found, where = np.zeros(len(self), bool), np.flatnonzero(chosen)
        if len(where):
            names = columns.plain(self.only(where, "name").arrow["name"])
            found[where] = columns.flags(pc.match_substring_regex(names, pattern))
        return found

    def equal(self, first: str, second: str) -> Flags:
        return columns.flags(pc.equal(self.arrow[first], self.arrow[second]))

    def flattened(self, name: str) -> tuple[Indices, columns.Column]:
        """Return the lengths of a column's lists, and all their items."""
        lists = self.arrow[name]
        return columns.numbers(pc.list_value_length(lists), null=0).astype(int), pc.list_flatten(lists)

    def only(self, where: Indices, *names: str) -> "Table":
        """Return some rows, in the order given, of the named columns or of all."""
        distinct, order = np.unique(where, return_inverse=True)
        chosen = np.zeros(len(self), bool)
        chosen[distinct] = True
        # Arrow's `take` would first copy each column whole.
        return Table(self.arrow.select(names or self.arrow.column_names).filter(pa.array(chosen)).take(pa.array(order)))

    def take(self, name: str, where: Indices) -> list[Any]:
        return self.only(where, name).arrow[name].to_pylist() if len(where) else []

    def blocks(self) -> Iterator[tuple[slice, "Table"]]:
        """Yield the table in blocks, so that work on many columns at once fits in the cache and in memory."""
        for start in range(0, len(self), _BLOCK):
            yield slice(start, start + _BLOCK), Table(self.arrow.slice(start, _BLOCK))
