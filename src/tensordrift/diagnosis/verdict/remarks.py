"""What is said beside the faults: doubts, which make a run incomplete, and notes, which do not."""

from collections.abc import Iterator

import numpy as np

from tensordrift.diagnosis.allowances.distributions import log_probabilities
from tensordrift.diagnosis.allowances.small import negligible
from tensordrift.diagnosis.allowances.values import absorbed_overflow
from tensordrift.diagnosis.arrays import Flags, medians
from tensordrift.diagnosis.checks import TINY
from tensordrift.diagnosis.facts import Facts
from tensordrift.diagnosis.measures.own_errors import OwnErrors
from tensordrift.diagnosis.rows import Rows
from tensordrift.diagnosis.tolerance import Tolerance

_HOPELESS = 0.7  # a relative error at which two tensors have little to do with each other
_HIDES = 0.3  # a limit under which a wrong mask or cache can pass
_CEILING = 12  # times the bound: how far a forward pass may creep


def doubts(run: Facts, tolerance: Tolerance, tipped: Flags, overridden: Flags) -> Iterator[str]:
    """Yield the reasons why finding no fault may mean little."""
    rows = run.rows
    remedy = "Compare" if rows.has("noise_rel_l2").any() else "Give a --noise-run, or compare"
    is_settled = overridden | tolerance.rows(log_probabilities)
    for name in _first(rows, _crept(run, tolerance, tipped) & ~is_settled) if rows.by_values.any() else ():
        yield (
            f"No op stands out, but by {name} the error has grown so large that it would hide a fault. "
            f"{remedy} in a finer precision."
        )
    noise = rows["noise_rel_l2"][rows.has("noise_rel_l2") & rows.is_real]
    if len(noise) and np.median(noise) > _HOPELESS:
        yield "The noise run has little to do with the golden, and would excuse anything. Give both the same inputs."


def notes(run: Facts, tolerance: Tolerance, tipped: Flags, *, has_fault: bool) -> Iterator[str]:
    """Yield what a user should know of the run, whatever its verdict."""
    rows = run.rows
    if has_fault and run.noise.hint:
        yield run.noise.hint
    yield from rounded_buffers(rows, run.own)
    yield from _of_quantised(run, tolerance, has_fault)
    for name in _first(rows, tipped & ~rows.is_backward):
        yield f"The runs chose differently at a near tie, in {name}. What follows from it is judged leniently."
    for name in _first(rows, rows["golden_nan"] > 0):
        yield f"The golden itself holds NaN, first in {name}."
    for name in _first(rows, tolerance.rows(log_probabilities) & (run.errors.total > run.noise.bound)):
        yield (
            f"{name} is as far off as logits in bfloat16 make it, with no trend. If the model computes in float32, set "
            "rules.precision to that."
        )
    for name in _first(rows, tolerance.rows(absorbed_overflow)):
        yield f"{name} overflows, and an op soon after brings it back in range with no harm done."


def rounded_buffers(rows: Rows, own: OwnErrors) -> Iterator[str]:
    """Yield a note if the target's rotary frequencies were rounded."""
    for name in _first(rows, own.is_rounded_buffer):
        yield (
            f"The buffer {name} was rounded to 16 bits, as model.to(dtype) does. Its error grows with the position: "
            "keep it in float32."
        )


def _of_quantised(run: Facts, tolerance: Tolerance, has_fault: bool) -> Iterator[str]:
    rows, grids = run.rows, run.grids
    if not grids.is_quantised.any():
        return
    is_off = grids.is_quantised & rows.is_parameter & ~rows.is_trained & (tolerance.error > run.noise.floor)
    for name in _first(rows, is_off & ~grids.is_on_grid & (rows.axes > 1)) if has_fault else ():
        yield f"{name} lies on no grid that is recognised, as other weights do. Its scales may be too large."
    between = grids.is_quantised & rows.is_real & run.upstream.is_gap & ~rows.is_parameter & ~rows.is_backward
    if not has_fault and between.any() and run.rules.margins.gain * np.median(tolerance.upstream[between]) > _HIDES:
        yield (
            "Quantisation adds so much error that a large fault could hide in code that was not recomputed, such as an "
            "attention's mask or cache. Compare the same code unquantised too."
        )


def _crept(run: Facts, tolerance: Tolerance, tipped: Flags) -> Flags:
    """Return the rows whose error has grown, op by op, to where it would hide any fault."""
    rows, calls, error = run.rows, run.calls, tolerance.error
    starts, backward_rows = calls.first_row[calls.first_op], np.cumsum(rows.is_backward)
    first_pass = ~rows.is_backward & (backward_rows == backward_rows[starts][calls.rank_step_of_row])
    results = rows.by_values & rows.is_real & rows.is_output & (rows.size >= TINY) & ~tolerance.rows(negligible)
    coarsest = np.maximum.reduceat(run.noise.bound, starts)[calls.rank_step_of_row]
    ceiling = np.minimum(_CEILING * coarsest * (1 + rows["step"]) ** 2, _HOPELESS)
    ceiling[run.grids.is_quantised] = _HOPELESS
    # A noise run shows that so much error is no fault. It cannot show that no fault hides in it.
    noise = np.minimum(run.rules.margins.noise_run * rows["noise_rel_l2"], _HOPELESS)
    expected = np.fmax(run.rules.margins.noise_run * tolerance.explains, noise)
    # Single gradients may be mostly rounding. Those of a whole pass may not.
    backward = results & rows.is_backward
    typical = medians(error, calls.rank_step_of_row, backward)[calls.rank_step_of_row]
    # So may single results of a quantised model, whose layers answer for their own errors.
    if (is_checked := run.grids.is_quantised & calls.in_rank_step_of(run.own.is_product) & ~backward).any():
        of_pass = medians(error, calls.rank_step_of_row, results & first_pass)[calls.rank_step_of_row]
        ceiling[is_checked & (of_pass <= _HOPELESS)] = np.inf
    high = np.where(
        backward, np.minimum(typical, error) > _HOPELESS, first_pass & (error > np.maximum(ceiling, expected))
    )
    crept: Flags = results & high & np.isfinite(error) & ~calls.in_rank_step_of(tipped & ~rows.is_backward)
    return crept


def _first(rows: Rows, chosen: Flags) -> list[str]:
    """Return the name of the first chosen row in a list, which is empty if none is chosen."""
    return rows.take("name", np.flatnonzero(chosen)[:1])
