"""Weights that never moved, in a dump of statistics or checksums. Nothing else of an update shows there."""

import numpy as np
import pyarrow as pa

from tensordrift.diagnosis.arrays import Flags, changes
from tensordrift.diagnosis.table import Table
from tensordrift.tensors import dtypes
from tensordrift.vocabulary import Evidence, Role

_MARKS = ("min", "max", "mean", "norm")
_COLUMNS = [f"{side}_{mark}" for side in ("target", "golden") for mark in (*_MARKS, "checksum")]
_FEWEST = 4  # weights


def unmoved(tensors: pa.Table) -> Flags:
    """Return the weights of each rank-step in which none of the target's has changed, and most of the golden's have."""
    table, found = Table(tensors), np.zeros(len(tensors), bool)
    if len(tensors) == 0 or table["step"].min() == table["step"].max():
        return found
    chosen = table.among("role", Role.PARAMETER) & table.among("evidence", Evidence.STATISTICS, Evidence.CHECKSUM)
    # A small step may be lost in a coarser dtype, or in the digits of its statistics.
    ours, theirs = (table.mapped(name, dtypes.round_off) for name in ("dtype", "golden_dtype"))
    where = np.flatnonzero(table.named(chosen & (ours > 0) & (ours <= theirs) & ~table.has("check_kind"), r"weight$"))
    if not len(where):
        return found
    rows = table.only(where, "name", "step", "rank", "model", *_COLUMNS)
    series = [rows.codes(name)[0] for name in ("name", "rank", "model")]
    order = np.lexsort((rows["step"], *series))
    follows = ~changes(*(each[order] for each in series))
    moved = {}
    for side in "target", "golden":
        marks = [*(np.nan_to_num(rows[f"{side}_{mark}"]) for mark in _MARKS), rows.codes(f"{side}_checksum")[0]]
        moved[side] = changes(*(mark[order] for mark in marks)) & follows
    places = np.stack([rows["step"], *series[1:]], 1)[order]
    rank_steps = np.unique(places, axis=0, return_inverse=True)[1].ravel()
    count, ours, theirs = (np.bincount(rank_steps, each) for each in (follows, moved["target"], moved["golden"]))
    is_still = (ours == 0) & (theirs >= _FEWEST) & (2 * theirs > count)
    found[where[order[is_still[rank_steps] & moved["golden"]]]] = True
    return found
