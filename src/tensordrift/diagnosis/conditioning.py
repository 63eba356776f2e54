"""Ops that rightly give more relative error than they take: it is their inputs' absolute error that they pass on."""

import numpy as np

from tensordrift.diagnosis.calls import gathered, looked_up
from tensordrift.diagnosis.measured import Measured
from tensordrift.diagnosis.rows import Numbers

_LOSSES = ("*loss*", "*entropy*")
# Their output can be far smaller than their inputs.
_ADDING = ("*add", "*add_", "*add__", "*sub", "*sub_", "*sub__", "*mean*", "*avg*pool*", "*reduce*", *_LOSSES)
_SUMMING = ("*sum", "*sumd")
# They turn absolute error into relative error.
_AMPLIFYING = ("*softmax*", "*exp", "*exp_", "*sigmoid*", "*tanh*", "*.sin", "*.cos", *_LOSSES)
_MOST_AMPLIFIED = 100  # round-offs
# An optimizer's step divides by numbers near zero. Its result is judged as a weight, in the next step.
_DIVIDING = ("*addcdiv*", "*adam*", "*rmsprop*")


def passed_on(run: Measured) -> Numbers:
    """For each row, the relative error that this comes to; 0 for other ops."""
    rmse = np.where(run.rows.is_real, np.maximum(run.off.rmse, run.off.magnitude * run.noise.floor / 2), 0)
    amplified = np.maximum.reduce([_in_exponentials(run, rmse), _in_first_gradients(run), _in_attention(run, rmse)])
    amplified = np.minimum(amplified, _MOST_AMPLIFIED * run.noise.floor)
    divided = run.rows.is_output & run.rows.is_api & run.rows.like("op_type", _DIVIDING)
    return np.where(divided, 1.0, np.maximum(_in_sums(run, rmse), amplified))


def _in_sums(run: Measured, rmse: Numbers) -> Numbers:
    """Terms that cancel leave a small output with their whole error."""
    rows, calls = run.rows, run.calls
    of_terms = calls.largest(rmse, rows.is_input)[calls.of_row]
    norms = calls.largest(rmse * np.sqrt(rows.size), rows.is_input)
    # The gradient of a bias is the sum of those that arrive at its op.
    arriving = gathered(norms, calls.forward)
    of_bias = run.scales.is_summed & (rows.axes == 1) & (calls.forward >= 0)[calls.of_row]
    of_all_terms = np.where(of_bias, arriving[calls.forward][calls.of_row], norms[calls.of_row]) / np.sqrt(rows.size)
    sums, adds = of_bias | rows.like("op_type", _SUMMING), rows.like("op_type", _ADDING)
    kept = np.select([sums, adds], [of_all_terms, of_terms])
    cancelled = np.where(run.off.magnitude > 0, kept / run.off.magnitude, 0)
    # The backward of a mean or a loss spreads one number. What cancels in it is the difference that the forward took.
    spreads = adds & rows.is_backward & (rows.size > calls.largest(rows.size, rows.is_input)[calls.of_row])
    difference = np.sqrt(calls.largest(run.off.magnitude, rows.is_output))
    of_difference = np.nan_to_num(calls.largest(rmse, rows.is_input) / difference, posinf=0)
    return np.where(spreads, looked_up(of_difference, calls.forward)[calls.of_row], cancelled) * rows.is_output


def _in_exponentials(run: Measured, rmse: Numbers) -> Numbers:
    rows, calls = run.rows, run.calls
    of_op = calls.largest(rmse, rows.is_input)
    of_forward = np.where(calls.forward >= 0, of_op[calls.forward], of_op)
    return np.where(rows.is_output & rows.like("op_type", _AMPLIFYING), of_forward[calls.of_row], 0)


def _in_first_gradients(run: Measured) -> Numbers:
    """They come from a loss, which is seldom dumped, and whose softmax amplifies the error of the logits."""
    rows, calls = run.rows, run.calls
    made = rows.is_real & rows.is_output & ~rows.is_backward & (rows.axes > 1)
    logits = np.maximum.accumulate(np.where(made, np.arange(len(rows)), 0))
    opens_pass = calls.is_backward & ~np.roll(calls.is_backward, 1)
    return np.where(opens_pass[calls.of_row] & rows.is_input & made[logits], run.off.rmse[logits], 0)


def _in_attention(run: Measured, rmse: Numbers) -> Numbers:
    """A score's error is about the error of a query times the size of a key."""
    rows, calls = run.rows, run.calls
    within = looked_up(run.attends, calls.parent)
    after_scores = np.where(rows.is_input, within[calls.of_row], run.attends[calls.of_row])
    if not after_scores.any():
        return np.zeros(len(rows))
    is_factor = ~rows.is_backward & ~rows.is_parameter & (rows["golden_max"] > 0)  # which a mask is not
    return np.where(after_scores, run.upstream(np.where(is_factor, rmse * run.off.magnitude / 2, 0)), 0)
