"""The precision that a run computes in, which may be coarser than its tensors' dtypes."""

from typing import NamedTuple

import numpy as np

from tensordrift.diagnosis.arrays import Flags, Numbers, narrow
from tensordrift.diagnosis.graph.calls import Calls
from tensordrift.diagnosis.measures import extremes
from tensordrift.diagnosis.measures.errors import Errors
from tensordrift.diagnosis.measures.recomputed import Recomputed, Shared
from tensordrift.diagnosis.rows import Rows
from tensordrift.settings import Rules
from tensordrift.tensors import dtypes

_FLOAT32, _BFLOAT16 = dtypes.round_off("float32"), dtypes.round_off("bfloat16")
_WIDE_FLOOR, _WIDE_BOUND = 16, 125  # times: float32 and float64 sums differ by their order
_MOST_SUBNORMAL = 0.03
_NARROW = ("bfloat16", "float16")
_COMMON = 0.25  # a 16-bit dtype in this share of the outputs, or in any product, is the run's, as under autocast
_MOST = 0.7  # of the outputs

_REMEDY = "so that was taken for the working precision. Set rules.precision to float32 to hold the run to that."

# What shows that the operands of all products were rounded, where few were recomputed.
_FEWEST_PRODUCTS = 4
_OPERAND_ROUNDING = (0.25, 1.6)  # the error of the first, in round-offs
_MOST_ALIGNED = 0.9  # with the golden, or that error is a wrong scale
_PILING_UP = 1.15  # the error of the later ones, against it


class Noise(NamedTuple):
    floor: Numbers  # for each row, the error that its op may add by rounding
    bound: Numbers  # and the most that it may have when nothing is known of what came before it
    is_coarse: Flags  # it is, or comes of, a float of 8 bits or fewer
    of_any_op: float  # the round-off of the working precision, if that is not of the products alone; or 0
    notes: list[str]


def noise(rows: Rows, calls: Calls, errors: Errors, rules: Rules, own: Recomputed) -> Noise:
    """Return each row's noise, from the coarsest of its dtypes, its op's dtypes and the run's working precision."""
    stored = rows.round_off()
    working, notes = (_round_off(rules.precision), []) if rules.precision else _estimate(rows, errors, stored)
    of_any_op = 0 if rules.precision == "tfloat32" else working
    if own.shared:
        notes.append(own.shared.note)
    if not (working or rules.precision):
        working = _of_products(rows, errors, stored, own, notes)
    of_row = narrow(np.fmax(stored, rows["round_off"]))
    of_op = calls.largest(of_row, rows.compared & ~rows.is_cross_check)[calls.of_row]
    rounding = np.maximum(np.where(rows.is_output, of_op, of_row), working)
    rounding[rows.is_scalar] = max(working, _FLOAT32)

    # Updates bring the working precision's noise into weights of any dtype. One may also be saved widened.
    as_stored, touched = rows.is_parameter | rows.is_cross_check, rows.is_parameter & rows.is_trained
    for name in _NARROW:
        if _round_off(name) == working:
            touched |= _fits(rows, "target", name, as_stored & (stored < working))
    np.copyto(rounding, stored, where=as_stored)
    rounding[touched] = np.maximum(rounding[touched], working)
    rounding[rows.is_exact] = 0

    is_coarse, wide = rounding > _BFLOAT16, rounding <= _FLOAT32
    np.maximum(rounding, _below_normal_range(rows, errors), out=rounding)
    floor, bound = (np.where(wide, times * rounding, rounding) for times in (_WIDE_FLOOR, _WIDE_BOUND))
    bound *= rules.margins.bound
    # Values of 8 bits are rounded once, from 16-bit arithmetic at worst, unless all ops are declared so coarse.
    roundings = rules.margins.gain if working > _BFLOAT16 else 1
    bound[is_coarse] = rules.margins.bound * _BFLOAT16 + roundings * rounding[is_coarse]
    return Noise(floor, bound, is_coarse, of_any_op, notes)


def _below_normal_range(rows: Rows, errors: Errors) -> Numbers:
    """Return the rounding of a tensor that is so small that its dtype keeps fewer digits of it, as float16 does."""
    found = np.zeros(len(rows), np.float32)
    for dtype in rows.words("dtype", rows.is_real):
        if (round_off := dtypes.round_off(dtype)) > _FLOAT32:
            where, half_step = rows.is_real & rows.among("dtype", dtype), dtypes.limits(dtype)["tiny"] * round_off
            most = max(_MOST_SUBNORMAL, 2 * round_off)
            found[where] = np.minimum(np.nan_to_num(half_step / errors.golden_rms[where], posinf=0), most)
    return found


def of_dtypes(rows: Rows, rules: Rules) -> float:
    """Return the round-off that any op of a dump may have, as far as the settings and its own dtypes tell; or 0."""
    if rules.precision:
        return 0 if rules.precision == "tfloat32" else _round_off(rules.precision)
    return _common(rows, rows.round_off(), rows.compared)


def _common(rows: Rows, stored: Numbers, counted: Flags) -> float:
    outputs = rows.compared & rows.is_output & (stored > 0) & counted
    for chosen, share in (outputs, _COMMON), (outputs & rows.is_product, 0):
        for name in _NARROW:
            if np.count_nonzero(chosen & (stored == _round_off(name))) > share * np.count_nonzero(chosen):
                return _round_off(name)
    return 0


def _round_off(precision: str) -> float:
    return dtypes.round_off("float16" if precision == "tfloat32" else precision)


def _estimate(rows: Rows, errors: Errors, stored: Numbers) -> tuple[float, list[str]]:
    """Return the round-off of the working precision, or 0 if the dtypes tell it; and a note if that is a guess."""
    if common := _common(rows, stored, ~errors.identical):
        return common, []
    singles = rows.is_output & (stored == _FLOAT32)
    if widened := _saved_wider(rows, singles & rows.is_real & (errors.total > 0)):
        return _round_off(widened), [f"The target's float32 tensors hold {widened} values, {_REMEDY}"]
    return 0.0, []


def _of_products(rows: Rows, errors: Errors, stored: Numbers, own: Recomputed, notes: list[str]) -> float:
    """Return the round-off of the operands of a float32 run's products, or 0; and add a note if that is a guess."""
    if own.shared:
        return _round_off(own.shared.precision) if own.shared.precision in ("tfloat32", *_NARROW) else 0
    singles = rows.is_output & (stored == _FLOAT32)
    forward = singles & rows.is_product & rows.by_values & ~rows.is_backward
    most_were_recomputed = 2 * np.count_nonzero(forward[own.where]) > np.count_nonzero(forward)
    if most_were_recomputed or not (hidden := _hidden_in_products(rows, errors, singles)):
        return 0
    own.shared = Shared(hidden, truncates=False, of_convolutions=False)  # it holds for the few that were
    notes.append(f"Every product is as far off as {hidden} makes it, {_REMEDY}")
    return _round_off(hidden)


def _saved_wider(rows: Rows, differing: Flags) -> str | None:
    """Return the 16-bit dtype that holds most of the target's extremes exactly, as if it was saved widened."""
    telling = differing & (rows["target_min"] < rows["target_max"])
    for name in _NARROW:
        only_target = _fits(rows, "target", name, telling) & ~_fits(rows, "golden", name, telling)
        if np.count_nonzero(only_target) > _MOST * np.count_nonzero(telling):
            return name
    return None


def _fits(rows: Rows, side: str, dtype: str, chosen: Flags) -> Flags:
    """Return the chosen rows whose extremes the dtype holds exactly."""
    fits = chosen.copy()
    for name in ("min", "max") if chosen.any() else ():
        extremes = rows[f"{side}_{name}"][chosen]
        fits[chosen] &= extremes.astype(dtypes.to_numpy(dtype)).astype(float) == extremes
    return fits


def _hidden_in_products(rows: Rows, errors: Errors, singles: Flags) -> str | None:
    """Return the precision that products round their operands to: the first is off by one rounding, later ones more."""
    if extremes.show_tf32(rows, singles):
        return "tfloat32"
    products = singles & rows.is_product & rows.by_values & rows.is_ordered & ~rows.is_backward
    found = errors.total[products]
    if len(found) < _FEWEST_PRODUCTS or np.median(found[1:]) < _PILING_UP * found[0]:
        return None
    if rows["err_alignment"][products][0] > _MOST_ALIGNED:
        return None
    low, high = _OPERAND_ROUNDING
    return next((name for name in ("tfloat32", "bfloat16") if low < found[0] / _round_off(name) < high), None)
