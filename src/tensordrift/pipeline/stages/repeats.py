"""Planning once what a dump of statistics repeats: ops that differ only in their names and their numbers.

One op of each outline is planned in the ordinary way, and its rows are copied for the others. They are the rows that
planning every op would give. Where that is in doubt, as when the two sides have other ops, every op is planned.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tensordrift import columns
from tensordrift.errors import UnreadableError
from tensordrift.formats.msprobe.outlines import Calls, Indices, Kinds, Text, require, stand_ins
from tensordrift.formats.records import Statistics, Trace
from tensordrift.pairing.parts import RankStep
from tensordrift.pairing.traces import Paired
from tensordrift.pipeline.stages.rows import coded, of_ops, tabulate
from tensordrift.vocabulary import Side

Pair = Callable[[Trace, Trace], Paired]

_BY_NAME = ("op", "parent", "source", "forward_op")
_FLAWS = (ValueError, RecursionError, OSError, UnreadableError)  # which the ordinary way then meets, and explains


class Repeated(NamedTuple):
    columns: dict[str, pa.Array]
    paired: Paired  # of the ops that stood in for the others


def repeated(rank_step: RankStep, pair: Pair) -> Repeated | None:
    """Return the columns that metadata fills; or None if every op must be planned."""
    with suppress(*_FLAWS):
        if rank_step.may_repeat and rank_step.target and rank_step.golden:
            return _repeated(rank_step, Text.of(rank_step.target.path), Text.of(rank_step.golden.path), pair)
    return None


def _repeated(rank_step: RankStep, target: Text, golden: Text, pair: Pair) -> Repeated:
    require(target.names == golden.names)
    kinds, by_name = _of_calls(Calls.of(target), Calls.of(golden))
    stand_in, is_verbatim = stand_ins(kinds, (target, golden))
    chosen, at = np.unique(stand_in, return_inverse=True)
    ours, theirs = target.read(chosen, is_verbatim), golden.read(chosen, is_verbatim)
    require([op[:2] for op in ours] == [op[:2] for op in theirs])
    paired = pair(Trace(ours, ordered=True), Trace(theirs, ordered=True))
    require(all(all(both) for op in paired.ops for both in op.tensors))
    few, _ = tabulate(rank_step, paired.ops, paired.ordered, paired.absence)

    # A record has one op, or one for each of its transfers. These are the first op and row of each chosen record.
    first_ops = np.array([0, *(n for n in range(1, len(ours)) if ours[n].name != ours[n - 1].name), len(ours)])
    first_rows = np.cumsum([0, *(len(op.tensors) for op in paired.ops)])[first_ops]
    counts = np.diff(first_rows)[at]
    records = np.repeat(np.arange(len(at)), counts)
    rows = pa.array(np.arange(len(records)) + (first_rows[at] - _starts(counts))[records])

    found = {name: column.take(rows) for name, column in few.items()}
    found |= {name: by_name[name].take(pa.array(records)) for name in _BY_NAME}
    found["seq"] = pa.arange(0, len(rows))
    found["op_seq"] = pc.add(found["op_seq"], pa.array((_starts(np.diff(first_ops)[at]) - first_ops[at])[records]))
    ops, names = columns.plain(few["op"]).to_pylist(), columns.plain(found["op"])
    for name in "name", "golden_name":
        ends = [own[len(op) :] for op, own in zip(ops, columns.plain(few[name]).to_pylist(), strict=True)]
        joined = pc.binary_join_element_wise(names, pa.array(ends, pa.string()).take(rows), columns.text(""))
        found |= coded({name: joined})
    is_read = is_verbatim[records]
    for side, text in zip(Side, (target, golden), strict=True):
        moved = pa.array((text.firsts[:-1] - text.firsts[stand_in])[records], mask=is_read)
        for name in (f"{side}_{field}" for field in Statistics._fields):
            places = pc.add(found[name].cast(pa.int64(), safe=False), moved)
            found[name] = pc.if_else(pa.array(is_read), found[name], text.numbers.take(places))
    return Repeated(found, paired)


@lru_cache(maxsize=1)
def _of_calls(target: Calls, golden: Calls) -> tuple[Kinds, dict[str, pa.Array]]:
    golden.places()  # which must be sound
    ops = target.ops()
    return Kinds.of(ops), of_ops(ops, ordered=True)


def _starts(counts: Indices) -> Indices:
    return np.append(0, counts.cumsum())[:-1]
