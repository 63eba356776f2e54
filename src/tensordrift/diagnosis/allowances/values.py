"""Allowances for differences that do no harm."""

import numpy as np

from tensordrift.diagnosis.facts import Facts
from tensordrift.diagnosis.tolerance import Allowed, Tolerance, waived
from tensordrift.ops.spec import Trait
from tensordrift.vocabulary import Check, Status

_SOON = 6  # ops
_LEAST = 2.0**-23  # two of float16's least steps: converters write 1e-7, or one step
_UNUSUAL = 4  # times the median


def absorbed_overflow(run: Facts, _: Tolerance) -> Allowed:
    """Return a waiver for an Inf that an op soon after brings back in range, as a GELU's tanh does with its cube."""
    rows, calls = run.rows, run.calls
    broken = np.isinf(run.errors.total) & ~rows.is_scalar & rows.is_ordered
    if not broken.any():
        return Allowed(broken)
    has_nan = (rows["target_nan"] > 0) | np.isnan(rows["target_max"])
    outputs = rows.is_output & ~rows.is_scalar & rows.compared
    heals = calls.any(rows.is_a(Trait.SATURATES) & broken & rows.is_input) & calls.any(outputs)
    heals &= ~calls.any((outputs & (run.errors.total > run.noise.bound)) | (broken & has_nan))
    healer = np.minimum.accumulate(np.where(heals, np.arange(len(calls)), np.inf)[::-1])[::-1]
    soon = broken & ~has_nan & (healer - np.arange(len(calls)) <= _SOON)[calls.of_row]
    # A backward op that works on the saved Inf makes NaN of it. Then it did harm after all.
    where = soon & ~calls.in_rank_step_of(broken & ~soon)
    return Allowed(where, factors=waived(*Check), hands_on=run.noise.bound[where] / 2)


def idle_argument(run: Facts, _: Tolerance) -> Allowed:
    """Return a waiver for sizes, axes and switches, which show in the output, and for numbers that leave it equal."""
    rows, calls = run.rows, run.calls
    is_real = rows.among("dtype", "float") | rows.among("golden_dtype", "float")
    is_setting = ~is_real & calls.any(rows.has("shape"))[calls.of_row]
    outputs_differ = calls.any(rows.is_output & ~run.errors.identical & ~rows.among("status", Status.SKIPPED))
    where = rows.is_scalar & (is_setting | (rows.is_input & ~outputs_differ[calls.of_row]))
    return Allowed(where, factors=waived(*Check), hands_on=np.zeros(np.count_nonzero(where)))


def clamped_constant(run: Facts, _: Tolerance) -> Allowed:
    """Return a waiver for an epsilon that is too small for float16, and that a converter raised to its least values."""
    rows = run.rows
    where = rows.is_parameter & rows.by_values & (rows.size == 1) & rows.among("dtype", "float16")
    if where.any():
        where &= (rows["golden_max"] > 0) & (rows["golden_max"] < rows["target_max"]) & (rows["target_max"] <= _LEAST)
    return Allowed(where, factors=waived(*Check), hands_on=np.zeros(np.count_nonzero(where)))


def unseen_forward(run: Facts, tolerance: Tolerance) -> Allowed:
    """Return a few times the median gradient's error, for one whose upstream is unknown: a whole pass lies there."""
    rows = run.rows
    gradients = rows.is_backward & rows.by_values & rows.is_real
    if not (where := gradients & (run.is_blind | ~rows.is_ordered)).any():
        return Allowed(where)
    usual = run.peers.median(tolerance.error, gradients)
    where &= usual <= run.noise.bound
    return Allowed(where, explains=usual[where], limit=_UNUSUAL * usual[where])


ALLOWANCES = (absorbed_overflow, idle_argument, clamped_constant, unseen_forward)
