"""Allowances for ops that rightly give more relative error than they take, as they pass absolute error on."""

import numpy as np

from tensordrift.diagnosis.arrays import Flags, Indices, Numbers, gathered, looked_up, narrow
from tensordrift.diagnosis.checks import ACROSS_GAP
from tensordrift.diagnosis.facts import Facts
from tensordrift.diagnosis.rows import Rows
from tensordrift.diagnosis.tolerance import Allowed, Tolerance, waived
from tensordrift.ops.spec import Trait
from tensordrift.vocabulary import Check

_MOST_AMPLIFIED = 100  # round-offs
_MOST_IN_ATTENTION = 0.1
_OUT_OF_SOFTMAX = 5  # the margin of growth, where other gradients have ACROSS_GAP


def product(run: Facts, tolerance: Tolerance) -> Allowed:
    """Return the summed error of a product's terms, which can cancel. It rounds its factors, even float32 ones."""
    rows, calls, rms = run.rows, run.calls, run.errors.golden_rms
    forward = rows.is_product & rows.is_real & ~rows.is_backward
    factors, where = np.flatnonzero(forward & ~rows.is_output & (rows.axes > 1)), forward & rows.is_output
    ops = calls.of_row[where]
    first, end = (np.searchsorted(calls.of_row[factors], ops, side) for side in ("left", "right"))
    known = (end - first == 2) & (rms[where] > 0)
    a, b, errors = factors[first[known]], factors[first[known] + 1], np.zeros(len(ops))
    of_term = np.maximum(run.rounded_rmse[a] * rms[b], run.rounded_rmse[b] * rms[a])
    errors[known] = np.nan_to_num(of_term * np.sqrt(_terms(rows, a, b)) / rms[where][known], posinf=0)
    return _capped(run, where, np.maximum(errors * tolerance.share[where], run.noise.floor[where] / 2))


def cancellation(run: Facts, tolerance: Tolerance) -> Allowed:
    """Return the error of the terms of a sum, a difference or a loss, against the small output that they leave."""
    rows, calls, rmse = run.rows, run.calls, run.rounded_rmse
    # The gradient of a product's bias is the sum of those that arrive at its op.
    of_bias = rows.is_product & rows.is_summed & (rows.axes == 1) & (calls.forward >= 0)[calls.of_row]
    sums, adds = of_bias | rows.is_a(Trait.SUMS), rows.is_a(Trait.CANCELS)
    where = (sums | adds) & rows.is_output
    ops, size, rms = calls.of_row[where], rows.size[where], run.errors.golden_rms[where]

    of_inputs, norms = calls.largest(rmse, rows.is_input), calls.largest(rmse * np.sqrt(rows.size), rows.is_input)
    of_terms = np.where(of_bias[where], gathered(norms, calls.forward)[calls.forward[ops]], norms[ops]) / np.sqrt(size)
    cancelled = np.where(rms > 0, np.where(sums[where], of_terms, of_inputs[ops]) / rms, 0)
    # The backward of a mean spreads its numbers, and adds none. In a loss's, the difference that it took cancels.
    spreads = rows.is_backward[where] & ~of_bias[where] & (size > calls.largest(rows.size, rows.is_input)[ops])
    forward = calls.forward[ops]
    difference = np.sqrt(looked_up(calls.largest(run.errors.golden_rms, rows.is_output), forward))
    of_loss = np.nan_to_num(of_inputs[forward] / difference, posinf=0) * rows.is_a("loss")[where]
    errors = np.where(spreads, of_loss, cancelled)
    return Allowed(where, errors * tolerance.share[where])  # in the scale that the row is measured against


def exponential(run: Facts, tolerance: Tolerance) -> Allowed:
    """Return the absolute error of the inputs of a softmax or the like: it becomes the output's relative error."""
    rows, calls, rmse = run.rows, run.calls, run.rounded_rmse
    amplifying = rows.is_a(Trait.AMPLIFIES)
    # The rounding of a mask swamps that of the scores, and has no effect. Theirs is taken from upstream.
    if (masked := amplifying & rows.is_input & rows.holds_mask).any():
        before = run.upstream("error before a mask", np.where(rows.is_real, tolerance.error, 0)) + run.noise.floor
        rmse = np.where(masked, np.fmin(rmse, before * np.maximum(np.abs(rows["golden_max"]), 1)), rmse)
    where = amplifying & rows.is_output
    ops = calls.of_row[where]
    forward = np.where(calls.forward[ops] >= 0, calls.forward[ops], ops)
    return _capped(run, where, calls.largest(rmse, rows.is_input)[forward])


def attention(run: Facts, _: Tolerance) -> Allowed:
    """Return the error of the scores that an attention hides: about that of a query, times the size of a key."""
    rows, calls = run.rows, run.calls
    # Where the softmax, or an inner attention, is compared itself, the module around it hides no scores.
    shown = calls.any(rows.compared & rows.is_a("softmax")) | (run.attends & calls.any(rows.compared))
    hiding = run.attends & ~calls.encloses(shown)
    where = np.where(rows.is_input, looked_up(hiding, calls.parent)[calls.of_row], hiding[calls.of_row])
    if not where.any():
        return Allowed(where)
    is_factor = ~rows.is_backward & ~rows.is_parameter & (rows["golden_max"] > 0)  # which a mask is not
    of_scores = run.upstream("scores", np.where(is_factor, narrow(run.rounded_rmse * run.errors.golden_rms) / 2, 0))
    return _capped(run, where, np.minimum(of_scores[where], _MOST_IN_ATTENTION))


def attention_gradient(run: Facts, _: Tolerance) -> Allowed:
    """Return more room for the gradients inside an attention, whose softmax subtracts a mean from every token."""
    rows, calls = run.rows, run.calls
    inside = looked_up(run.attends, looked_up(calls.parent, calls.forward, -1))[calls.of_row]
    factors = {Check.GROWTH: _OUT_OF_SOFTMAX / ACROSS_GAP} | waived(Check.WORST_TOKEN, Check.WORST_ELEMENT)
    return Allowed(inside & rows.is_input & rows.by_values, factors=factors)


def optimizer_step(run: Facts, _: Tolerance) -> Allowed:
    """Return an error of 100% for an optimizer's API, which divides by near zero. The next step judges the weight."""
    return Allowed(run.rows.is_output & run.rows.is_api & run.rows.is_a("optimizer"), explains=1)


def _capped(run: Facts, where: Flags, errors: Numbers) -> Allowed:
    return Allowed(where, explains=np.minimum(errors, _MOST_AMPLIFIED * run.noise.floor[where]))


def _terms(rows: Rows, a: Indices, b: Indices) -> Numbers:
    """Return the number of terms in each sum: the last axis of `a`, or a kernel `b` less its output channels."""
    terms, is_kernel = rows.last_axis[a], rows.is_a("convolution")[b] & (rows.axes[b] > 2)
    kernels = b[is_kernel]
    channels = np.array([max(shape[0], shape[-1], 1) for shape in rows.take("shape", kernels)])  # first, or last
    terms[is_kernel] = rows.size[kernels] / channels
    return terms


ALLOWANCES = (product, cancellation, exponential, attention, attention_gradient, optimizer_step)
