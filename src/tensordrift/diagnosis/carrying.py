"""The error that each tensor hands on, which is not always the error that it has."""

import numpy as np

from tensordrift.diagnosis.arrays import Flags, Numbers
from tensordrift.diagnosis.measured import Measured

_DRIFT_GAIN = 4  # updates lie along the layer's own inputs, so their drift acts more strongly than rounding does


def downstream(run: Measured, absorbed: Flags, idle: Flags) -> Numbers:
    """For each row, what it adds to the level."""
    rows = run.rows
    # A few huge rows hide the error of the others, until a norm layer brings it out. So pass on the larger.
    carried = np.maximum(run.scales.error, run.off.mean_row * run.scales.share)
    carried[rows.is_scalar & (rows.is_input | idle)] = 0
    carried[absorbed] = run.noise.bound[absorbed] / 2
    carried[rows.is_discrete] = 0
    return carried


def to_own_op(run: Measured, absorbed: Flags) -> Numbers:
    """For each op, what it is handed. A tensor near zero says little of the level, but its op may scale it up."""
    rows, calls, off = run.rows, run.calls, run.off
    handed, weights = np.where(rows.is_real, off.total, 0), np.flatnonzero(run.scales.is_weight)
    ops, axes, error = calls.of_row[weights], rows.axes[weights], off.total[weights]
    beyond_rounding = np.sqrt(np.maximum(error**2 - (run.noise.floor[weights] / 2) ** 2, 0))
    error = error + np.where((axes > 1) & rows.is_trained[weights], _DRIFT_GAIN * beyond_rounding, 0)
    # But a bias is only added, and a lookup may take just the worst rows of its table.
    is_bias = (axes == 1) & (weights > calls.first_row[ops])
    added = off.rmse[weights] / calls.largest(off.magnitude, rows.is_output)[ops]
    is_table = calls.any(rows.is_input & rows.is_discrete)[ops]
    of_table = np.maximum(error, off.worst_row[weights])
    handed[weights] = np.select([is_bias, is_table], [np.fmin(error, added), of_table], error)
    return calls.largest(handed, ~rows.is_output & ~rows.is_check & ~absorbed)
