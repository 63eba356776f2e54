"""Allowances for tensors that are near zero beside their peers, or that have few elements."""

import numpy as np

from tensordrift.diagnosis.arrays import Flags, Numbers
from tensordrift.diagnosis.checks import TINY
from tensordrift.diagnosis.facts import Facts
from tensordrift.diagnosis.tolerance import Allowed, Tolerance, waived
from tensordrift.vocabulary import Check

# Of the size of a tensor's peers.
_NOTHING = 1e-8  # below the last digit that float32 keeps of them
_RESIDUE = 1e-5  # what rounding leaves of a sum that should be zero
_SMALL_GRADIENT = 0.1  # a smaller one is a sum whose terms cancelled

_TINY_FACTORS = dict.fromkeys((Check.GROWTH, Check.ARGUMENT, Check.BOUND, Check.NOISE_RUN), 4)


def negligible(run: Facts, _: Tolerance) -> Allowed:
    """Return a waiver of every check, where both the golden and the error are too small to matter to anything."""
    is_nothing = np.maximum(run.errors.golden_rms, run.errors.rmse) < _NOTHING * run.peers.size()
    return Allowed(run.peers.has_size & ~run.rows.is_parameter & is_nothing, factors=waived(*Check))


def near_zero(run: Facts, _: Tolerance) -> Allowed:
    """Return its peers' size, as the scale of a tensor that holds only what rounding left of zero."""
    is_residue = run.errors.golden_rms < _RESIDUE * run.peers.size()
    return scaled(run, is_residue & ~run.rows.is_summed & ~run.rows.is_weight, run.peers.size())


def small_gradient(run: Facts, _: Tolerance) -> Allowed:
    """Return a tenth of its peers' size, as the scale of a parameter's gradient that is smaller."""
    return scaled(run, run.rows.is_summed, _SMALL_GRADIENT * run.peers.size())


def few_elements(run: Facts, _: Tolerance) -> Allowed:
    """Return wider limits for tensors so small that their error is a matter of chance."""
    rows = run.rows
    is_predicted = rows.is_ordered | rows.has("noise_rel_l2")  # the bound on loose files is wide already
    return Allowed((rows.size < TINY) & ~rows.by_statistics & is_predicted, factors=_TINY_FACTORS)


def rectified_token(run: Facts, _: Tolerance) -> Allowed:
    """Return a waiver of the worst token after a ReLU, which may leave nearly nothing of one. Elements still count."""
    rows = run.rows
    where = (rows["golden_min"] == 0) & (rows["target_min"] == 0) & (rows.axes > 1) & ~rows.is_backward
    return Allowed(where, factors=waived(Check.WORST_TOKEN))


def scaled(run: Facts, chosen: Flags, scale: Numbers) -> Allowed:
    """Return the scale, for those of the chosen rows that are smaller than it."""
    where = chosen & run.peers.has_size & (scale > run.errors.golden_rms)
    return Allowed(where, scale=scale[where])


ALLOWANCES = (negligible, near_zero, small_gradient, few_elements, rectified_token)
