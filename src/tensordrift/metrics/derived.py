"""The metric columns of the `tensors` table, each defined once, from a tensor's merged sums."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensordrift.metrics.sums import Sums, ratio

Column = tuple[NDArray[Any], NDArray[np.bool_]]  # values, and where they are defined

_ALWAYS = ("n", "n_masked", "n_diff", "n_nonfinite_diff", "target_nan", "target_inf", "golden_nan", "golden_inf")
_WITH_ELEMENTS = (
    *("l2_dist", "max_abs_err", "mean_abs_err", "worst_index", "max_rel_err", "sum_rel_err"),
    *(f"{side}_{name}" for side in ("target", "golden") for name in ("min", "max", "mean", "std", "norm")),
)


def metric_columns(sums: Sums) -> dict[str, Column]:
    n = sums["n"]
    always, filled, off = np.ones(len(sums), bool), n > 0, sums["l2_dist"] > 0
    with np.errstate(all="ignore"):
        return {
            **{name: (sums[name], always) for name in _ALWAYS},
            **{name: (sums[name], filled) for name in _WITH_ELEMENTS},
            "rel_l2": (_rel_l2(sums), always),
            "cosine": _cosine(sums),
            "rmse": (ratio(sums["l2_dist"], np.sqrt(n)), filled),
            "mean_rel_err": (ratio(sums["sum_rel_err"], n), filled),
            "within_1e3": (ratio(sums["n_within_1e3"], n), filled),
            "within_5e3": (ratio(sums["n_within_5e3"], n), filled),
            "err_alignment": (np.clip(sums["err_alignment"], -1, 1), off & (sums["golden_norm"] > 0)),
            "err_concentration": (sums["err_concentration"], off),
            "mean_row_err": (ratio(sums["sum_row_err"], sums["n_rows"]), filled),
            "max_row_err": (sums["max_row_err"], filled),
        }


def at_float16_limit(sums: Sums) -> NDArray[np.bool_]:
    """Whether the target holds Inf or ±65504, at which a device that saturates leaves an overflow."""
    largest = np.where(sums["n"] > 0, np.maximum(sums["target_max"], -sums["target_min"]), 0)
    reached: NDArray[np.bool_] = (sums["target_inf"] > 0) | (largest >= 65504)
    return reached


def _rel_l2(sums: Sums) -> NDArray[np.float64]:
    """‖d‖ / ‖g‖: 0 if both are zero; inf if only g is, or if a NaN or Inf is not matched by the same."""
    finite = np.where(sums["l2_dist"] == 0, 0.0, sums["l2_dist"] / sums["golden_norm"])
    return np.where(sums["n_nonfinite_diff"] > 0, np.inf, finite)


def _cosine(sums: Sums) -> Column:
    """t·g / (‖t‖‖g‖): 1 if both are zero, undefined if one is; NaN if a NaN or Inf is not matched by the same."""
    broken = sums["n_nonfinite_diff"] > 0
    finite = np.where(sums["l2_dist"] == 0, 1.0, np.clip(sums["cosine"], -1, 1))
    return np.where(broken, np.nan, finite), broken | ((sums["target_norm"] == 0) == (sums["golden_norm"] == 0))
