"""Choices that rounding can tip at a near tie: a top-k, a route, the side of a ReLU. Few elements are then far off."""

import numpy as np

from tensordrift.diagnosis.measured import Measured
from tensordrift.diagnosis.rows import Flags, Numbers, Rows

_FEW = 4  # flips that can happen by chance, however small the error before
_NESTING = 3  # how deep inside a module its choice may show


def looks_flipped(run: Measured, before: Numbers) -> Flags:
    """The rows whose error looks like flips, given the error `before` them."""
    rows, calls = run.rows, run.calls
    chooses, within = calls.any(rows.like("op_type", run.rules.ops.choosing)), np.zeros(len(calls), bool)
    for _ in range(_NESTING):
        within = (calls.parent >= 0) & (chooses | within)[calls.parent]
    within = np.where(calls.forward >= 0, within[calls.forward], within)
    kinked = rows.is_backward & rows.like("op_type", run.rules.ops.kinked)
    at_choice = np.where(rows.is_input, within[calls.of_row], chooses[calls.of_row] | kinked)

    # Elsewhere in the backward pass, only as many as lie near a kink in code that was not dumped.
    few = 1 / rows["err_concentration"] < _FEW + 2 * rows.size * before
    anywhere = rows.is_backward & run.upstream.is_gap & few
    reals = run.off.is_sparse & (rows["max_abs_err"] <= 2 * rows.reach) & (at_choice | anywhere)
    indices = (rows.is_output | at_choice) & ~(rows["n_diff"] > _FEW + 8 * rows.size * np.sqrt(before))
    unseen = rows.by_statistics & at_choice & ~rows.is_backward
    found = np.where(rows.is_discrete, indices & ~rows.by_checksum, reals | unseen) & rows.compared
    found |= _rerouted(rows, rows.misshapen & (chooses | within)[calls.of_row])
    return found & (before > 0) & np.isfinite(before + run.off.total) & rows.is_ordered & ~rows.is_parameter


def _rerouted(rows: Rows, candidates: Flags) -> Flags:
    """An expert that got a token more or less: the shapes differ in one axis, and by little."""
    found, where = np.zeros(len(rows), bool), np.flatnonzero(candidates)
    for row, ours, theirs in zip(where, rows.take("shape", where), rows.take("golden_shape", where), strict=True):
        if ours and theirs and len(ours) == len(theirs):
            differing = [(t, g) for t, g in zip(ours, theirs, strict=True) if t != g]
            found[row] = len(differing) == 1 and all(abs(t - g) <= 2 + g / 8 for t, g in differing)
    return found
