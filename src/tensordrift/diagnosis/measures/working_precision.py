"""The precision that a run computes in, which may be coarser than its tensors' dtypes."""

from typing import NamedTuple

import numpy as np

from tensordrift.diagnosis.arrays import Flags, Numbers
from tensordrift.diagnosis.graph.calls import Calls
from tensordrift.diagnosis.measures import extremes
from tensordrift.diagnosis.measures.common_level import PILES_UP, Level, common_level
from tensordrift.diagnosis.measures.errors import Errors
from tensordrift.diagnosis.measures.recomputed import Recomputed, Shared
from tensordrift.diagnosis.rows import Rows
from tensordrift.diagnosis.table import Table
from tensordrift.settings import Rules
from tensordrift.tensors import dtypes

NARROW = ("bfloat16", "float16")
_FLOAT32 = dtypes.round_off("float32")
_COMMON = 0.25  # a 16-bit dtype in this share of the outputs, or in any product, is the run's, as under autocast

_REMEDY = "so that was taken for the working precision. Set rules.precision to float32 to hold the run to that."
_AS_FAR_OFF = f"The tensors are all as far off as products in {{}} make them, {_REMEDY}"

# What shows that the operands of all products were rounded, where few were recomputed.
_FEWEST_PRODUCTS = 4
_OPERAND_ROUNDING = (0.25, 1.6)  # the error of the first, in round-offs
_MOST_ALIGNED = 0.9  # with the golden, or that error is a wrong scale
_LEAST_LEVEL = 5e-5  # a tenth of TF32's round-off
_UNRELATED = 0.3  # no precision in use gives such an error


class Working(NamedTuple):
    round_off: float = 0  # 0 if each tensor's dtypes tell it
    is_of_products: bool = False  # alone, as TF32 is
    note: str | None = None  # if it is a guess
    hint: str | None = None  # for a run that fails: a coarser one could be the cause


def working_precision(rows: Rows, calls: Calls, errors: Errors, rules: Rules, own: Recomputed) -> Working:
    """Return the precision that was declared; or else that the dtypes, the values, or the errors show."""
    if rules.precision:
        return Working(_round_off(rules.precision), rules.precision == "tfloat32")
    stored = rows.round_off()
    singles = rows.is_output & (stored == _FLOAT32)
    found = Working(_common(rows, stored, ~errors.identical))
    if not found.round_off:
        found = _saved_wider(rows, singles & rows.is_real & (errors.total > 0))
    if len(own) or (rows.is_product & rows.compared & ~rows.is_backward).any():
        return found if found.round_off else _of_products(rows, errors, singles, own)
    level = common_level(rows, calls, errors)
    return _of_level(level, found) if level else found


def of_dtypes(rows: Rows, rules: Rules) -> float:
    """Return the round-off that any op of a dump may have, as far as the settings and its own dtypes tell; or 0."""
    if rules.precision:
        return 0 if rules.precision == "tfloat32" else _round_off(rules.precision)
    return _common(rows, rows.round_off(), rows.compared)


def fits(rows: Table, side: str, dtype: str, chosen: Flags) -> Flags:
    """Return the chosen rows whose extremes the dtype holds exactly."""
    found = chosen.copy()
    for name in ("min", "max") if chosen.any() else ():
        extremes = rows[f"{side}_{name}"][chosen]
        found[chosen] &= extremes.astype(dtypes.to_numpy(dtype)).astype(float) == extremes
    return found


def _round_off(precision: str) -> float:
    return dtypes.round_off("float16" if precision == "tfloat32" else precision)


def _common(rows: Rows, stored: Numbers, counted: Flags) -> float:
    outputs = rows.compared & rows.is_output & (stored > 0) & counted
    for chosen, share in (outputs, _COMMON), (outputs & rows.is_product, 0):
        for name in NARROW:
            if np.count_nonzero(chosen & (stored == _round_off(name))) > share * np.count_nonzero(chosen):
                return _round_off(name)
    return 0


def _saved_wider(rows: Rows, differing: Flags) -> Working:
    """Return the 16-bit dtype that holds the extremes of many float32 tensors exactly, as if they were widened."""
    for name in NARROW if differing.any() else ():
        for side in "target", "golden":
            low, high = rows[f"{side}_min"], rows[f"{side}_max"]
            # Whole numbers and their halves fit any dtype, and clamps, counts and pixels end at them. Logits do not.
            is_round = (low % 0.5 == 0) & (high % 0.5 == 0) & ~rows.has("softmax_kl")
            telling = differing & (low < high) & ~is_round
            if np.count_nonzero(fits(rows, side, name, telling)) > _COMMON * np.count_nonzero(telling):
                return Working(_round_off(name), note=f"The {side}'s float32 tensors hold {name} values, {_REMEDY}")
    return Working()


def _of_products(rows: Rows, errors: Errors, singles: Flags, own: Recomputed) -> Working:
    """Return the precision of the operands of a float32 run's products."""
    if own.shared:
        return Working(_round_off(own.shared.precision) * (own.shared.precision in ("tfloat32", *NARROW)), True)
    forward = singles & rows.is_product & rows.by_values & ~rows.is_backward
    most_were_recomputed = 2 * np.count_nonzero(forward[own.where]) > np.count_nonzero(forward)
    if most_were_recomputed or not (hidden := _hidden_in_products(rows, errors, singles)):
        return Working()
    own.shared = Shared(hidden, truncates=False, of_convolutions=False)  # it holds for the few that were
    return Working(_round_off(hidden), True, f"Every product is as far off as {hidden} makes it, {_REMEDY}")


def _hidden_in_products(rows: Rows, errors: Errors, singles: Flags) -> str | None:
    """Return the precision that products round their operands to: the first is off by one rounding, later ones more."""
    if extremes.show_tf32(rows, singles):
        return "tfloat32"
    products = singles & rows.is_product & rows.by_values & rows.is_ordered & ~rows.is_backward
    found = errors.total[products]
    if len(found) < _FEWEST_PRODUCTS or np.median(found[1:]) < PILES_UP * found[0]:
        return None
    if rows["err_alignment"][products][0] > _MOST_ALIGNED:
        return None
    low, high = _OPERAND_ROUNDING
    return next((name for name in ("tfloat32", "bfloat16") if low < found[0] / _round_off(name) < high), None)


def _of_level(level: Level, known: Working) -> Working:
    """Return the finest precision that explains the errors' common level. None coarser than 16 bits is assumed."""
    most = _OPERAND_ROUNDING[1]
    if level.onset <= max(most * known.round_off, _LEAST_LEVEL):
        return known
    if not known.round_off and level.tensors >= _FEWEST_PRODUCTS:
        if level.onset <= most * _round_off("float16"):
            return Working(_round_off("float16"), True, _AS_FAR_OFF.format("float16 or TF32"))
        # So much error is too likely a fault's, unless it is seen to grow from product to product.
        if level.onset <= most * _round_off("bfloat16") and level.piles_up:
            return Working(_round_off("bfloat16"), True, _AS_FAR_OFF.format("bfloat16"))
    hint = (
        f"The error looks like rounding, but at {level.typical:.2%} it is more than the dtypes explain. If the target "
        "computes more coarsely, set rules.precision, as to tfloat32, bfloat16 or float8_e4m3fn."
    )
    return known._replace(hint=hint) if level.typical < _UNRELATED and level.tensors >= _FEWEST_PRODUCTS else known
