"""Tensors whose own size is no fair measure of their error: those near zero, and weights that training has moved."""

import numpy as np

from tensordrift.diagnosis.arrays import Flags, Numbers, medians
from tensordrift.diagnosis.calls import Calls
from tensordrift.diagnosis.deviations import Deviations
from tensordrift.diagnosis.rows import Rows

_NOTHING = 1e-8  # of its peers' size: below the last digit that float32 keeps of them
_RESIDUE = 1e-5  # of its peers' size: what rounding leaves of a sum that should be zero
_SMALL_GRADIENT = 0.1  # of its peers' size: a smaller one is a sum whose terms cancelled

_ROUNDINGS = 2  # that a weight may have been through
_UNUSUAL = 6  # times the drift of the median weight
_MOST_DRIFT = 0.25
_WANDERING = 0.1  # of a typical matrix's size: the error that each update may give a bias
_SMALL_WEIGHT = 0.5  # of a typical matrix's size: a smaller one wanders as a bias does


class Scales:
    """`error` is each row's error against a fair size, and `share` how much of the plain error that keeps."""

    def __init__(self, rows: Rows, calls: Calls, off: Deviations) -> None:
        self._rows, self._off = rows, off
        # Dumps of APIs know no parameters: they are among the inputs, and their gradients among the outputs.
        may_be_weight = rows.is_trained & rows.is_api & rows.is_input & ~rows.is_backward & (rows.axes > 0)
        self.is_weight: Flags = (rows.is_parameter | may_be_weight) & rows.is_real
        self.is_summed: Flags = rows.is_gradient | (rows.is_backward & rows.is_output & (rows.axes == 1))

        # A row's peers are those of its class, in its step and rank.
        classes = [rows.is_parameter, self.is_summed, rows.is_backward]
        peers = calls.unit_of_row * (len(classes) + 1) + np.select(classes, np.arange(len(classes), dtype=np.int8) + 1)
        typical = medians(off.magnitude, peers, rows.is_real & ~rows.holds_mask & (off.magnitude > 0))[peers]
        # A dump's norm may be missing, or overflow its dtype. That does not make the tensor small.
        finite = rows.is_real & np.isfinite(off.total) & np.isfinite(rows["golden_norm"])
        is_nothing = np.maximum(off.magnitude, off.rmse) < _NOTHING * typical
        self.negligible: Flags = finite & ~rows.is_parameter & is_nothing

        # Biases begin at zero, so weights are measured against the matrices.
        matrices = self.is_weight & (rows.axes > 1) & (rows.is_parameter | rows.is_product)
        self._peers, self._is_matrix = peers[self.is_weight], matrices[self.is_weight]
        self._of_matrices = medians(off.magnitude, peers, matrices)[self._peers]
        fair = np.where(off.magnitude < _RESIDUE * typical, typical, 0)
        fair[self.is_summed] = _SMALL_GRADIENT * typical[self.is_summed]
        fair[self.is_weight] = self._of_matrices * rows.is_trained[self.is_weight]
        raised = finite & (fair > off.magnitude)
        self.share: Numbers = np.divide(off.magnitude, fair, out=np.ones_like(off.total), where=raised)
        self.error: Numbers = np.divide(off.rmse, fair, out=off.total.copy(), where=raised)

    def weight_limits(self, floor: Numbers) -> Numbers:
        """Before any update, weights differ by rounding alone. After, by as much as the others do, within reason."""
        rows, off, weights, limits = self._rows, self._off, self.is_weight, _ROUNDINGS * floor
        if rows.is_trained[weights].any():
            steps = rows["step"][weights]
            # Norm layers hardly move, and may be most of the weights. So the matrices have a say of their own.
            kinds = steps > 0, self._is_matrix
            usual = np.maximum(*(medians(self.error[weights], self._peers, kind) for kind in kinds))[self._peers]
            drift = np.minimum(_UNUSUAL * usual, np.minimum(steps * np.sqrt(floor[weights]), _MOST_DRIFT))
            # Adam makes a full step of a gradient that is all noise, as some biases and single elements have.
            is_vector = rows.size <= rows.last_axis
            wanders = (is_vector | off.is_sparse | (self.share < _SMALL_WEIGHT))[weights]
            wandered = np.minimum(_WANDERING * steps, 1) * np.fmin(self._of_matrices / off.magnitude[weights], 1)
            limits[weights] = np.maximum.reduce([limits[weights], drift, wandered * wanders])
        return limits
