"""Dumps of statistics as an outline and its numbers. The ranks of a job repeat the outline, which is then read once.

This works on the text as msprobe lays it out. It never explains a flaw: the ordinary reader does that.
"""

import re
from itertools import compress
from operator import methodcaller, ne
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pydantic_core import from_json

from tensordrift import columns, storage
from tensordrift.files import read_bytes
from tensordrift.formats.msprobe.calls import read_parents, read_sources
from tensordrift.formats.msprobe.layout import ops_of
from tensordrift.formats.msprobe.names import parse_name
from tensordrift.formats.msprobe.values import Leaves
from tensordrift.formats.records import Op, limit_ops
from tensordrift.vocabulary import Phase

Flags = NDArray[np.bool_]

_RECORD, _GAP = b'\n  "', b"\0"  # how a record begins; what an outline has in the place of a tensor's statistics
_SIZE = rb"(?:[1-9]\d{0,17}+|0)(?:\.\d++)?+(?:e[-+]\d\d)?+"
_STATISTICS = re.compile(  # a rare first letter halves the search
    rb'Max(?<="Max)": (-?%b),\n   ++"Min": (-?%b),\n   ++"Mean": (?:(-?%b)|null),\n   ++"Norm": (?:(%b)|null)(?=,?\n)'
    % ((_SIZE,) * 4)
)
_PLACES = b'Max": %d.0, "Min": %d.0, "Mean": %d.0, "Norm": %d.0'


class IrregularError(ValueError):
    """The dump must be read in the ordinary way."""


class Text(NamedTuple):
    """A dump.json, cut into its header and its records."""

    folder: str
    header: bytes
    records: list[bytes]
    outlines: list[bytes]  # the records, less their statistics
    numbers: pa.Array  # those statistics, four a tensor
    firsts: NDArray[np.int64]  # each record's first number, and then the end

    @classmethod
    def of(cls, folder: str) -> "Text":
        content = read_bytes(f"{folder}/dump.json")
        header, *records = content.split(_RECORD)
        require(header.endswith(b'"data": {') and b'"task": "statistics"' in header and b'"level": "d' not in header)
        require(_GAP not in content and b'"md5"' not in records[0] and not storage.exists(f"{folder}/debug.json"))
        parts = _STATISTICS.split(content)
        outlines = _GAP.join(parts[::5]).split(_RECORD)[1:]
        del parts[::5]
        counts = np.fromiter(map(methodcaller("count", _GAP), outlines), np.int64)
        numbers = pa.array(parts, pa.binary()).cast(pa.float64())
        return cls(folder, header, records, outlines, numbers, 4 * np.append(0, counts.cumsum()))


class Outline:
    """What the dumps of several ranks share. In its `ops`, each statistic is its own place among `numbers`."""

    def __init__(self, text: Text) -> None:
        self.firsts, self._header, self._outlines = text.firsts, text.header, text.outlines
        notes: list[str] = []
        self._calls = read_parents(text.folder, notes), read_sources(text.folder, notes)
        form = _RECORD.join([text.header, *text.outlines]).replace(b"%", b"%%").replace(_GAP, _PLACES)
        document = from_json(form % tuple(range(len(text.numbers))), cache_strings="keys")
        numbers = {name: number for number, name in enumerate(document["data"])}
        require(len(numbers) == len(text.records) and not notes)
        self.ops = self._ops_of(document, text.folder)
        self.records = np.array([numbers[op.name] for op in self.ops])  # of each op
        self._forwards = {op.name: op.forward for op in self.ops}
        self._is_module = np.array(
            [not (n := parse_name(name)).is_api and n.phase is Phase.FORWARD for name in numbers]
        )
        # Some records mean more than their text, or hold statistics of another form. The last closes the document.
        self._is_special = np.array([b'"M' in outline or b'"N' in outline for outline in text.outlines])
        self._is_special[[-1, *(numbers[op.name] for op in self.ops if op.communication or _has_place(op))]] = True

    def differing(self, text: Text) -> Flags:
        """Return which of a dump's records the outline cannot stand for."""
        require(text.header == self._header and len(text.outlines) == len(self._outlines))
        differs: Flags = np.fromiter(map(ne, text.outlines, self._outlines), bool) | self._is_special
        # A module's input that equals its output may have been overwritten.
        owners = np.repeat(np.arange(len(differs)), np.diff(text.firsts) // 4)
        keys = np.c_[columns.numbers(text.numbers).reshape(-1, 4)[:, :2], owners][self._is_module[owners]]
        keys = keys[np.lexsort(keys.T)]
        differs[keys[1:, 2][(keys[1:] == keys[:-1]).all(1)].astype(int)] = True
        return differs

    def read(self, text: Text, chosen: Flags) -> list[Op]:
        """Return the ops of the chosen records, among which is the last."""
        content = _RECORD.join([text.header, *compress(text.records, chosen.tolist())])
        ops = self._ops_of(from_json(content, cache_strings="keys"), text.folder)
        return [op._replace(forward=self._forwards.get(op.name)) if op.forward else op for op in ops]

    def statistics(self, text: Text, places: pa.Array, records: NDArray[np.int64]) -> pa.Array:
        """Return a dump's statistics, from their places in the outline and the records that hold them."""
        moved = pa.array((text.firsts - self.firsts)[records])
        return text.numbers.take(pc.add(places.cast(pa.int64()), moved))

    def _ops_of(self, document: dict[str, dict[str, object]], folder: str) -> list[Op]:
        limit_ops(len(document["data"]))
        ops = ops_of(document["data"], Leaves(folder, document), *self._calls)
        require(not any(tensor.view for op in ops for tensor in op.tensors))
        return ops


def calls_of(folder: str) -> list[bytes | None]:
    """Return the files that name a dump's ops. Dumps can share an outline only if these are the same."""
    paths = f"{folder}/construct.json", f"{folder}/stack.json"
    return [read_bytes(path) if storage.exists(path) else None for path in paths]


def require(condition: object) -> None:
    if not condition:
        raise IrregularError


def _has_place(op: Op) -> bool:
    """Return whether one of the op's tensors was read with its folder or its rank."""
    return any(tensor.damage or tensor.cuts is not None for tensor in op.tensors)
