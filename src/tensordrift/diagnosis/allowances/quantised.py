"""Allowances for weights that are the golden's rounded to a grid, and for what they act on."""

from tensordrift.diagnosis.arrays import medians
from tensordrift.diagnosis.facts import Facts
from tensordrift.diagnosis.tolerance import Allowed, Tolerance, waived
from tensordrift.vocabulary import Check


def quantised_weight(run: Facts, _: Tolerance) -> Allowed:
    """Return a waiver for a weight that passes the check `grid`, which holds each of its elements."""
    where = run.grids.is_sound
    return Allowed(where, limit=run.grids.error[where], factors=waived(*{*Check} - {Check.GRID}))


def quantised_model(run: Facts, _: Tolerance) -> Allowed:
    """Return a typical weight's error for loose tensors, where the dump does not say which weight acts on which."""
    rows, steps = run.rows, run.calls.rank_step_of_row
    if not (weights := run.grids.is_sound & rows.is_loose).any():
        return Allowed(weights)
    typical = medians(run.grids.error, steps, weights)[steps]
    where = rows.is_loose & rows.is_ordered & rows.is_real & (typical > 0)
    return Allowed(where, explains=typical[where])


ALLOWANCES = (quantised_weight, quantised_model)
