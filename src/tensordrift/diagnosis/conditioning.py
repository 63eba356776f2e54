"""Ops that rightly give more relative error than they take: it is their inputs' absolute error that they pass on."""

import numpy as np

from tensordrift.diagnosis.arrays import Flags, Indices, Numbers, gathered, looked_up, narrow
from tensordrift.diagnosis.measured import Measured
from tensordrift.diagnosis.rows import Rows

_LOSSES = ("*loss*", "*entropy*")
# Their output can be far smaller than their inputs.
_ADDING = ("*add", "*add_", "*add__", "*sub", "*sub_", "*sub__", "*mean*", "*avg*pool*", "*reduce*", *_LOSSES)
_SUMMING = ("*sum", "*sumd")
_RECTIFYING = ("*relu*", "*gelu*", "*silu*", "*swish*", "*.mish*")
# They turn absolute error into relative error.
_AMPLIFYING = ("*softmax*", "*exp", "*exp_", "*sigmoid*", "*tanh*", "*.sin", "*.cos", *_LOSSES)
_MOST_AMPLIFIED = 100  # round-offs
_MOST_IN_ATTENTION = 0.1
# An optimizer's step divides by numbers near zero. Its result is judged as a weight, in the next step.
_DIVIDING = ("*addcdiv*", "*adam*", "*rmsprop*")


def passed_on(run: Measured) -> Numbers:
    """For each row, the relative error that this comes to; 0 for other ops."""
    rows = run.rows
    rmse = run.off.magnitude * (run.noise.floor / 2)
    np.maximum(rmse, run.off.rmse, out=rmse)
    rmse[~rows.is_real] = 0
    found = _in_attention(run, rmse)

    def raise_to(where: Flags, errors: Numbers) -> None:
        found[where] = np.maximum(found[where], errors)

    raise_to(*_in_exponentials(run, rmse))
    raise_to(*_in_first_gradients(run))
    np.minimum(found, _MOST_AMPLIFIED * run.noise.floor, out=found)
    raise_to(*_in_rectifiers(run))
    raise_to(*_in_sums(run, rmse))
    raise_to(*_in_products(run, rmse))
    found[rows.is_output & rows.is_api & rows.like("op_type", _DIVIDING)] = 1
    return found


def _in_products(run: Measured, rmse: Numbers) -> tuple[Flags, Numbers]:
    """The factors are rounded, even inside the op. An output below what random factors give is a sum that cancelled."""
    rows, calls, magnitude = run.rows, run.calls, run.off.magnitude
    forward = rows.is_product & rows.is_real & ~rows.is_backward
    factors, where = np.flatnonzero(forward & ~rows.is_output & (rows.axes > 1)), forward & rows.is_output
    ops = calls.of_row[where]
    first, end = (np.searchsorted(calls.of_row[factors], ops, side) for side in ("left", "right"))
    known = (end - first == 2) & (magnitude[where] > 0)
    a, b, errors = factors[first[known]], factors[first[known] + 1], np.zeros(len(ops))
    of_term = np.maximum(rmse[a] * magnitude[b], rmse[b] * magnitude[a])
    errors[known] = np.nan_to_num(of_term * np.sqrt(_terms(rows, a, b)) / magnitude[where][known], posinf=0)
    floor = run.noise.floor[where]
    return where, np.clip(errors, floor / 2, _MOST_AMPLIFIED * floor)


def _terms(rows: Rows, a: Indices, b: Indices) -> Numbers:
    """Of each sum: the last axis of `a`. Or a kernel `b`, less its output channels, which come first or last."""
    terms, is_kernel = rows.last_axis[a], rows.like("op_type", ["*conv*"])[b] & (rows.axes[b] > 2)
    kernels = b[is_kernel]
    channels = np.array([max(shape[0], shape[-1], 1) for shape in rows.take("shape", kernels)])
    terms[is_kernel] = rows.size[kernels] / channels
    return terms


def _in_exponentials(run: Measured, rmse: Numbers) -> tuple[Flags, Numbers]:
    rows, calls = run.rows, run.calls
    amplifying = rows.like("op_type", _AMPLIFYING)
    of_inputs = rmse
    # The rounding of a mask swamps that of the scores, and has no effect. Theirs is taken from the level.
    masked = amplifying & rows.is_input & rows.holds_mask
    if masked.any():
        level = run.upstream(np.where(rows.is_real, run.scales.error, 0)) + run.noise.floor
        of_inputs = np.where(masked, np.fmin(rmse, level * np.maximum(np.abs(rows["golden_max"]), 1)), rmse)
    where = amplifying & rows.is_output
    ops = calls.of_row[where]
    return where, calls.largest(of_inputs, rows.is_input)[np.where(calls.forward[ops] >= 0, calls.forward[ops], ops)]


def _in_rectifiers(run: Measured) -> tuple[Flags, Numbers]:
    """They may shut most of a large input out. Over one round-off of allowance would hide a wrong activation."""
    rows, calls = run.rows, run.calls
    where = rows.like("op_type", _RECTIFYING) & rows.is_output & ~rows.is_backward & (run.off.magnitude > 0)
    of_inputs = calls.largest(run.off.rmse, rows.is_input & rows.is_real)[calls.of_row[where]]
    return where, np.minimum(of_inputs / run.off.magnitude[where], run.noise.floor[where])


def _in_sums(run: Measured, rmse: Numbers) -> tuple[Flags, Numbers]:
    """Terms that cancel leave a small output with their whole error."""
    rows, calls = run.rows, run.calls
    # The gradient of a bias is the sum of those that arrive at its op.
    of_bias = run.scales.is_summed & (rows.axes == 1) & (calls.forward >= 0)[calls.of_row]
    sums, adds = of_bias | rows.like("op_type", _SUMMING), rows.like("op_type", _ADDING)
    where = (sums | adds) & rows.is_output
    ops, size, magnitude = calls.of_row[where], rows.size[where], run.off.magnitude[where]

    of_inputs, norms = calls.largest(rmse, rows.is_input), calls.largest(rmse * np.sqrt(rows.size), rows.is_input)
    of_terms = np.where(of_bias[where], gathered(norms, calls.forward)[calls.forward[ops]], norms[ops]) / np.sqrt(size)
    cancelled = np.where(magnitude > 0, np.where(sums[where], of_terms, of_inputs[ops]) / magnitude, 0)
    # The backward of a mean or a loss spreads one number. What cancels in it is the difference that the forward took.
    spreads = (adds & rows.is_backward)[where] & (size > calls.largest(rows.size, rows.is_input)[ops])
    forward = calls.forward[ops]
    difference = np.sqrt(looked_up(calls.largest(run.off.magnitude, rows.is_output), forward))
    return where, np.where(spreads, np.nan_to_num(of_inputs[forward] / difference, posinf=0), cancelled)


def _in_first_gradients(run: Measured) -> tuple[Flags, Numbers]:
    """They come from a loss, which is seldom dumped, and whose softmax amplifies the error of the logits."""
    rows, calls = run.rows, run.calls
    where = (calls.is_backward & ~np.roll(calls.is_backward, 1))[calls.of_row] & rows.is_input
    made = np.flatnonzero(rows.is_real & rows.is_output & ~rows.is_backward & (rows.axes > 1))
    return where, looked_up(run.off.rmse[made], np.searchsorted(made, np.flatnonzero(where)) - 1)


def _in_attention(run: Measured, rmse: Numbers) -> Numbers:
    """A score's error is about the error of a query times the size of a key."""
    rows, calls = run.rows, run.calls
    # Where the softmax, or an inner attention, is compared itself, the module around it hides no scores.
    shown = calls.any(rows.compared & rows.like("op_type", ["*softmax*"])) | (run.attends & calls.any(rows.compared))
    hiding = run.attends & ~calls.encloses(shown)
    within, itself = looked_up(hiding, calls.parent)[calls.of_row], hiding[calls.of_row]
    after_scores = np.where(rows.is_input, within, itself)
    if not after_scores.any():
        return np.zeros(len(rows), np.float32)
    is_factor = ~rows.is_backward & ~rows.is_parameter & (rows["golden_max"] > 0)  # which a mask is not
    of_scores = run.upstream(np.where(is_factor, narrow(rmse * run.off.magnitude) / 2, 0))
    return np.where(after_scores, np.minimum(of_scores, _MOST_IN_ATTENTION), 0)
