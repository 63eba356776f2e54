"""Allowances for choices that rounding can tip at a near tie: a top-k, a route, the side of a ReLU."""

import numpy as np

from tensordrift.diagnosis.arrays import Flags, Numbers
from tensordrift.diagnosis.facts import Facts
from tensordrift.diagnosis.rows import Rows
from tensordrift.diagnosis.tolerance import Allowed, Tolerance, waived
from tensordrift.ops.spec import Trait
from tensordrift.vocabulary import Check

AT_TIE = waived(*set(Check) - {Check.BIAS, Check.NONFINITE, Check.LOCAL_ERROR})

_FEW = 4  # elements that can tip by chance, however small the error before
# The share of the elements that may tip, as a multiple of the error before them.
_NEAR_KINK, _NEAR_TIE = 2, 20
_NEAR_CHOICE = 8  # of its root, since one swap in a sort moves many indices

_MOST_OF_TOKEN = 0.7  # a kink tips some elements of a token, and never most of them
_MOST_IN_STATISTICS = 0.3
_SAME_NORM = 0.05
_TOKENS, _TOKEN_SHARE = 2, 1 / 8  # what an expert may gain or lose: so many, and this share more


class Choices:
    """Where a run makes choices. Arrays with an item a row."""

    def __init__(self, run: Facts) -> None:
        rows, calls = run.rows, run.calls
        named = calls.any(rows.is_listed(Trait.CHOOSES, run.rules.ops.choosing))
        # A whole layer or model may be named for its experts. It is known by the attention, or the choice, inside it.
        whole = calls.encloses(run.attends) | (calls.encloses(named & calls.has_children) & (calls.parent < 0))
        self.chooses: Flags = (named & ~whole)[calls.of_row]  # its op does
        self.within: Flags = calls.within(named & ~whole)[calls.of_row]  # an op around it does
        kinked = rows.is_backward & rows.is_a(Trait.KINKED)
        self.after_choice: Flags = np.where(rows.is_input, self.within, self.chooses | kinked)
        self.few_are_off: Flags = run.errors.is_sparse.copy()  # and none by more than the tensor's own range
        if self.few_are_off.any():
            self.few_are_off &= rows["max_abs_err"] <= 2 * rows.golden_max_abs()


def near_tie(run: Facts, tolerance: Tolerance) -> Allowed:
    """Return a waiver for rows after a choice, if no more elements are off than the error upstream could tip."""
    rows, choices, before = run.rows, Choices(run), tolerance.upstream
    where = np.where(rows.is_discrete, _in_indices(rows, choices, before), _in_reals(run, choices, before))
    where = (where & rows.compared) | _rerouted(rows, rows.misshapen & (choices.chooses | choices.within))
    where &= (before > 0) & np.isfinite(before + run.errors.total) & rows.is_ordered & ~rows.is_parameter
    return Allowed(where, factors=AT_TIE)


def _in_reals(run: Facts, choices: Choices, before: Numbers) -> Flags:
    rows, errors = run.rows, run.errors
    # Elsewhere in the backward pass, only as many as lie near a kink in code that was not dumped.
    few = 1 / rows["err_concentration"] < _FEW + _NEAR_KINK * rows.size * before
    anywhere = rows.is_backward & ~rows.is_gradient & run.upstream.is_gap & few & (errors.worst_token < _MOST_OF_TOKEN)
    unseen = rows.by_statistics & choices.after_choice & ~rows.is_backward & (errors.total < _MOST_IN_STATISTICS)
    # An expert that lost one token and gained another has all those between in other places.
    shifted = choices.within & rows.is_input & rows.by_values & ~rows.is_backward
    if shifted.any():
        shifted &= np.abs(rows["target_norm"] / rows["golden_norm"] - 1) < _SAME_NORM
    found: Flags = (choices.few_are_off & (choices.after_choice | anywhere)) | unseen | shifted
    return found


def _in_indices(rows: Rows, choices: Choices, before: Numbers) -> Flags:
    share = np.where(choices.after_choice, _NEAR_CHOICE * np.sqrt(before), _NEAR_TIE * before)
    chosen = rows.is_output | choices.after_choice | (rows["noise_rel_l2"] > 0)
    found: Flags = chosen & ~(rows["n_diff"] > _FEW + rows.size * share) & ~rows.by_checksum
    found &= rows.round_off() == 0  # no choice gives its indices as floats
    return found


def _rerouted(rows: Rows, candidates: Flags) -> Flags:
    """Return the rows of an expert that got a token more or less: the shapes differ in one axis, and by little."""
    found, where = np.zeros(len(rows), bool), np.flatnonzero(candidates)
    for row, ours, theirs in zip(where, rows.take("shape", where), rows.take("golden_shape", where), strict=True):
        if ours and theirs and len(ours) == len(theirs):
            differing = [(t, g) for t, g in zip(ours, theirs, strict=True) if t != g]
            found[row] = len(differing) == 1 and all(abs(t - g) <= _TOKENS + _TOKEN_SHARE * g for t, g in differing)
    return found


ALLOWANCES = (near_tie,)
