"""Choices that rounding can tip at a near tie: a top-k, a route, the side of a ReLU. Few elements are then far off."""

import numpy as np

from tensordrift.diagnosis.arrays import Flags, Numbers, looked_up
from tensordrift.diagnosis.measured import Measured
from tensordrift.diagnosis.rows import Rows

_EXTREMES = ("*.max*", "*.min*", "*.amax", "*.amin")
# They choose in their gradients alone.
_KINKED = ("*relu*", "*pool*", "*l1*loss*", "*hard*", "*clamp*", "*.clip*", "*.abs*", "*.where", *_EXTREMES)

_FEW = 4  # flips that can happen by chance, however small the error before
# The share of the elements that may flip, as a multiple of the error before them.
_NEAR_KINK, _NEAR_TIE = 2, 20
_NEAR_CHOICE = 8  # of its root, since one swap in a sort moves many indices

_MOST_OF_ROW = 0.7  # a kink flips some elements of a row, and never most of it
_MOST_IN_STATISTICS = 0.3
_SAME_NORM = 0.05
_TOKENS, _TOKEN_SHARE = 2, 1 / 8  # what an expert may gain or lose: so many, and this share more


class Flips:
    def __init__(self, run: Measured) -> None:
        self._run = run
        rows, off = run.rows, run.off
        # For each row, whether its op chooses, and whether that is inside one that does.
        choosing = _choosing(run)
        self._chooses, self.within = choosing[run.calls.of_row], run.calls.within(choosing)[run.calls.of_row]
        kinked = rows.is_backward & rows.like("op_type", _KINKED)
        self._at_choice = np.where(rows.is_input, self.within, self._chooses | kinked)
        self.can_occur: Flags = self._at_choice | (rows.is_backward & run.upstream.is_gap)
        # Few elements are off, and none by more than the tensor's own range.
        self.have_the_shape: Flags = off.is_sparse.copy()
        if off.is_sparse.any():
            self.have_the_shape &= rows["max_abs_err"] <= 2 * rows.reach()

    def possible(self, before: Numbers) -> Flags:
        """The rows whose error looks like flips, given the error `before` them."""
        rows = self._run.rows
        found = np.where(rows.is_discrete, self._in_indices(before), self._in_reals(before)) & rows.compared
        found |= _rerouted(rows, rows.misshapen & (self._chooses | self.within))
        return found & (before > 0) & np.isfinite(before + self._run.off.total) & rows.is_ordered & ~rows.is_parameter

    def may_be_unrelated(self, parted: Flags) -> Flags:
        """After the runs chose differently, these rows may hold other tokens. In the rest, only few may be off."""
        rows, calls = self._run.rows, self._run.calls
        of_op = calls.any(parted & ~rows.is_output) | looked_up(calls.any(parted), calls.forward)
        unnested = rows.is_api | rows.has("producers")
        unrelated: Flags = of_op[calls.of_row] | self.within | unnested | ~rows.by_values | rows.is_discrete
        return unrelated

    def _in_reals(self, before: Numbers) -> Flags:
        run, at_choice = self._run, self._at_choice
        rows, off = run.rows, run.off
        # Elsewhere in the backward pass, only as many as lie near a kink in code that was not dumped.
        few = (1 / rows["err_concentration"] < _FEW + _NEAR_KINK * rows.size * before) & (off.worst_row < _MOST_OF_ROW)
        anywhere = rows.is_backward & ~rows.is_gradient & run.upstream.is_gap & few
        unseen = rows.by_statistics & at_choice & ~rows.is_backward & (off.total < _MOST_IN_STATISTICS)
        # An expert that lost one token and gained another has all those between in other rows.
        shifted = self.within & rows.is_input & rows.by_values & ~rows.is_backward
        if shifted.any():
            shifted &= np.abs(rows["target_norm"] / rows["golden_norm"] - 1) < _SAME_NORM
        found: Flags = (self.have_the_shape & (at_choice | anywhere)) | unseen | shifted
        return found

    def _in_indices(self, before: Numbers) -> Flags:
        rows = self._run.rows
        share = np.where(self._at_choice, _NEAR_CHOICE * np.sqrt(before), _NEAR_TIE * before)
        chosen = rows.is_output | self._at_choice | (rows["noise_rel_l2"] > 0)
        found: Flags = chosen & ~(rows["n_diff"] > _FEW + rows.size * share) & ~rows.by_checksum
        return found


def _choosing(run: Measured) -> Flags:
    calls = run.calls
    named = calls.any(run.rows.like("op_type", run.rules.ops.choosing))
    # A whole layer or model may be named for its experts. It is known by the attention, or the choice, inside it.
    return named & ~(calls.encloses(run.attends) | (calls.encloses(named & calls.has_children) & (calls.parent < 0)))


def _rerouted(rows: Rows, candidates: Flags) -> Flags:
    """An expert that got a token more or less: the shapes differ in one axis, and by little."""
    found, where = np.zeros(len(rows), bool), np.flatnonzero(candidates)
    for row, ours, theirs in zip(where, rows.take("shape", where), rows.take("golden_shape", where), strict=True):
        if ours and theirs and len(ours) == len(theirs):
            differing = [(t, g) for t, g in zip(ours, theirs, strict=True) if t != g]
            found[row] = len(differing) == 1 and all(abs(t - g) <= _TOKENS + _TOKEN_SHARE * g for t, g in differing)
    return found
