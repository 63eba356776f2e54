"""The faults that recomputing finds: which rows they are, and their evidence."""

import math

import numpy as np

from tensordrift.diagnosis.arrays import Flags, Indices, looked_up
from tensordrift.diagnosis.graph.calls import Calls
from tensordrift.diagnosis.measures.own_errors import OwnErrors
from tensordrift.diagnosis.rows import Row, Rows
from tensordrift.diagnosis.verdict.wording import Described, percent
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


def alike(rows: Rows, own: OwnErrors, faults: Indices) -> tuple[Indices, str]:
    """Return the faults that are one, as most of the run's products are off in the same way; and a few words on it."""
    products, kinds = faults[own.is_product[faults]], rows.codes("local_kind")[0]
    if len(products):
        same = products[kinds[products] == np.bincount(kinds[products]).argmax()]
        for is_backward in False, True:
            count = np.count_nonzero(rows.is_backward[same] == is_backward)
            total = np.count_nonzero(own.is_product & (rows.is_backward == is_backward))
            if count >= _FEWEST_ALIKE and 2 * count > total:
                whom = "products" + " in the backward pass" * is_backward
                return same, f"{count:,} of the run's {total:,} {whom} are off alike, and first this"
    return faults[:0], ""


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
