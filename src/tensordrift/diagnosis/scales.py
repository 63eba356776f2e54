"""Tensors whose own size is no fair measure of their error: those near zero, and weights that training has moved."""

import numpy as np

from tensordrift.diagnosis.calls import Calls
from tensordrift.diagnosis.deviations import Deviations
from tensordrift.diagnosis.rows import Flags, Indices, Numbers, Rows

_NOTHING = 1e-8  # of its peers' size: below the last digit that float32 keeps of them
_RESIDUE = 1e-5  # of its peers' size: what rounding leaves of a sum that should be zero
_SMALL_GRADIENT = 0.1  # of its peers' size: a smaller one is a sum whose terms cancelled
_UNUSUAL = 6  # times the drift of the median weight
_WANDERING = 0.1  # of a typical matrix's size: the error that each update may give a bias
_MOST_DRIFT = 0.25


class Scales:
    """`error` is each row's error against a fair size, and `share` how much of the plain error that keeps."""

    def __init__(self, rows: Rows, calls: Calls, off: Deviations) -> None:
        self._rows, self._off = rows, off
        trained = rows["step"] > 0
        # Dumps of APIs know no parameters: they are among the inputs, and their gradients among the outputs.
        may_be_weight = trained & rows.is_api & rows.is_input & ~rows.is_backward & (rows.axes > 0)
        self.is_weight: Flags = (rows.is_parameter | may_be_weight) & rows.is_real
        self.is_summed: Flags = rows.is_gradient | (rows.is_backward & rows.is_output & (rows.axes == 1))

        classes = np.select([rows.is_parameter, self.is_summed, rows.is_backward], [1, 2, 3])
        self._peers = calls.unit_of_row * 4 + classes
        typical = _medians(off.magnitude, self._peers, rows.is_real & (off.magnitude > 0))
        # A dump's norm may be missing, or overflow its dtype. That does not make the tensor small.
        finite = rows.is_real & np.isfinite(off.total) & np.isfinite(rows["golden_norm"])
        is_nothing = np.maximum(off.magnitude, off.rmse) < _NOTHING * typical
        self.negligible: Flags = finite & ~rows.is_parameter & is_nothing

        # Biases begin at zero, so weights are measured against the matrices.
        matrices = self.is_weight & (rows.axes > 1) & (rows.is_parameter | rows.is_product)
        self._of_matrices = _medians(off.magnitude, self._peers, matrices)
        fair = np.select(
            [self.is_weight, self.is_summed, off.magnitude < _RESIDUE * typical],
            [self._of_matrices * trained, _SMALL_GRADIENT * typical, typical],
        )
        raised = finite & (fair > off.magnitude)
        self.share: Numbers = np.where(raised, off.magnitude / fair, 1.0)
        self.error: Numbers = np.where(raised, off.rmse / fair, off.total)

    def weight_limit(self, floor: Numbers) -> Numbers:
        """Before any update, weights differ by rounding alone. After, by as much as the others do, within reason."""
        rows = self._rows
        usual = _UNUSUAL * _medians(self.error, self._peers, self.is_weight)
        drift = np.minimum(usual, np.minimum(rows["step"] * np.sqrt(floor), _MOST_DRIFT))
        # Adam makes a full step of a gradient that is all noise, as some biases and single elements have.
        wanders = (rows.axes <= 1) | self._off.is_sparse | (self.share < 0.5)
        steps = np.minimum(_WANDERING * rows["step"], 1) * np.fmin(self._of_matrices / self._off.magnitude, 1)
        limit: Numbers = np.maximum.reduce([2 * floor, drift, np.where(wanders, steps, 0)])
        return limit


def _medians(values: Numbers, groups: Indices, chosen: Flags) -> Numbers:
    """For each row, the median of the chosen values in its group; 0 if there are none."""
    order = np.flatnonzero(chosen)
    order = order[np.lexsort((values[order], groups[order]))]
    counts = np.bincount(groups[order], minlength=groups.max() + 1)
    middles = np.append(values[order], 0)[np.cumsum(counts) - (counts + 1) // 2]
    return np.where(counts > 0, middles, 0)[groups]
