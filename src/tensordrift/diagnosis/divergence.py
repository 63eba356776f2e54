"""Where the runs went different ways: in a shape, in an index, or at a near tie. What follows is judged leniently."""

from typing import NamedTuple

import numpy as np

from tensordrift.diagnosis.allowances.near_ties import AT_TIE, Choices, near_tie
from tensordrift.diagnosis.arrays import Flags, looked_up
from tensordrift.diagnosis.facts import Facts
from tensordrift.diagnosis.findings import size_limits
from tensordrift.diagnosis.tolerance import Allowed, Tolerance, waived
from tensordrift.vocabulary import Check

_NAME = "divergence"  # in `tensors.allowance`


class Divergence(NamedTuple):
    began: Flags  # the rows at which the runs diverged
    tipped: Flags  # the rows that pass only as a near tie that rounding tipped


def excuse_divergence(run: Facts, tolerance: Tolerance) -> Divergence:
    """Return where the runs diverged, having widened the tolerance of the rows that follow."""
    rows, calls, tipped = run.rows, run.calls, tolerance.rows(near_tie)
    tolerance.begin(_NAME)
    if run.whole.any("a near tie", tipped.any()):
        _, limit, measured = size_limits(run, tolerance)
        tipped &= rows.misshapen | (tolerance.error > np.fmin(limit, measured))
    began = rows.misshapen | (rows.is_discrete & (tolerance.error > 0)) | (tipped & ~rows.is_backward)
    if not (follows := run.upstream.any("divergence", began)).any():
        return Divergence(began, tipped)

    # These rows may hold other tokens, and so may be wholly different.
    choices = Choices(run)
    of_op = calls.any(began & ~rows.is_output) | looked_up(calls.any(began), calls.forward)
    unnested = rows.is_api | rows.has("producers")
    unrelated = follows & (of_op[calls.of_row] | choices.within | unnested | ~rows.by_values | rows.is_discrete)
    unrelated |= tipped & rows.is_input & ~rows.is_backward
    tolerance.allow(_NAME, Allowed(unrelated, explains=1, limit=np.where(rows.is_exact[unrelated], np.inf, 0)))
    # An expert's tokens in other places are no error that it could pass on.
    tolerance.allow(_NAME, Allowed(moved := unrelated & choices.within, hands_on=np.zeros(np.count_nonzero(moved))))
    tolerance.allow(_NAME, Allowed(follows & rows.misshapen, factors=waived(Check.SHAPE)))
    # In the other rows, only the few tokens that took another way may be off.
    tolerance.allow(_NAME, Allowed(few := follows & choices.few_are_off, factors=AT_TIE))
    tolerance.begin("what follows a divergence")
    _, limit, _ = size_limits(run, tolerance)
    return Divergence(began, tipped | ((few | tolerance.rows(near_tie)) & (tolerance.error > limit)))
