"""The `tensors` table as NumPy columns. Judging works on whole columns, so that a million rows take a moment."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from tensordrift import columns, patterns
from tensordrift.tensors import dtypes
from tensordrift.vocabulary import JUDGED, Evidence, Phase, Role, Status

Flags = NDArray[np.bool_]
Numbers = NDArray[np.float64]
Indices = NDArray[np.intp]

_PRODUCTS = ("*linear*", "*conv*d", "*matmul*", "*.addmm", "*.bmm", "*.mm", "*.baddbmm", "*.einsum", "dense")


class Rows:
    def __init__(self, table: pa.Table) -> None:
        self.table = table
        self._numbers: dict[str, Numbers] = {}
        self._codes: dict[str, tuple[NDArray[np.int32], list[Any]]] = {}
        open_to_judging = ~self.has("status") | self.among("status", *JUDGED)
        self.compared = open_to_judging & self.has("evidence")
        # An earlier judgement may have excused a shape; the row then has a status, and no evidence.
        self.misshapen = self.among("status", Status.SHAPE_MISMATCH) | (open_to_judging & ~self.compared)
        self.is_alone = self.among("status", Status.ONLY_TARGET, Status.ONLY_GOLDEN)
        self.is_check = self.has("check_kind")
        self.is_input = self.among("role", Role.INPUT)
        self.is_parameter = self.among("role", Role.PARAMETER)
        self.is_gradient = self.among("role", Role.GRADIENT)
        self.is_output = ~(self.is_input | self.is_parameter)
        self.is_backward = self.among("phase", Phase.BACKWARD) | self.is_gradient
        self.is_api = self.like("op_type", ["*.*"])  # such as Torch.addmm, where a module has its class
        self.is_product = self.like("op_type", _PRODUCTS)
        # An API's backward record is of its last autograd node, which another kernel need not share.
        self.unrelated = self.misshapen & self.is_api & self.is_backward & self.is_output
        self.misshapen &= ~self.unrelated
        self.is_ordered = columns.flags(table["ordered"])
        self.is_scalar = self.compared & self.among("evidence", Evidence.SCALAR)
        self.by_checksum = self.compared & self.among("evidence", Evidence.CHECKSUM)
        self.by_values = self.compared & self.has("rel_l2")
        self.by_statistics = self.compared & ~(self.by_values | self.by_checksum | self.is_scalar)

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, name: str) -> Numbers:
        """A column of numbers, with NaN for NULL."""
        if name not in self._numbers:
            column = self.table[name]
            is_empty = column.null_count == len(self)
            self._numbers[name] = np.broadcast_to(np.nan, len(self)) if is_empty else columns.numbers(column)
        return self._numbers[name]

    def has(self, name: str) -> Flags:
        return columns.flags(pc.is_valid(self.table[name]))

    def codes(self, name: str) -> tuple[NDArray[np.int32], list[Any]]:
        if name not in self._codes:
            self._codes[name] = columns.codes(self.table[name])
        return self._codes[name]

    def mapped(self, name: str, function: Callable[[Any], Any], dtype: type = float) -> NDArray[Any]:
        """A function of a column of words, called once for each distinct word."""
        codes, words = self.codes(name)
        return np.array([function(word) for word in words], dtype)[codes]

    def among(self, name: str, *words: str) -> Flags:
        return self.mapped(name, lambda word: word in words, bool)

    def like(self, name: str, wanted: Sequence[str]) -> Flags:
        """Whether a column matches any of the patterns, in any letter case."""
        return self.mapped(name, lambda word: patterns.matches_any(wanted, word or ""), bool)

    def equal(self, first: str, second: str) -> Flags:
        return columns.flags(pc.equal(self.table[first], self.table[second]))

    def take(self, name: str, where: Indices) -> list[Any]:
        values: list[Any] = self.table[name].take(pa.array(where, pa.int64())).to_pylist()
        return values

    @cached_property
    def round_off(self) -> Numbers:
        """Of the coarser of a row's two dtypes; 0 for integers."""
        coarser: Numbers = np.maximum(*(self.mapped(name, dtypes.round_off) for name in ("dtype", "golden_dtype")))
        return coarser

    @cached_property
    def is_discrete(self) -> Flags:
        """Integers and booleans on both sides."""
        sides = [self.mapped(name, dtypes.is_discrete, bool) for name in ("dtype", "golden_dtype")]
        discrete: Flags = sides[0] & sides[1] & ~self.is_scalar & ~self.has("round_off")
        return discrete

    @cached_property
    def is_real(self) -> Flags:
        """Tensors of real numbers, compared by their values or their statistics."""
        return (self.by_values | self.by_statistics) & ~self.is_discrete & ~self.is_check

    @cached_property
    def reach(self) -> Numbers:
        """The golden's largest absolute value."""
        return np.maximum(np.abs(self["golden_min"]), np.abs(self["golden_max"]))

    @cached_property
    def axes(self) -> Numbers:
        return columns.numbers(pc.list_value_length(self.table["shape"]), null=0)

    @cached_property
    def size(self) -> Numbers:
        """The elements that were compared."""
        logs = np.log(np.maximum(columns.numbers(pc.list_flatten(self.table["shape"])), 1))
        of_shape = np.exp(np.bincount(np.repeat(np.arange(len(self)), self.axes.astype(int)), logs, len(self)))
        return np.maximum(np.where(np.isnan(self["n"]), of_shape.round(), self["n"]), 1)

    @cached_property
    def last_axis(self) -> Numbers:
        sizes = np.append(1, columns.numbers(pc.list_flatten(self.table["shape"])))
        return np.where(self.axes > 0, np.maximum(sizes[np.cumsum(self.axes).astype(int)], 1), 1)
