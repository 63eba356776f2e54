"""Allowances for weights that are the golden's rounded to a grid, and for what they act on."""

import numpy as np

from tensordrift.diagnosis.arrays import medians
from tensordrift.diagnosis.facts import Facts
from tensordrift.diagnosis.tolerance import Allowed, Tolerance, waived
from tensordrift.vocabulary import Check


def quantised_weight(run: Facts, _: Tolerance) -> Allowed:
    """Return a waiver for a weight that passes the check `grid`, which holds each of its elements."""
    where = run.grids.is_sound
    return Allowed(where, limit=run.grids.error[where], factors=waived(*{*Check} - {Check.GRID}))


def quantised_model(run: Facts, _: Tolerance) -> Allowed:
    """Return a typical weight's error, for loose tensors and behind unrecorded modules. Any weight may act on them."""
    rows, steps = run.rows, run.calls.rank_step_of_row
    if not (where := run.grids.is_quantised & rows.is_real & ~rows.is_parameter & rows.is_ordered).any():
        return Allowed(where)
    hides = rows.has("hides")
    is_behind = np.where(rows.is_input, rows.has("parent") & run.calls.in_rank_step_of(hides), hides)
    where &= rows.is_loose | (run.is_blind & is_behind)
    return Allowed(where, explains=medians(run.grids.error, steps, run.grids.is_sound)[steps][where])


def quantised_input(run: Facts, _: Tolerance) -> Allowed:
    """Return the error that its grid gives a quantised layer's input, if that was rounded to 8 bits on its way in."""
    where = run.rows.has("grid_rel_l2") & ~run.grids.is_on_grid
    return Allowed(where, explains=run.rows["grid_rel_l2"][where])


ALLOWANCES = (quantised_weight, quantised_model, quantised_input)
