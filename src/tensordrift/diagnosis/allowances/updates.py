"""An allowance for weights that large updates have moved, in a dump of statistics."""

import numpy as np

from tensordrift import columns
from tensordrift.diagnosis.arrays import Indices, Numbers, fingerprints, medians
from tensordrift.diagnosis.facts import Facts
from tensordrift.diagnosis.tolerance import Allowed, Tolerance

_UNUSUAL = 6  # times the error of the median gradient
_MOST = 0.25


def large_update(run: Facts, _: Tolerance) -> Allowed:
    """Return a limit for a weight: the error of the earlier steps' gradients, times the share of it that they made."""
    rows = run.rows
    where = rows.is_weight & rows.is_trained & rows.by_statistics
    if not where.any():
        return Allowed(where)
    weights = np.flatnonzero(where)
    return Allowed(where, limit=np.minimum(_UNUSUAL * _gradients_before(run, weights) * _moved(run, weights), _MOST))


def _gradients_before(run: Facts, weights: Indices) -> Numbers:
    """Return, for each weight, the median error of the gradients in the worst of the steps before its own."""
    rows = run.rows
    of_row = np.unique(np.nan_to_num(rows["step"]), return_inverse=True)[1]
    gradients = rows.is_backward & rows.is_output & rows.is_real & np.isfinite(run.errors.total)
    worst = np.maximum.accumulate(medians(run.errors.total, of_row, gradients))
    found: Numbers = np.append(0, worst)[of_row[weights]]
    return found


def _moved(run: Facts, weights: Indices) -> Numbers:
    """Return how far the golden's weights have moved since the first step, against their size; or 0 if it lacks them.

    An update that is unrelated to its weight adds its square to that of the norm.
    """
    rows = run.rows
    held = np.flatnonzero(rows.is_real & (rows.is_parameter | (rows.is_api & rows.is_input)))
    marks = columns.codes(rows.arrow["golden_name"])[0], rows.codes("rank")[0], rows.codes("model")[0], rows.size
    _, firsts, same = np.unique(fingerprints(mark[held] for mark in marks), return_index=True, return_inverse=True)
    first = held[firsts[same[np.searchsorted(held, weights)]]]
    norm, reach = rows["golden_norm"], rows.golden_max_abs()[weights]
    by_norm = np.sqrt(np.abs(1 - (norm[first] / norm[weights]) ** 2))
    by_extremes = (np.abs(rows[name][weights] - rows[name][first]) / reach for name in ("golden_min", "golden_max"))
    moved: Numbers = np.minimum(np.nan_to_num(np.fmax.reduce([by_norm, *by_extremes])), 1)
    return moved


ALLOWANCES = (large_update,)
