"""How large a tensor is beside its peers: the parameters, summed gradients, other gradients or forward tensors."""

import numpy as np

from tensordrift.diagnosis.arrays import Flags, Indices, Numbers, medians
from tensordrift.diagnosis.graph.calls import Calls
from tensordrift.diagnosis.measures.errors import Errors
from tensordrift.diagnosis.rows import Rows


class Peers:
    """A row's peers are those of its class, in its step and rank. A size is the golden's root mean square."""

    def __init__(self, rows: Rows, calls: Calls, errors: Errors) -> None:
        classes = [rows.is_parameter, rows.is_summed, rows.is_backward]
        numbers = np.select(classes, np.arange(len(classes), dtype=np.int8) + 1)
        self._group: Indices = calls.rank_step_of_row * (len(classes) + 1) + numbers
        self._sizes = medians(errors.golden_rms, self._group, rows.is_real & ~rows.holds_mask & (errors.golden_rms > 0))
        # A dump's norm may be missing, or overflow its dtype. That does not make the tensor small.
        self.has_size: Flags = rows.is_real & np.isfinite(errors.total) & np.isfinite(rows["golden_norm"])

    def size(self) -> Numbers:
        """Return, for each row, the median size of its peers."""
        return self._sizes[self._group]

    def median(self, values: Numbers, chosen: Flags) -> Numbers:
        """Return, for each row, the median value of those of its peers that are chosen; 0 if none is."""
        return medians(values, self._group, chosen)[self._group]
