"""Dumps of statistics, as the outlines of their records and the numbers in them.

Layers and micro-batches repeat a few outlines, so only one record of each needs to be read. This works on the text as
msprobe lays it out. It never explains a flaw: the ordinary reader does that.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import methodcaller
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pydantic_core import from_json

from tensordrift import columns, storage
from tensordrift.files import open_binary, read_bytes
from tensordrift.formats.msprobe.calls import read_parents, read_sources
from tensordrift.formats.msprobe.layout import op_of, ops_of
from tensordrift.formats.msprobe.names import parse_name
from tensordrift.formats.msprobe.ops import compares_own_tensors, with_gradients_counted_afresh
from tensordrift.formats.msprobe.values import Leaves
from tensordrift.formats.records import Op, limit_ops
from tensordrift.vocabulary import Phase

Indices = NDArray[np.int64]
Flags = NDArray[np.bool_]

_HEAD = 4096
_RECORD, _GAP = b'\n  "', b"\0"  # how a record begins; what an outline has in the place of a tensor's statistics
_SIZE = rb"(?:[1-9]\d{0,17}+|0)(?:\.\d++)?+(?:e[-+]\d\d)?+"
_STATISTICS = re.compile(  # a rare first letter halves the search
    rb'Max(?<="Max)": (-?%b),\n   ++"Min": (-?%b),\n   ++"Mean": (?:(-?%b)|null),\n   ++"Norm": (?:(%b)|null)(?=,?\n)'
    % ((_SIZE,) * 4)
)
_PLACES = b'Max": %d.0, "Min": %d.0, "Mean": %d.0, "Norm": %d.0'


class IrregularError(ValueError):
    """The dump must be read in the ordinary way."""


def require(condition: object) -> None:
    if not condition:
        raise IrregularError


class Text(NamedTuple):
    """A dump.json, cut into its header and its records."""

    folder: str
    header: bytes
    names: tuple[bytes, ...]  # of the records, as JSON spells them
    outlines: tuple[bytes, ...]  # the rest of each, less its statistics
    spelled: list[bytes | None]  # those statistics, four a tensor
    numbers: pa.Array  # the same, as floats
    firsts: Indices  # each record's first number, and then the end

    @classmethod
    def of(cls, folder: str) -> "Text":
        with open_binary(path := f"{folder}/dump.json") as file:
            header, _, start = file.read(_HEAD).partition(_RECORD)
        require(header.endswith(b'"data": {') and b'"task": "statistics"' in header and b'"level": "d' not in header)
        require(b'"md5"' not in start and not storage.exists(f"{folder}/debug.json"))
        require(_GAP not in (content := read_bytes(path)))
        parts = _STATISTICS.split(content)
        records = _GAP.join(parts[::5]).split(_RECORD)[1:]
        del parts[::5]
        limit_ops(len(records))
        names, _, outlines = zip(*map(methodcaller("partition", b'": '), records), strict=True)
        counts = np.fromiter(map(methodcaller("count", _GAP), outlines), np.int64)
        numbers = pa.array(parts, pa.binary()).cast(pa.float64())
        require(len(numbers) == 4 * counts.sum())
        return cls(folder, header, names, outlines, parts, numbers, 4 * np.append(0, counts.cumsum()))

    def read(self, records: Indices, is_verbatim: Flags) -> list[Op]:
        """Return the ops of some records, among which is the last, as that closes the document.

        Unless a record is read verbatim, each of its statistics is its own place among `numbers`.
        """
        texts, maxima = [self.header], set[int]()
        for record in records.tolist():
            outline, places = self.outlines[record].replace(b"%", b"%%"), range(*self.firsts[record : record + 2])
            if is_verbatim[record]:
                spelled = tuple(self.spelled[at] or b"null" for at in places)
                outline = outline.replace(_GAP, _PLACES.replace(b"%d.0", b"%b")) % spelled
            else:
                outline = outline.replace(_GAP, _PLACES) % tuple(places)
                maxima.update(places[::4])
            texts.append(self.names[record] + b'": ' + outline)
        document = from_json(_RECORD.join(texts), cache_strings="keys")
        require(len(document["data"]) == len(records))
        ops = ops_of(document["data"], Leaves(self.folder, document), {}, {})
        tensors = [tensor for op in ops for tensor in op.tensors]
        require(not any(tensor.view or tensor.damage for tensor in tensors))
        require(maxima <= {tensor.statistics.max for tensor in tensors if tensor.statistics})  # all were of tensors
        return ops

    def with_ties(self, among: Flags) -> Indices:
        """Return those of some records in which two tensors have the same maximum or the same minimum."""
        owners = np.repeat(np.arange(len(among)), np.diff(self.firsts) // 4)
        extremes, owners = columns.numbers(self.numbers).reshape(-1, 4)[among[owners], :2], owners[among[owners]]
        ties = []
        for values in extremes.T:
            values = values[np.lexsort((values, owners))]
            ties.append(owners[1:][(values[1:] == values[:-1]) & (owners[1:] == owners[:-1])])
        return np.concatenate(ties)


@dataclass(frozen=True)
class Calls:
    """What names a dump's ops, and tells where each was called. The ranks of a job mostly have equal ones."""

    names: tuple[bytes, ...]
    files: tuple[bytes | None, ...]
    folder: str = field(compare=False)

    @classmethod
    def of(cls, text: Text) -> "Calls":
        paths = f"{text.folder}/construct.json", f"{text.folder}/stack.json"
        return cls(text.names, tuple(read_bytes(path) if storage.exists(path) else None for path in paths), text.folder)

    def places(self) -> tuple[dict[str, str], dict[str, str]]:
        """Return each op's parent, and its source."""
        notes: list[str] = []
        found = read_parents(self.folder, notes), read_sources(self.folder, notes)
        require(not notes)
        return found

    def ops(self) -> list[Op]:
        """Return an op with no tensors for each record."""
        names, (parents, sources) = from_json(b'["%b"]' % b'","'.join(self.names), cache_strings=False), self.places()
        require(len(set(names)) == len(self.names))
        ops = [op_of(name, parse_name(name), (), parents, sources) for name in names]
        require({op.phase for op in ops} <= {Phase.FORWARD, Phase.BACKWARD})
        return with_gradients_counted_afresh(ops)


class Kinds(NamedTuple):
    """Of each record, all that its name has to do with how its tensors are read."""

    numbers: list[int]
    minds_ties: Flags

    @classmethod
    def of(cls, ops: Sequence[Op]) -> "Kinds":
        known: dict[object, int] = {}
        names = [parse_name(op.name) for op in ops]
        numbers = [known.setdefault((n.type, n.phase, n.holds_gradients, n.is_api), len(known)) for n in names]
        return cls(numbers, np.fromiter(map(compares_own_tensors, names), bool))


def stand_ins(kinds: Kinds, texts: Sequence[Text]) -> tuple[Indices, Flags]:
    """Return, for each record, the first that is like it in all of the dumps; and whether it must be read verbatim."""
    firsts: dict[tuple[object, ...], int] = {}
    keys = zip(kinds.numbers, *(text.outlines for text in texts), strict=True)
    groups = np.fromiter(map(firsts.setdefault, keys, own := range(len(kinds.numbers))), np.int64)
    # An outline has kept any statistics of another form, such as NaN.
    odd = [at for at in firsts.values() if any(b'"M' in t.outlines[at] or b'"N' in t.outlines[at] for t in texts)]
    is_verbatim = np.isin(groups, odd)
    for text in texts:
        is_verbatim[text.with_ties(kinds.minds_ties)] = True
    _, first, group = np.unique(np.where(is_verbatim, -1 - np.array(own), groups), True, True)
    return first[group], is_verbatim
