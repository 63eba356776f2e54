"""What the minimum, maximum, mean and norm of two tensors tell of their difference."""

import numpy as np

from tensordrift.diagnosis.arrays import Flags, Numbers, medians
from tensordrift.diagnosis.rows import Rows
from tensordrift.diagnosis.table import Table
from tensordrift.tensors import dtypes

_EXTREMES = 3  # a change in the minimum or the maximum counts this many times less than one in the norm
_SIX_DIGITS = 1e-5
_MASKED_BELOW = 0.97  # of a dtype's lowest number: a mask with a score added

# On a CPU, PyTorch's norm adds squares one by one in float32, in eight lanes. These are errors for 2^24 elements.
_FLOAT32_TERMS = 2.0**24
_WORST_NORM = 1 / 32  # it grows as the size
_LEAST_NORM = 6e-5  # a tenth of the usual error, which grows as the size to the power of 1.5
_FEWEST_SUMMED = 1024

Statistics = dict[str, Numbers]  # of one side


def moved(rows: Rows) -> tuple[Numbers, Flags]:
    """Return each row's largest relative change, at best a lower bound of its error; and where NaN or Inf differ."""
    changes, broken = np.empty(len(rows), np.float32), np.empty(len(rows), bool)
    slack = norm_slack(rows)
    for where, block in rows.blocks():
        changes[where], broken[where] = _moved(block, rows.size[where], rows.is_discrete[where], slack[where])
    return changes, broken


def norm_slack(rows: Rows) -> Numbers:
    """Return how far each row's two norms may differ because the dumpers summed them differently.

    That is at most size x round-off / 32. It is less where most tensors of about that size show that they summed alike.
    """
    slack = np.zeros(len(rows), np.float32)
    where = np.flatnonzero(rows.by_statistics & ~rows.is_discrete & (rows.size >= _FEWEST_SUMMED))
    if len(where):
        terms, classes = rows.size[where] / _FLOAT32_TERMS, (np.log2(rows.size[where]) / 2).astype(np.uint8)
        shown = np.abs(rows["target_norm"][where] / rows["golden_norm"][where] - 1) / (_LEAST_NORM * terms**1.5)
        slack[where] = _WORST_NORM * terms * np.minimum(medians(shown, classes, np.isfinite(shown)), 1)[classes]
    return slack


def _moved(rows: Table, size: Numbers, is_discrete: Flags, slack: Numbers) -> tuple[Numbers, Flags]:
    target, golden = (
        {name: rows[f"{side}_{name}"] for name in ("min", "max", "mean", "norm")} for side in ("target", "golden")
    )
    floors = [_MASKED_BELOW * rows.mapped(name, dtypes.lowest) for name in ("dtype", "golden_dtype")]
    masked = {name: (target[name] <= floors[0]) & (golden[name] <= floors[1]) for name in ("min", "max")}

    def change(name: str, against: Numbers) -> Numbers:
        difference = np.abs(target[name] - golden[name])
        usable = np.isfinite(difference) & (difference > 0) & ~masked.get(name, masked["min"])
        return np.where(usable, np.fmin(difference / against, np.inf), 0.0)

    reach = np.fmax(*(np.where(masked[name] | np.isinf(golden[name]), 0, np.abs(golden[name])) for name in masked))
    magnitude = np.fmin(golden["norm"] / np.sqrt(size), reach)
    bulk = np.maximum(change("norm", golden["norm"]) - slack, change("mean", magnitude))
    # Integers must be equal. But a dump rounds their mean and norm, and a side measured from its values does not.
    bulk[is_discrete & (rows.has("target_nan") != rows.has("golden_nan")) & (bulk < _SIX_DIGITS)] = 0
    extremes = np.maximum(change("min", reach), change("max", reach))
    return np.maximum(bulk, extremes / _EXTREMES), _broken(rows, target, golden, masked)


def _broken(rows: Table, target: Statistics, golden: Statistics, masked: dict[str, Flags]) -> Flags:
    broken = np.zeros(len(rows), bool)
    for name in ("min", "max"):
        given = rows.has(f"target_{name}") & rows.has(f"golden_{name}")
        matched = (target[name] == golden[name]) | (np.isnan(target[name]) & np.isnan(golden[name])) | masked[name]
        broken |= given & ~matched & ~(np.isfinite(target[name]) & np.isfinite(golden[name]))
    # A side that was measured from its values has its statistics over the finite ones.
    for side, other in (("target", golden), ("golden", target)):
        counted = rows[f"{side}_nan"] + rows[f"{side}_inf"]
        broken = np.where(counted > 0, np.isfinite(other["min"]) & np.isfinite(other["max"]), broken)
    return broken
