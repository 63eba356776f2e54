"""Choices that rounding can tip at a near tie: a top-k, a route, the side of a ReLU. Few elements are then far off."""

import numpy as np

from tensordrift.diagnosis.calls import Calls, looked_up
from tensordrift.diagnosis.measured import Measured
from tensordrift.diagnosis.rows import Flags, Numbers, Rows

_EXTREMES = ("*.max*", "*.min*", "*.amax", "*.amin")
# They choose in their gradients alone.
_KINKED = ("*relu*", "*pool*", "*l1*loss*", "*hard*", "*clamp*", "*.clip*", "*.abs*", "*.where", *_EXTREMES)
_FEW = 4  # flips that can happen by chance, however small the error before
_NESTING = 3  # how deep inside a module its choice may show
_MOST_OF_ROW = 0.7  # a kink flips some elements of a row, and never most of it
_MOST_IN_STATISTICS = 0.3
_SAME_NORM = 0.05


def choices(run: Measured) -> tuple[Flags, Flags]:
    """For each op, whether it chooses, and whether it is inside one that does."""
    calls = run.calls
    chooses, within = calls.any(run.rows.like("op_type", run.rules.ops.choosing)), np.zeros(len(calls), bool)
    # A whole layer or model may be named for its experts. It is known by the attention, or the choice, inside it.
    chooses &= ~(_encloses(calls, run.attends) | (_encloses(calls, chooses & calls.has_children) & (calls.parent < 0)))
    for _ in range(_NESTING):
        within = looked_up(chooses | within, calls.parent)
    return chooses, np.where(calls.forward >= 0, within[calls.forward], within)


def _encloses(calls: Calls, chosen: Flags) -> Flags:
    found = np.zeros(len(calls), bool)
    for _ in range(_NESTING):
        found[calls.parent[(chosen | found) & (calls.parent >= 0)]] = True
    return found


def looks_flipped(run: Measured, before: Numbers) -> Flags:
    """The rows whose error looks like flips, given the error `before` them."""
    rows, off = run.rows, run.off
    chooses, within = (of_op[run.calls.of_row] for of_op in choices(run))
    kinked = rows.is_backward & rows.like("op_type", _KINKED)
    at_choice = np.where(rows.is_input, within, chooses | kinked)

    # Elsewhere in the backward pass, only as many as lie near a kink in code that was not dumped.
    few = (1 / rows["err_concentration"] < _FEW + 2 * rows.size * before) & (off.worst_row < _MOST_OF_ROW)
    anywhere = rows.is_backward & ~rows.is_gradient & run.upstream.is_gap & few
    unseen = rows.by_statistics & at_choice & ~rows.is_backward & (off.total < _MOST_IN_STATISTICS)
    # An expert that lost one token and gained another has all those between in other rows.
    shifted = within & rows.is_input & (np.abs(rows["target_norm"] / rows["golden_norm"] - 1) < _SAME_NORM)
    reals = (is_flip_shaped(run) & (at_choice | anywhere)) | unseen | (shifted & rows.by_values & ~rows.is_backward)
    # One swap in a sort moves many indices.
    share = np.where(at_choice, 8 * np.sqrt(before), 20 * before)
    chosen = rows.is_output | at_choice | (rows["noise_rel_l2"] > 0)
    indices = chosen & ~(rows["n_diff"] > _FEW + rows.size * share) & ~rows.by_checksum
    found = np.where(rows.is_discrete, indices, reals) & rows.compared
    found |= _rerouted(rows, rows.misshapen & (chooses | within))
    return found & (before > 0) & np.isfinite(before + off.total) & rows.is_ordered & ~rows.is_parameter


def is_flip_shaped(run: Measured) -> Flags:
    """Few elements are off, and none by more than the tensor's own range."""
    return run.off.is_sparse & (run.rows["max_abs_err"] <= 2 * run.rows.reach)


def may_be_unrelated(run: Measured, parted: Flags) -> Flags:
    """After the runs chose differently, these rows may hold other tokens. In the rest, only few may be off."""
    rows, calls = run.rows, run.calls
    fed = calls.any(parted & ~rows.is_output)
    of_op = choices(run)[1] | fed | looked_up(calls.any(parted), calls.forward)
    unnested: Flags = rows.is_api | rows.has("producers")
    unrelated: Flags = of_op[calls.of_row] | unnested | ~rows.by_values | rows.is_discrete
    return unrelated


def _rerouted(rows: Rows, candidates: Flags) -> Flags:
    """An expert that got a token more or less: the shapes differ in one axis, and by little."""
    found, where = np.zeros(len(rows), bool), np.flatnonzero(candidates)
    for row, ours, theirs in zip(where, rows.take("shape", where), rows.take("golden_shape", where), strict=True):
        if ours and theirs and len(ours) == len(theirs):
            differing = [(t, g) for t, g in zip(ours, theirs, strict=True) if t != g]
            found[row] = len(differing) == 1 and all(abs(t - g) <= 2 + g / 8 for t, g in differing)
    return found
