"""Planning once what every rank repeats. The dumps of statistics of one job differ in little but their numbers.

A worker plans one rank-step's outline. For each rank-step it then fills in the numbers, and plans only the records that
differ. The rows are those that planning all of it would give; where that is in doubt, all of it is planned.
"""

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import pyarrow as pa

from tensordrift import columns
from tensordrift.errors import UnreadableError
from tensordrift.formats.msprobe.outlines import Outline, Text, calls_of, require
from tensordrift.formats.records import Op, Statistics, Trace
from tensordrift.pairing.parts import RankStep
from tensordrift.pairing.traces import Paired
from tensordrift.pipeline.stages.rows import coded, tabulate
from tensordrift.store import arrow
from tensordrift.vocabulary import Side

Pair = Callable[[Trace, Trace], Paired]

_OF_RANK_STEP = ("step", "rank", "model", "golden_step", "golden_rank")
_FLAWS = (ValueError, RecursionError, OSError, UnreadableError)  # which the ordinary way then meets, and explains


class _Latest(threading.local):
    run: Path | None = None
    calls: object = None
    template: "_Template | None" = None
    is_tried: bool = False


_LATEST = _Latest()


def repeated_columns(rank_step: RankStep, run: Path, pair: Pair) -> dict[str, pa.Array] | None:
    """Return the columns of a rank-step that has an outline; or None. `run` is the scratch folder."""
    latest, folders = _LATEST, [part.path for part in (rank_step.target, rank_step.golden) if part]
    with suppress(*_FLAWS):
        calls, is_first = list(map(calls_of, folders)), latest.run != run
        if is_first or calls != latest.calls:
            latest.run, latest.calls, latest.template, latest.is_tried = run, calls, None, False
            require(is_first)  # every rank may have ops of its own, so wait to see these again
        require(len(folders) == 2 and (latest.template or not latest.is_tried))
        latest.is_tried = True
        texts = list(map(Text.of, folders))
        latest.template = latest.template or _Template(rank_step, texts, pair)
        return latest.template.filled(rank_step, texts, pair)
    return None


class _Template:
    def __init__(self, rank_step: RankStep, texts: Sequence[Text], pair: Pair) -> None:
        require(len(texts[0].records) == len(texts[1].records))
        self._outlines = ours, theirs = Outline(texts[0]), Outline(texts[1])
        self._calls = _calls(ours.ops)
        self._rows = _rows(rank_step, ours.ops, theirs.ops, pair)
        self._records = ours.records[columns.numbers(self._rows["op_seq"]).astype(int)]  # of each row
        ours.ops = theirs.ops = []  # they take most of the memory

    def filled(self, rank_step: RankStep, texts: Sequence[Text], pair: Pair) -> dict[str, pa.Array]:
        sides = list(zip(self._outlines, texts, strict=True))
        differs = np.logical_or(*(outline.differing(text) for outline, text in sides))
        ours, theirs = (outline.read(text, differs) for outline, text in sides)
        op_seq = np.flatnonzero(differs[self._outlines[0].records])
        require(_calls(ours) == [self._calls[at] for at in op_seq.tolist()])
        fresh = _rows(rank_step, ours, theirs, pair)
        require(len(fresh))
        fresh = arrow.with_columns(fresh, {"op_seq": pa.array(op_seq).take(fresh["op_seq"])})

        is_kept = ~differs[self._records]
        kept, records = self._rows.filter(pa.array(is_kept)), self._records[is_kept]
        own = {name: pa.repeat(fresh[name][0], len(kept)) for name in _OF_RANK_STEP}
        for side, (outline, text) in zip(Side, sides, strict=True):
            names = [f"{side}_{name}" for name in Statistics._fields]
            own |= {name: outline.statistics(text, kept[name], records) for name in names}
        rows = pa.concat_tables([arrow.with_columns(kept, own), fresh], promote_options="default").sort_by("op_seq")
        return coded(
            {name: rows[name].combine_chunks() for name in rows.column_names} | {"seq": pa.arange(0, len(rows))}
        )


def _rows(rank_step: RankStep, ours: Sequence[Op], theirs: Sequence[Op], pair: Pair) -> pa.Table:
    """Return the rows of ops that pair one by one, with nothing to remark: then each op's depend on it alone."""
    require(_calls(ours) == _calls(theirs))
    paired = pair(Trace(ours, ordered=True), Trace(theirs, ordered=True))
    require(not paired.notes and not paired.problems and all(all(both) for op in paired.ops for both in op.tensors))
    found, _ = tabulate(rank_step, paired.ops, paired.ordered, paired.absence)
    return pa.table({name: columns.plain(column) for name, column in found.items()})


def _calls(ops: Sequence[Op]) -> list[tuple[str, str]]:
    return [op[:2] for op in ops]
