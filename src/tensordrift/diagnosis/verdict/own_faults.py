"""The faults that recomputing finds: which rows they are, and their evidence."""

import math
from collections import Counter

import numpy as np

from tensordrift.diagnosis.arrays import Flags, Indices, looked_up
from tensordrift.diagnosis.graph.calls import Calls
from tensordrift.diagnosis.measures.own_errors import OwnErrors
from tensordrift.diagnosis.rows import Row, Rows
from tensordrift.diagnosis.verdict.wording import Described, percent
from tensordrift.diagnosis.whole import AT_ONCE, Whole
from tensordrift.recomputing.tally import SLICE
from tensordrift.vocabulary import Kind

_FEWEST_ALIKE = 4
_LARGE = 0.1


def without_echoes(failed: Flags, born: Flags, calls: Calls) -> Flags:
    """Return the rows that fail, less those of a module around a faulty op, and the gradients of a faulty op.

    `born` marks the faults that were found in other ways.
    """
    faulty = calls.any(failed | born)
    around = calls.encloses(faulty)
    echoes: Flags = around | looked_up(around | faulty, calls.forward)
    return np.logical_and(failed, ~echoes[calls.of_row])


def alike(rows: Rows, own: OwnErrors, faults: Indices, whole: Whole = AT_ONCE) -> tuple[Indices, str]:
    """Return the faults that are one, as most of the run's products are off in the same way; and a few words on it."""
    products = faults[own.is_product[faults]]
    kinds = rows.take("local_kind", products)
    counts = Counter(zip(kinds, rows.is_backward[products].tolist(), strict=True))
    totals = [int(np.sum(own.is_product & (rows.is_backward == is_backward))) for is_backward in (False, True)]
    kind, words = whole.agreed("products that are off alike", _commonest, (counts, totals))
    return (products[np.array([each == kind for each in kinds], bool)] if words else faults[:0]), words


def _commonest(slices: list[tuple[Counter[tuple[str | None, bool]], list[int]]]) -> tuple[str | None, str]:
    """Return the commonest kind of the faulty products, with words on it if most products of a pass have it."""
    counts, by_kind = sum((each for each, _ in slices), Counter()), Counter[str | None]()
    for (kind, _), count in counts.items():
        by_kind[kind] += count
    for kind, _ in by_kind.most_common(1):
        for is_backward in False, True:
            count, total = counts[kind, is_backward], sum(totals[is_backward] for _, totals in slices)
            if count >= _FEWEST_ALIKE and 2 * count > total:
                whom = "products" + " in the backward pass" * is_backward
                return kind, f"{count:,} of the run's {total:,} {whom} are off alike, and first this"
    return None, ""


def describe_own(row: Row, own: OwnErrors, at: int, compared: Described | None) -> Described:
    """Return the kind, evidence and cause of an op's own error. `compared` is what the golden shows of the row."""
    evidence = _evidence(row, float(own.ratio[at]), float(own.worst[at]))
    kind, before, words = compared or (Kind.UNEXPLAINED, "", None)
    # Of a large scale, the golden also tells whether it is a familiar one.
    is_named = kind in (Kind.CONSTANT, Kind.NONFINITE) or (kind == row["local_kind"] and row["local_rel_l2"] > _LARGE)
    if row["local_kind"] and not is_named:
        kind, words = Kind(row["local_kind"]), row["local_cause"]
    return kind, f"{before}; {evidence}" if before else evidence, words


def rank_of(row: Row) -> int | None:
    """Return the rank to blame. The row of a sharded run has none of its own."""
    rank: int | None = row["local_rank"] if row["rank"] is None else row["rank"]
    return rank


def _evidence(row: Row, ratio: float, worst: float) -> str:
    words = f"its own error is {percent(row['local_rel_l2'])}, {_times(ratio)} its rounding"
    if worst > ratio:
        which = "token" if row["local_token"] > row["local_channel"] else "channel"
        words += f", and {_times(worst * SLICE)} in its worst {which}"
    return words


def rounded_buffer(name: str) -> str:
    return f"its buffer {name.rpartition('.')[2]} was rounded to 16 bits, as model.to(dtype) does"


def _times(ratio: float) -> str:
    return f"{ratio:,.{int(ratio < 10)}f} times" if math.isfinite(ratio) and ratio < 1e9 else "far beyond"
