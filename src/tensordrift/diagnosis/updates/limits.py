"""How far off a weight's final gradient and its update may be: a margin times the error of its gradients so far."""

import numpy as np

from tensordrift.diagnosis.arrays import Flags, Indices, Numbers, medians
from tensordrift.diagnosis.checks import TINY
from tensordrift.diagnosis.rows import Rows
from tensordrift.pairing.weights import weight_of
from tensordrift.settings import Rules
from tensordrift.tensors import dtypes

_FINEST = 3e-5  # a fused Adam holds beta2 = 0.999 in float32, which moves its step by this much
_UNKNOWN = 16 * dtypes.round_off("bfloat16")  # the error of gradients that were not dumped
_FEW_ELEMENTS = 4  # times
_PURE_NOISE = 0.25  # a gradient that is so far off may be zero but for rounding, as that of a key's bias is
_TRAINED = r"(?i)(weight|kernel)$"


def limits(rows: Rows, rules: Rules, weights: Indices, until: Numbers, reduced: Numbers) -> tuple[Numbers, Numbers]:
    """Return the error of each row's gradients before the step `until`, and its limit; NaN for what is not trained.

    `reduced` gives the error that a reduction's rounding adds to a row.
    """
    errors, has_own = _gradient_errors(rows, weights, until, reduced)
    declared = "float16" if rules.precision == "tfloat32" else rules.precision
    errors = np.maximum(errors, max(_FINEST, dtypes.round_off(declared)))
    limit = rules.margins.gain * errors * np.where(rows.size < TINY, _FEW_ELEMENTS, 1)
    limit[errors > _PURE_NOISE] = np.inf
    limit = np.fmax(limit, rules.margins.noise_run * rows["noise_update_err"])
    # With no gradient of its own it is a buffer; unless no weight has one, and then only its name tells.
    is_trained = has_own | ~rows.has("update_from")
    if not (has_own & rows.has("update_from")).any():
        is_trained |= rows.named(rows.axes > 1, _TRAINED)
    return errors, np.where(is_trained, limit, np.nan)


def weight_numbers(rows: Rows) -> Indices:
    """Return a number for each row's parameter."""
    codes, names = rows.codes("name")
    found: Indices = np.unique([weight_of(name or "") for name in names], return_inverse=True)[1][codes]
    return found


def _gradient_errors(rows: Rows, weights: Indices, until: Numbers, reduced: Numbers) -> tuple[Numbers, Flags]:
    """Return the largest error so far of each row's gradients, on any rank; and whether it has any.

    It is at least that of the median weight, and the round-off of the gradient's dtypes.
    """
    gradients = (rows.is_gradient & rows.among("phase", "backward") & ~rows.is_cross_check) | (reduced > 0)
    steps = np.unique(rows["step"][gradients])
    measured = np.fmax(np.fmax(rows["rel_l2"], rows["noise_rel_l2"]), rows.round_off())
    measured[rows.by_statistics] = _UNKNOWN
    measured = np.where(reduced > 0, reduced, measured)
    so_far = np.full((len(steps) + 1, weights.max() + 1), np.nan)
    np.fmax.at(so_far, (np.searchsorted(steps, rows["step"][gradients]) + 1, weights[gradients]), measured[gradients])
    so_far = np.fmax.accumulate(so_far)
    known = ~np.isnan(so_far)
    typical = medians(so_far.ravel(), np.arange(so_far.size) // so_far.shape[1], known.ravel())
    typical[~known.any(1)] = _UNKNOWN
    before = np.searchsorted(steps, until)
    return np.fmax(so_far[before, weights], typical[before]), known[before, weights]
