"""The checks. Each returns the rows that it applies to, a value and a limit. Its name is a word of `Check`."""

from typing import NamedTuple

import numpy as np

from tensordrift.diagnosis.arrays import Flags, Numbers, constant
from tensordrift.diagnosis.facts import Facts
from tensordrift.diagnosis.tolerance import Tolerance
from tensordrift.vocabulary import Check

# Margins, as multiples of `rules.margins.gain`.
ACROSS_GAP = 1.5  # for a gradient, and wherever several steps lie between two dumped tensors
_SUMMED = 2.5  # for a parameter's gradient: a sum over all tokens, in which much cancels
_STATISTICS, _BACKWARD_STATISTICS = 2, 4
_BIAS, _TOKEN, _ELEMENT = 0.625, 2, 4

_OF_COARSE = 1.5  # times what is expected of an 8-bit float, beside its bound

TINY = 64  # elements: the error of fewer is too much a matter of chance
_ROUNDINGS = 2  # that a weight may have been through
_DOMINANT = 0.75  # the share of the squared error that makes a scale or an offset its cause
_BLIND_BIAS, _BLIND_ELEMENT = 0.25, 0.5  # of the bound: they stand in where nothing is known upstream
_WRONG_WEIGHT = 0.4  # a scale or an offset that no drift in training gives a weight
_BEST_LOGIT = 4  # standard deviations above the mean
_FEWEST_NATS = 0.1  # less is left to the other checks
_REQUANTISED = 0.01  # of a norm: rounding a result to 8 bits changes it less
_HIDDEN = 2  # times: the tokens are so much further off than the whole
_RISE = 1.5  # times: a pattern counts only if the error of the whole has grown too


class Outcome(NamedTuple):
    """A row fails if the check applies to it, and its value is not within its limit. So NaN fails."""

    applies: Flags
    value: Numbers
    limit: Numbers


def local_error(run: Facts, tolerance: Tolerance) -> Outcome:
    """Return each recomputed op's own error over its rounding, against a margin. Nothing upstream can excuse it."""
    return Outcome(~np.isnan(run.own.worst), run.own.worst, constant(run.own.limit, len(run.rows)))


def growth(run: Facts, tolerance: Tolerance) -> Outcome:
    """Return each row's error, against a margin times the error that is expected of it."""
    rows = run.rows
    many_steps = run.upstream.is_gap | run.attends[run.calls.of_row] | rows.is_a("recurrent")
    margin = np.select([rows.is_summed, rows.is_backward | many_steps], np.array([_SUMMED, ACROSS_GAP], np.float32), 1)
    # A loose file's gradient has other parameters' gradients before it, in which as much has cancelled.
    margin[rows.is_gradient & ~rows.has("forward_op") & ~rows.has("op_type")] = 1
    limit = run.rules.margins.gain * margin * tolerance.expected
    # The rounding of an 8-bit float is known, and so large that a margin on it would let anything pass.
    np.minimum(limit, _OF_COARSE * tolerance.expected + run.noise.bound, out=limit, where=run.noise.is_coarse)
    return Outcome(rows.compared, tolerance.error, limit)


def statistics(run: Facts, tolerance: Tolerance) -> Outcome:
    """Return the change in the norm, mean and extremes, against a wider margin: they show only part of an error."""
    margin = np.where(run.rows.is_backward, np.float32(_BACKWARD_STATISTICS), _STATISTICS)
    return Outcome(run.rows.by_statistics, tolerance.error, run.rules.margins.gain * margin * tolerance.expected)


def argument(run: Facts, tolerance: Tolerance) -> Outcome:
    """Return the error of each plain value, such as an epsilon, against the limit of `growth`."""
    return growth(run, tolerance)._replace(applies=run.rows.is_scalar)


def bound(run: Facts, tolerance: Tolerance) -> Outcome:
    """Return the error of the rows that have no order, or nothing upstream, against a fixed number of round-offs."""
    grown = np.where(run.rows.by_statistics, statistics(run, tolerance).limit, growth(run, tolerance).limit)
    return Outcome(~run.rows.is_ordered | (run.is_blind & (grown < run.noise.bound)), tolerance.error, run.noise.bound)


def parameter(run: Facts, tolerance: Tolerance) -> Outcome:
    """Return each parameter's error, against what rounding alone gives."""
    # One that fails its grid gets that grid's error, which a second look takes for its noise.
    of_grid = np.where(run.rows.has("grid_cause"), _ROUNDINGS * run.rows["grid_rel_l2"], 0)
    return Outcome(run.rows.is_parameter, tolerance.error, np.maximum(_ROUNDINGS * run.noise.floor, of_grid))


def replica(run: Facts, tolerance: Tolerance) -> Outcome:
    """Return the error of each cross-check, such as one replica against another, against a few round-offs."""
    return Outcome(run.rows.is_cross_check, tolerance.error, run.rules.margins.gain * run.noise.floor)


def samples(run: Facts, tolerance: Tolerance) -> Outcome:
    """Return what pairing by samples found wrong, such as a sample that was taken twice, against no limit at all."""
    return Outcome(run.rows.is_finding, tolerance.error, np.zeros_like(tolerance.error))


def exact(run: Facts, tolerance: Tolerance) -> Outcome:
    """Return the error of integers and checksums, against none, unless something upstream is wholly different."""
    return Outcome(run.rows.is_exact, tolerance.error, np.where(tolerance.upstream >= 1, np.float32("inf"), 0))


def noise_run(run: Facts, tolerance: Tolerance) -> Outcome:
    """Return each row's error, against a margin times the error that it has in the noise run."""
    rows = run.rows
    limit = run.rules.margins.noise_run * (rows["noise_rel_l2"] + run.noise.floor / 2)
    return Outcome(rows.by_values & ~rows.is_discrete & rows.has("noise_rel_l2"), tolerance.error, limit)


def shape(run: Facts, tolerance: Tolerance) -> Outcome:
    """Return the rows whose shapes differ, against a limit that they cannot meet."""
    return Outcome(run.rows.misshapen, np.ones_like(tolerance.error), np.zeros_like(tolerance.error))


def nonfinite(run: Facts, tolerance: Tolerance) -> Outcome:
    """Return the rows with a NaN or Inf that the other side lacks. They pass only if one lies upstream too."""
    limit = np.where(np.isinf(tolerance.upstream), np.float32("inf"), 0)
    return Outcome(np.isinf(tolerance.error) & ~run.rows.is_scalar, tolerance.error, limit)


def grid(run: Facts, tolerance: Tolerance) -> Outcome:
    """Return each quantised weight's error over the most that its grid explains, against 1."""
    return Outcome(run.grids.is_on_grid, run.grids.ratio, constant(1, len(run.rows)))


def bias(run: Facts, tolerance: Tolerance) -> Outcome:
    """Return the part of the error that is a scale or an offset, against what bias upstream and chance give.

    Noise does not line up with the golden, nor keep one sign. A wrong scale or offset does, however small it is.
    """
    rows, biased = run.rows, run.errors.bias()
    # Noise does line up when few elements or few tokens carry it. And a large error shrinks what is left.
    error = np.fmax(tolerance.upstream_of_whole, tolerance.explains / tolerance.share)
    independent = np.fmin(1 / rows["err_concentration"], 4 * rows.size / rows.last_axis)  # four to a token, at most
    two_deviations, shrinking = 2 / np.sqrt(independent), 4 * error
    by_chance = error * np.minimum(two_deviations + shrinking, 2)
    before = run.upstream(f"bias, {tolerance.kind}", biased * tolerance.share)
    limit = run.rules.margins.gain * _BIAS * (before + by_chance + run.noise.floor / 2)
    np.maximum(limit, run.noise.bound * _BLIND_BIAS, out=limit, where=run.is_blind)
    limit[rows.is_weight & (rows.is_parameter | (rows.axes == 1))] = _WRONG_WEIGHT
    applies = _shows_pattern(run) & (rows.size >= TINY) & (biased**2 > _DOMINANT * run.errors.total**2)
    return Outcome(applies, biased, limit)


def worst_token(run: Facts, tolerance: Tolerance) -> Outcome:
    """Return the worst token's error, against the worst upstream. One token can hardly move the error of the whole."""
    rows, errors = run.rows, run.errors
    before = np.maximum(run.upstream("worst token", errors.worst_token), tolerance.expected)
    np.maximum(run.noise.bound, errors.mean_token, out=before, where=run.is_blind)
    # Among the tokens of many calls, one that is wholly wrong leaves the error of the whole as it was.
    has_grown = (tolerance.error > _RISE * tolerance.expected) | (rows.has("by_samples") & ~rows.is_backward)
    limit = run.rules.margins.gain * _TOKEN * before
    # Behind a few huge tokens, all the others may be wrong. Their error is handed on, so it answers to `growth` too.
    ordinary = errors.of_ordinary_tokens() * tolerance.share
    if (is_hidden := (ordinary > errors.worst_token / 2) & (tolerance.error < ordinary / _HIDDEN)).any():
        grown = tolerance.widened(Check.GROWTH, growth(run, tolerance).limit)
        grown = np.maximum(grown, np.maximum(tolerance.limit, run.noise.bound))
        is_hidden &= ordinary > grown
        np.minimum(limit, grown, out=limit, where=is_hidden)
    applies = _shows_pattern(run) & ~rows.is_summed & ~rows.is_weight & (has_grown | is_hidden)
    return Outcome(applies, errors.worst_token, limit)


def worst_element(run: Facts, tolerance: Tolerance) -> Outcome:
    """Return the worst element's error, against the worst upstream. One channel can hardly move even its token."""
    rows, worst = run.rows, run.errors.worst_element() * tolerance.share
    before = run.upstream(f"worst element, {tolerance.kind}", np.maximum(worst, run.errors.worst_token))
    before = np.maximum(before, tolerance.expected)
    np.maximum(before, run.noise.bound * _BLIND_ELEMENT, out=before, where=run.is_blind)
    # Each element of a parameter differs by rounding alone.
    limit = run.rules.margins.gain * np.where(rows.is_parameter, run.noise.floor, _ELEMENT * before)
    return Outcome(_shows_pattern(run) & ~rows.is_summed, worst, limit)


def distribution(run: Facts, tolerance: Tolerance) -> Outcome:
    """Return the error of the likely tokens' logits, in nats. An offset that all logits share hides it in the others.

    That error is the root of twice the KL divergence. It is held to the logits' rounding and the error of their spread.
    """
    rows, size = run.rows, run.errors.golden_rms
    if not (applies := rows.has("centred_rms")).any():
        return Outcome(applies, tolerance.error, tolerance.error)
    spread, share = rows["centred_rms"], run.rules.margins.gain / 4
    rounding = run.noise.floor * (size + _BEST_LOGIT * spread)
    relative = np.where(run.is_blind | ~rows.is_ordered, run.noise.bound, run.rules.margins.gain * tolerance.expected)
    handed_on = 2 * np.minimum(rows["centred_rmse"], np.maximum(tolerance.upstream, tolerance.explains) * size)
    limit = np.maximum(share * rounding + np.maximum(relative * spread, handed_on), _FEWEST_NATS)
    applies = applies & _shows_pattern(run) & ~tolerance.waives(Check.WORST_TOKEN)
    return Outcome(applies, np.sqrt(2 * rows["softmax_kl"]), limit)


def passed_on(run: Facts, tolerance: Tolerance) -> Outcome:
    """Return how much a module changes the norm of a result that the golden's module only passes on from inside it.

    In a quantised model, the error upstream is so large that a factor there would pass every other check.
    """
    rows, calls = run.rows, run.calls
    if not run.grids.is_quantised.any():
        return Outcome(run.grids.is_quantised, tolerance.error, tolerance.error)
    results = np.flatnonzero(run.grids.is_quantised & _shows_pattern(run) & rows.is_output & ~rows.is_backward)
    changes, ops = np.full(len(rows), np.nan), calls.of_row[results]
    marks = rows["golden_norm"][results].tolist(), rows["golden_mean"][results].tolist()
    norms = rows["target_norm"][results]
    inner = dict(zip(zip(calls.parent[ops].tolist(), *marks, strict=True), norms.tolist(), strict=True))
    changes[results] = np.abs(norms / [inner.get(key, np.nan) for key in zip(ops.tolist(), *marks, strict=True)] - 1)
    return Outcome(np.isfinite(changes), changes, np.maximum(run.rules.margins.gain * run.noise.floor, _REQUANTISED))


def _shows_pattern(run: Facts) -> Flags:
    """Return the rows of real values, less those that are within the margin of the noise run."""
    rows = run.rows
    return (
        rows.by_values & ~rows.is_discrete & ~(run.errors.total <= run.rules.margins.noise_run * rows["noise_rel_l2"])
    )


# A row answers to one check of size: the last of these that applies to it, or else to `noise_run`.
OF_SIZE = (growth, statistics, argument, bound, parameter, replica, samples, exact)
OF_FORM = (shape, nonfinite, grid)
OF_OP = (local_error,)  # an op that passes it, with a golden's formula, is cleared of those of size and pattern
OF_PATTERN = (bias, worst_token, worst_element, distribution, passed_on)  # they need values
