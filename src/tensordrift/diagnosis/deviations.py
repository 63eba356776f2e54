"""How far off each row is, as numbers that mean the same whatever the evidence."""

import math
from dataclasses import dataclass

import numpy as np

from tensordrift.diagnosis import arguments
from tensordrift.diagnosis.rows import Flags, Numbers, Rows
from tensordrift.tensors import dtypes

_MOST = 1e6  # a relative error against a golden of zeros; only NaN and Inf count as infinite
_SPARSE = 0.2  # the share of the elements that carry the error, at most; noise spreads over 0.64
_EXTREMES = 3  # a change in the minimum or the maximum counts this many times less than one in the norm
_SIX_DIGITS = 1e-5
_MASKED_BELOW = 0.97  # of a dtype's lowest number: a mask with a score added


@dataclass(frozen=True)
class Deviations:
    """All are relative to the golden's size, but for `rmse` and `magnitude`."""

    identical: Flags
    total: Numbers  # the relative L2 error, or the best stand-in for it
    scaled: Numbers  # the part of it that lies along the golden, with its sign
    shifted: Numbers  # the part of it that is the same in every element
    mean_row: Numbers
    worst_row: Numbers
    rmse: Numbers
    is_sparse: Flags  # few elements carry the error
    magnitude: Numbers  # the golden's root mean square


def deviations(rows: Rows) -> Deviations:
    magnitude = np.nan_to_num(rows["golden_norm"] / np.sqrt(rows.size), posinf=0)
    same_checksum = rows.equal("target_checksum", "golden_checksum")
    same_scalar = rows.equal("target_value", "golden_value")
    total = np.select(
        [rows.by_values, rows.by_checksum, rows.is_scalar, rows.by_statistics],
        [_of_values(rows), ~same_checksum, arguments.errors(rows, ~same_scalar), _of_statistics(rows)],
        0.0,
    )
    identical = (rows.by_values & (rows["n_diff"] == 0)) | (rows.by_checksum & same_checksum)
    identical |= rows.is_scalar & same_scalar

    def of_values(measure: Numbers) -> Numbers:
        return np.where(rows.by_values, np.clip(np.nan_to_num(measure), -_MOST, _MOST), 0.0)

    shift = (rows["target_mean"] - rows["golden_mean"]) / magnitude
    return Deviations(
        identical,
        total,
        of_values(rows["err_alignment"] * total),
        of_values(np.clip(shift, -total, total)),
        of_values(rows["mean_row_err"]),
        of_values(rows["max_row_err"]),
        np.where(np.isnan(rows["rmse"]), np.minimum(total, _MOST) * magnitude, rows["rmse"]),
        (rows["mean_abs_err"] / rows["rmse"]) ** 2 < _SPARSE,
        magnitude,
    )


def _of_values(rows: Rows) -> Numbers:
    broken = (rows["n_nonfinite_diff"] > 0) | np.isnan(rows["rel_l2"])
    return np.where(broken, math.inf, np.minimum(rows["rel_l2"], _MOST))


def _of_statistics(rows: Rows) -> Numbers:
    """The largest change in the norm, the mean and the extremes. Each is a lower bound of the error, at best."""
    target, golden = (
        {name: rows[f"{side}_{name}"] for name in ("min", "max", "mean", "norm")} for side in ("target", "golden")
    )
    floors = [_MASKED_BELOW * rows.mapped(name, dtypes.lowest) for name in ("dtype", "golden_dtype")]
    masked = {name: (target[name] <= floors[0]) & (golden[name] <= floors[1]) for name in ("min", "max")}
    broken = np.zeros(len(rows), bool)
    for name in ("min", "max"):
        given = rows.has(f"target_{name}") & rows.has(f"golden_{name}")
        matched = (target[name] == golden[name]) | (np.isnan(target[name]) & np.isnan(golden[name])) | masked[name]
        broken |= given & ~matched & ~(np.isfinite(target[name]) & np.isfinite(golden[name]))
    # A side that was measured from its values has its statistics over the finite ones.
    for side, other in (("target", golden), ("golden", target)):
        counted = rows[f"{side}_nan"] + rows[f"{side}_inf"]
        finite_other = np.isfinite(other["min"]) & np.isfinite(other["max"])
        broken = np.where(counted > 0, finite_other, broken)

    def change(name: str, against: Numbers) -> Numbers:
        difference = np.abs(target[name] - golden[name])
        usable = np.isfinite(difference) & (difference > 0) & ~masked.get(name, masked["min"])
        return np.where(usable, np.fmin(difference / against, _MOST), 0.0)

    reach = np.fmax(*(np.where(masked[name] | np.isinf(golden[name]), 0, np.abs(golden[name])) for name in masked))
    size = np.fmin(golden["norm"] / np.sqrt(rows.size), reach)
    bulk = np.maximum(change("norm", golden["norm"]), change("mean", size))
    # Integers must be equal. But a dump rounds their mean and norm, and a side measured from its values does not.
    bulk[rows.is_discrete & (rows.has("target_nan") != rows.has("golden_nan")) & (bulk < _SIX_DIGITS)] = 0
    extremes = np.maximum(change("min", reach), change("max", reach))
    return np.where(broken, math.inf, np.maximum(bulk, extremes / _EXTREMES))
