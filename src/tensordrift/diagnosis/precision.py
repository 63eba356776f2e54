"""The precision that a run computes in, which may be coarser than its tensors' dtypes."""

from typing import NamedTuple

import numpy as np

from tensordrift.diagnosis.calls import Calls
from tensordrift.diagnosis.deviations import Deviations
from tensordrift.diagnosis.rows import Flags, Numbers, Rows
from tensordrift.settings import Rules
from tensordrift.tensors import dtypes

_FLOAT32 = dtypes.round_off("float32")
_FLOAT16_STEP, _MOST_SUBNORMAL = 2.0**-24, 0.03
_NARROW = ("bfloat16", "float16")
_WIDE_FLOOR, _WIDE_BOUND = 16, 125  # times: float32 and float64 sums differ by their order
_MOST = 0.7
_COMMON = 0.25  # a 16-bit dtype in this share of the outputs, or in any product, is the run's, as under autocast
_OPERAND_ROUNDING = (0.25, 1.6)  # the error of one product whose operands were rounded, in round-offs


class Noise(NamedTuple):
    floor: Numbers  # for each row, the error that its op may add by rounding
    bound: Numbers  # and the most that it may have when nothing is known of what came before it
    notes: list[str]


def noise(rows: Rows, calls: Calls, off: Deviations, rules: Rules) -> Noise:
    working, notes = (_round_off(rules.precision), []) if rules.precision else _estimate(rows, off)
    own = np.fmax(rows.round_off, rows["round_off"])
    of_op = calls.largest(own, rows.compared & ~rows.is_check)[calls.of_row]
    # Updates bring the working precision's noise into weights of any dtype.
    stored = np.maximum(rows.round_off, working * (rows.is_parameter & (rows["step"] > 0)))
    for name in _NARROW:  # a weight may have been saved wider than it was held
        if _round_off(name) == working:
            stored = np.where(_fits(rows, "target", name), np.maximum(stored, working), stored)
    unit = np.select(
        [rows.is_discrete | rows.by_checksum, rows.is_parameter | rows.is_check, rows.is_scalar],
        [0, stored, max(working, _FLOAT32)],
        np.maximum(np.where(rows.is_output, of_op, own), working),
    )
    # Below its normal range, float16 keeps fewer digits.
    subnormal = np.minimum(np.nan_to_num(_FLOAT16_STEP / 2 / off.magnitude, posinf=0), _MOST_SUBNORMAL)
    unit = np.maximum(unit, subnormal * (rows.is_real & rows.among("dtype", "float16")))
    wide = unit <= _FLOAT32
    bound = unit * rules.margins.bound * np.where(wide, _WIDE_BOUND, 1)
    return Noise(unit * np.where(wide, _WIDE_FLOOR, 1), bound, notes)


def _round_off(precision: str) -> float:
    return dtypes.round_off("float16" if precision == "tfloat32" else precision)


def _estimate(rows: Rows, off: Deviations) -> tuple[float, list[str]]:
    outputs = rows.compared & rows.is_output & (rows.round_off > 0) & ~off.identical
    for chosen, share in (outputs, _COMMON), (outputs & rows.is_product, 0):
        for name in _NARROW:
            if np.count_nonzero(rows.round_off[chosen] == _round_off(name)) > share * np.count_nonzero(chosen):
                return _round_off(name), []
    remedy = "so that was taken for the working precision. Set rules.precision to float32 to hold the run to that."
    if widened := _saved_wider(rows, off):
        return _round_off(widened), [f"The target's float32 tensors hold {widened} values, {remedy}"]
    if hidden := _hidden_in_products(rows, off):
        return _round_off(hidden), [f"Every product is as far off as {hidden} makes it, {remedy}"]
    return 0.0, []


def _saved_wider(rows: Rows, off: Deviations) -> str | None:
    """NumPy has no bfloat16, so people save it as float32. Then most tensors' extremes end in zeros, on one side."""
    telling = rows.is_real & rows.is_output & (rows.round_off == _FLOAT32) & (off.total > 0)
    telling &= rows["target_min"] < rows["target_max"]
    for name in _NARROW if telling.any() else ():
        if np.mean((_fits(rows, "target", name) & ~_fits(rows, "golden", name))[telling]) > _MOST:
            return name
    return None


def _fits(rows: Rows, side: str, dtype: str) -> Flags:
    extremes = np.array([rows[f"{side}_min"], rows[f"{side}_max"]])
    fits: Flags = (extremes.astype(dtypes.to_numpy(dtype)).astype(float) == extremes).all(0)
    return fits


def _hidden_in_products(rows: Rows, off: Deviations) -> str | None:
    """Devices round the operands of float32 products. Then the very first is off by one rounding, and more piles up."""
    forward = rows.by_values & rows.is_ordered & rows.is_output & ~rows.is_backward
    products = forward & (rows.round_off == _FLOAT32) & rows.is_product
    errors = off.total[products]
    if len(errors) < 4 or np.median(errors[1:]) < 1.15 * errors[0] or rows["err_alignment"][products][0] > 0.9:
        return None
    low, high = _OPERAND_ROUNDING
    return next((name for name in ("tfloat32", "bfloat16") if low < errors[0] / _round_off(name) < high), None)
