"""Allowances for weights after step 0, which each run has moved by its own noisy gradients."""

import numpy as np

from tensordrift.diagnosis.allowances.small import scaled
from tensordrift.diagnosis.arrays import Flags, Numbers, fingerprints
from tensordrift.diagnosis.facts import Facts
from tensordrift.diagnosis.tolerance import Allowed, Tolerance, waived
from tensordrift.pairing.weights import weight_of
from tensordrift.vocabulary import Check

_UNUSUAL = 6  # times the drift of the median weight
_MOST_DRIFT = 0.25
_WANDERING = 0.1  # of a typical matrix's size: the error that each update may give a bias
_SMALL_WEIGHT = 0.5  # of a typical matrix's size: a smaller weight wanders as a bias does
_TURNED = 8  # roots of the round-off: the L2 error of a healthy update
_BESIDE_NOISE = 1.5  # times the error of a weight's noisy elements: the others add theirs
_DRIFT_GAIN = 4  # times the drift beyond rounding


def small_weight(run: Facts, _: Tolerance) -> Allowed:
    """Return a typical matrix's size, as the scale of a smaller weight. Biases begin at zero."""
    return scaled(run, _trained(run), _matrix_size(run))


def weight_drift(run: Facts, tolerance: Tolerance) -> Allowed:
    """Return a limit of several times the drift of the other weights, within a bound that grows with the step."""
    where = _trained(run)
    # Norm layers hardly move, and may be most of the weights. So the matrices have a say of their own.
    usual = np.maximum(*(run.peers.median(tolerance.error, kind) for kind in (where, _matrices(run))))[where]
    most = np.minimum(run.rows["step"][where] * np.sqrt(run.noise.floor[where]), _MOST_DRIFT)
    return Allowed(where, limit=np.minimum(_UNUSUAL * usual, most), factors=waived(Check.WORST_ELEMENT))


def wandering_bias(run: Facts, tolerance: Tolerance) -> Allowed:
    """Return a limit that grows with the step, for biases and single elements. Adam makes a full step of pure noise."""
    rows = run.rows
    where = _trained(run) & ((rows.size <= rows.last_axis) | run.errors.is_sparse | (tolerance.share < _SMALL_WEIGHT))
    of_matrix = np.minimum(_WANDERING * rows["step"][where], 1)
    return Allowed(where, limit=of_matrix * np.fmin(_matrix_size(run)[where] / run.errors.golden_rms[where], 1))


def measured_update(run: Facts, tolerance: Tolerance) -> Allowed:
    """Return a share of each step's update, as the limit of a weight whose update has a check of its own.

    Noise of size e turns a share e of Adam's steps round. Where no matrix gives a scale, a bias may turn them all.
    """
    rows = run.rows
    where = _trained(run) & rows.has("update_size")
    if not where.any():
        return Allowed(where)
    sizes, share = rows["update_size"] / np.sqrt(rows.size), np.minimum(_TURNED * np.sqrt(run.noise.floor), 1)
    wanders = (rows.size <= rows.last_axis) & (_matrix_size(run) == 0)
    steps = rows["step"] - rows["update_from"][where].min()
    errors = steps * np.where(wanders, 2 * np.fmax(sizes, run.peers.median(sizes, where)), share * sizes)
    limit = np.nan_to_num(errors / run.errors.golden_rms * tolerance.share, posinf=0)
    return Allowed(where, limit=limit[where], factors=waived(Check.BIAS))


def stepped_noise(run: Facts, tolerance: Tolerance) -> Allowed:
    """Return the error that updates so far were measured to add where the gradient was noise, as a weight's limit.

    Each step adds at most twice a typical weight's update: Adam's full step, turned round.
    """
    rows = run.rows
    is_measured = _trained(run) & (rows["update_noise"] > 0)
    if not is_measured.any():
        return Allowed(is_measured)
    sizes, noise = (rows[name] / np.sqrt(rows.size) for name in ("update_size", "update_noise"))
    most = 2 * np.fmax(sizes, run.peers.median(sizes, _trained(run) & rows.has("update_size")))
    where = _trained(run)
    names = np.unique([weight_of(name) for name in rows.take("name", np.flatnonzero(where))], return_inverse=True)[1]
    marks = fingerprints([names, *(rows.codes(name)[0][where] for name in ("rank", "model"))])
    weights, steps = (np.unique(each, return_inverse=True)[1] for each in (marks, rows["step"][where]))
    added = np.zeros((steps.max() + 1, weights.max() + 1))
    np.add.at(added, (steps, weights), np.where(is_measured, np.minimum(noise, most), 0)[where])
    errors = _BESIDE_NOISE * added.cumsum(0)[steps, weights]
    return Allowed(where, limit=np.nan_to_num(errors * (tolerance.share / run.errors.golden_rms)[where], posinf=0))


def drifted_layer(run: Facts, _: Tolerance) -> Allowed:
    """Return the error that a matrix's drift gives its op's output. Updates lie along the inputs, unlike rounding."""
    rows, error = run.rows, run.errors.total
    beyond_rounding = np.sqrt(np.maximum(error**2 - (run.noise.floor / 2) ** 2, 0))
    of_op = run.calls.largest(error + _DRIFT_GAIN * beyond_rounding, _trained(run) & (rows.axes > 1))[run.calls.of_row]
    where = rows.is_output & (of_op > 0)
    return Allowed(where, explains=of_op[where])


def _trained(run: Facts) -> Flags:
    return run.rows.is_weight & run.rows.is_trained


def _matrices(run: Facts) -> Flags:
    return run.rows.is_weight & (run.rows.axes > 1) & (run.rows.is_parameter | run.rows.is_product)


def _matrix_size(run: Facts) -> Numbers:
    return run.peers.median(run.errors.golden_rms, _matrices(run))


ALLOWANCES = (small_weight, weight_drift, wandering_bias, measured_update, stepped_noise, drifted_layer)
