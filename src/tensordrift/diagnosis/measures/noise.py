"""Each row's rounding noise."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from tensordrift.diagnosis.arrays import Flags, Numbers, narrow
from tensordrift.diagnosis.graph.calls import Calls
from tensordrift.diagnosis.measures.errors import Errors
from tensordrift.diagnosis.measures.recomputed import Recomputed, Shared
from tensordrift.diagnosis.measures.working_precision import NARROW, Working, fits, working_precision
from tensordrift.diagnosis.rows import Rows
from tensordrift.diagnosis.whole import Whole
from tensordrift.settings import Rules
from tensordrift.tensors import dtypes

_FLOAT32, _BFLOAT16 = dtypes.round_off("float32"), dtypes.round_off("bfloat16")
_WIDE_FLOOR, _WIDE_BOUND = 16, 125  # times: float32 and float64 sums differ by their order
_MOST_SUBNORMAL = 0.03


class Noise(NamedTuple):
    floor: Numbers  # for each row, the error that its op may add by rounding
    bound: Numbers  # and the most that it may have when nothing is known of what came before it
    is_coarse: Flags  # it is, or comes of, a float of 8 bits or fewer
    of_any_op: float  # the round-off of the working precision, if that is not of the products alone; or 0
    notes: list[str]
    hint: str | None  # a note for a run that fails


class _Seen(NamedTuple):
    working: Working
    shared: Shared | None
    of_products: str | None  # a note


def noise(
    rows: Rows, calls: Calls, errors: Errors, rules: Rules, own: Recomputed, reduced: float, whole: Whole
) -> Noise:
    """Return each row's noise, from the coarsest of its dtypes, its op's dtypes and the run's working precision."""
    stored = rows.round_off()
    of_products = own.shared and own.shared.note
    seen = _Seen(working_precision(rows, calls, errors, rules, own), own.shared, of_products)
    found, own.shared, of_products = whole.agreed("the working precision", _of_run, (seen, len(rows)))
    working, notes = found.round_off, [note for note in (of_products, found.note) if note]
    of_row = narrow(np.fmax(stored, rows["round_off"]))
    of_op = calls.largest(of_row, rows.compared & ~rows.is_cross_check)[calls.of_row]
    rounding = np.maximum(np.where(rows.is_output, of_op, of_row), working)
    rounding[rows.is_scalar] = max(working, _FLOAT32)

    # Updates bring the working precision's noise into weights of any dtype. One may also be saved widened.
    as_stored, touched = rows.is_parameter | rows.is_cross_check, rows.is_parameter & rows.is_trained
    for name in NARROW:
        if dtypes.round_off(name) == working:
            touched |= fits(rows, "target", name, as_stored & (stored < working))
    np.copyto(rounding, stored, where=as_stored)
    rounding[touched] = np.maximum(rounding[touched], working)
    np.maximum(rounding, reduced, out=rounding, where=rows.is_parameter & rows.is_trained & ~rows.is_cross_check)
    rounding[rows.is_exact] = 0

    is_coarse, wide = rounding > _BFLOAT16, rounding <= _FLOAT32
    np.maximum(rounding, _below_normal_range(rows, errors), out=rounding)
    of_sums = np.where(wide, rounding, _FLOAT32)  # printed digits may be coarser than float32, and finer than its sums
    floor, bound = (np.maximum(times * of_sums, rounding) for times in (_WIDE_FLOOR, _WIDE_BOUND))
    bound *= rules.margins.bound
    # Values of 8 bits are rounded once, from 16-bit arithmetic at worst, unless all ops are declared so coarse.
    roundings = rules.margins.gain if working > _BFLOAT16 else 1
    bound[is_coarse] = rules.margins.bound * _BFLOAT16 + roundings * rounding[is_coarse]
    return Noise(floor, bound, is_coarse, 0 if found.is_of_products else working, notes, found.hint)


def _of_run(slices: list[tuple[_Seen, int]]) -> _Seen:
    """Return the coarsest precision that any slice's dtypes show; or else what most rows seem to be computed in."""
    votes = Counter[_Seen]()
    for seen, rows in slices:
        votes[seen._replace(working=seen.working._replace(hint=None))] += rows

    def weight(seen: _Seen) -> tuple[float, int, float]:
        round_off, is_of_products, note, _ = seen.working
        return round_off * (not is_of_products and not note), votes[seen], -round_off

    chosen = max(votes, key=weight)
    hint = next((seen.working.hint for seen, _ in slices if seen.working.hint), None)
    return chosen._replace(working=chosen.working._replace(hint=hint))


def _below_normal_range(rows: Rows, errors: Errors) -> Numbers:
    """Return the rounding of a tensor that is so small that its dtype keeps fewer digits of it, as float16 does."""
    found = np.zeros(len(rows), np.float32)
    for dtype in rows.words("dtype", rows.is_real):
        if (round_off := dtypes.round_off(dtype)) > _FLOAT32:
            where, half_step = rows.is_real & rows.among("dtype", dtype), dtypes.limits(dtype)["tiny"] * round_off
            most = max(_MOST_SUBNORMAL, 2 * round_off)
            found[where] = np.minimum(np.nan_to_num(half_step / errors.golden_rms[where], posinf=0), most)
    return found
