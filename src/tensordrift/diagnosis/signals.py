"""Where error is born: the rows that are further off than anything upstream explains."""

from typing import NamedTuple

import numpy as np

from tensordrift.diagnosis import arguments, flips, overflows
from tensordrift.diagnosis.limits import TINY, Limits
from tensordrift.diagnosis.measured import Measured
from tensordrift.diagnosis.rows import Flags, Numbers
from tensordrift.vocabulary import Status

_DRIFT_GAIN = 4
_CEILING = 12
HOPELESS = 0.7  # a relative error at which two tensors have little to do with each other


class Findings(NamedTuple):
    suspect: Flags
    explained: Numbers  # the error upstream
    limit: Numbers
    flipped: Flags  # a choice that rounding tipped
    absorbed: Flags  # an overflow that did no harm
    crept: Flags  # error that grew, op by op, to where it would hide any fault


def find(run: Measured) -> Findings:
    rows, upstream, error = run.rows, run.upstream, run.scales.error
    limits, absorbed, idle = Limits(run), overflows.absorbed(run), _has_no_effect(run)
    # A few huge rows hide the error of the others, until a norm layer brings it out. So pass on the larger.
    carried = np.maximum(error, run.off.mean_row * run.scales.share)
    carried[rows.is_scalar & (rows.is_input | idle)] = 0
    carried[absorbed] = run.noise.bound[absorbed] / 2
    carried[rows.is_discrete] = 0
    direct = np.where(absorbed, 0, _handed_to_own_op(run))

    # A flip is judged by the rounding error before it, and then excuses whatever follows from the other choice.
    explained = upstream(carried, direct)
    may_flip, limit = flips.looks_flipped(run, explained), limits.of_size(explained)
    noise_limit = limits.of_noise_run()
    flipped = may_flip & (rows.misshapen | (error > np.fmin(limit, noise_limit)))
    parted = rows.misshapen | (rows.is_discrete & (error > 0)) | (flipped & ~rows.is_backward)
    follows = upstream.any(parted)
    unrelated = follows
    if follows.any():
        unrelated = follows & flips.may_be_unrelated(run, parted)
        # Tokens in other rows are no error that their module could pass on.
        unrelated |= flipped & rows.is_input & ~rows.is_backward
        carried[unrelated & flips.choices(run)[1][run.calls.of_row]] = 0
        explained = np.maximum(upstream(carried, direct), unrelated)
        limit = limits.of_size(explained)
        may_flip |= follows & flips.is_flip_shaped(run)
        flipped |= may_flip & (error > limit)

    if not np.isnan(noise_limit).all():
        # Measured noise is the limit for the first rise above it. After one, the gain tells born from inherited.
        has_risen = upstream.any(parted | (error > np.where(np.isnan(noise_limit), limit, noise_limit)))
        limit = np.where(has_risen | np.isnan(noise_limit), np.fmax(limit, noise_limit), noise_limit)
    patterned = rows.by_values
    if patterned.any():
        # Rows that are nearly zero inflate the error by row, and cannot bias the whole.
        of_whole = np.maximum(upstream(np.minimum(carried, error), direct), unrelated)
        patterned = limits.is_biased(of_whole) | (limits.has_bad_rows(explained) & ~may_flip)
    fails = ((error > limit) & ~flipped) | (patterned & ~(run.off.total <= 1.5 * rows["noise_rel_l2"]))
    suspect = fails & rows.compared & ~(run.off.identical | run.scales.negligible | absorbed | idle)
    suspect |= rows.misshapen & ~flipped & ~follows
    return Findings(suspect, explained, limit, flipped, absorbed, _crept(run, limits, flipped))


def _handed_to_own_op(run: Measured) -> Numbers:
    """A tensor near zero says little of the level, and still hands its whole error to an op that scales it up."""
    rows, calls, off = run.rows, run.calls, run.off
    handed, drift = np.where(rows.is_real, off.total, 0), np.maximum(off.total - run.noise.floor, 0)
    # Updates lie along the layer's own inputs, so their drift acts more strongly than rounding does.
    handed += np.where(run.scales.is_weight & (rows.axes > 1) & (rows["step"] > 0), _DRIFT_GAIN * drift, 0)
    # But a bias is only added, and a lookup may take just the worst rows of its table.
    is_bias = run.scales.is_weight & (rows.axes == 1) & (np.arange(len(rows)) > calls.first_row[calls.of_row])
    added = off.rmse / calls.largest(off.magnitude, rows.is_output)[calls.of_row]
    is_table = run.scales.is_weight & calls.any(rows.is_input & rows.is_discrete)[calls.of_row]
    return np.select([is_bias, is_table], [np.fmin(handed, added), np.maximum(handed, off.worst_row)], handed)


def _has_no_effect(run: Measured) -> Flags:
    """Plain values that are no fault by themselves: sizes, axes and switches, and any that leave the outputs equal."""
    rows, calls = run.rows, run.calls
    is_setting = ~arguments.is_real(rows) & calls.any(rows.has("shape"))[calls.of_row]
    outputs_differ = calls.any(rows.is_output & ~run.off.identical & ~rows.among("status", Status.SKIPPED))
    return rows.is_scalar & (is_setting | (rows.is_input & ~outputs_differ[calls.of_row]))


def _crept(run: Measured, limits: Limits, flipped: Flags) -> Flags:
    rows, units, margins = run.rows, run.calls.unit_of_row, run.rules.margins
    starts, backward_rows = np.flatnonzero(np.diff(units, prepend=-1)), np.cumsum(rows.is_backward)
    first_pass = ~rows.is_backward & (backward_rows == backward_rows[starts][units])
    forward = first_pass & rows.by_values & rows.is_real & rows.is_output & (rows.size >= TINY)
    coarsest = np.maximum.reduceat(run.noise.bound, starts)[units]
    ceiling = np.minimum(_CEILING * coarsest * (1 + rows["step"]) ** 2, HOPELESS)
    expected = margins.noise_run * np.fmax(limits.conditioned, rows["noise_rel_l2"])
    high = np.isfinite(run.scales.error) & (run.scales.error > np.maximum(ceiling, expected))
    crept: Flags = forward & high & ~run.scales.negligible & ~np.isin(units, units[flipped & ~rows.is_backward])
    return crept
