"""Allowances for tensors that are near zero beside their peers, or that have few elements."""

import numpy as np

from tensordrift.diagnosis import result_names
from tensordrift.diagnosis.arrays import Flags, Numbers
from tensordrift.diagnosis.checks import TINY
from tensordrift.diagnosis.facts import Facts
from tensordrift.diagnosis.tolerance import Allowed, Tolerance, waived
from tensordrift.vocabulary import Check

# Of the size of a tensor's peers.
_NOTHING = 1e-8  # below the last digit that float32 keeps of them
_RESIDUE = 1e-5  # what rounding leaves of a sum that should be zero
_SMALL_GRADIENT = 0.1  # a smaller one is a sum whose terms cancelled

_LOGIT_ERRORS = 2  # a cross entropy takes the difference of two logits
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
    where = (rows.size < TINY) & ~rows.by_statistics & is_predicted
    return Allowed(where & ~_loose_losses(run), factors=_TINY_FACTORS)


def small_loss(run: Facts, _: Tolerance) -> Allowed:
    """Return the absolute error of the logits, as the limit of a loose loss. A small one moves by that share of it."""
    rows, where = run.rows, _loose_losses(run)
    if not where.any():
        return Allowed(where)
    of_logits = run.upstream("logits", np.where(rows.named(rows.is_real, result_names.LOGITS), run.rounded_rmse, 0))
    limit = np.minimum(_LOGIT_ERRORS * of_logits / np.maximum(run.errors.golden_rms, 1), 1)
    return Allowed(where, limit=limit[where], factors=waived(Check.WORST_TOKEN, Check.WORST_ELEMENT))  # it has one


def _loose_losses(run: Facts) -> Flags:
    """Return the losses that follow large tensors. Their terms have one sign, so chance leaves none of them small."""
    rows = run.rows
    found = rows.named(rows.is_loose & (rows.size == 1) & rows.is_real & ~rows.is_backward, result_names.LOSS)
    return found & run.upstream.any("a large tensor", rows.is_real & (rows.size >= TINY)) if found.any() else found


def rectified_token(run: Facts, _: Tolerance) -> Allowed:
    """Return a waiver of the worst token after a ReLU, which may leave nearly nothing of one. Elements still count."""
    rows = run.rows
    where = (rows["golden_min"] == 0) & (rows["target_min"] == 0) & (rows.axes > 1) & ~rows.is_backward
    return Allowed(where, factors=waived(Check.WORST_TOKEN))


def scaled(run: Facts, chosen: Flags, scale: Numbers) -> Allowed:
    """Return the scale, for those of the chosen rows that are smaller than it."""
    where = chosen & run.peers.has_size & (scale > run.errors.golden_rms)
    return Allowed(where, scale=scale[where])


ALLOWANCES = (negligible, near_zero, small_gradient, few_elements, small_loss, rectified_token)
