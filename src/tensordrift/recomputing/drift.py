"""What a running sum loses, measured by adding up the same terms in that way.

Terms that are nearly alike, as under a mean over tokens, are all rounded one way, and a large sum drops them.
"""

import math
from typing import Self

import numpy as np

from tensordrift.ops.computations import Blockwise
from tensordrift.recomputing.precision import Precision
from tensordrift.tensors import dtypes
from tensordrift.tensors.views import Array


class Drift:
    """The largest error that each sum has had on its way. A kernel's threads may each take any part of that way."""

    def __init__(self, dtype: str, summed: tuple[int, ...]) -> None:
        self._dtype, self._summed = dtype, summed
        self._rounded = self._exact = self._largest = np.zeros(())

    @classmethod
    def of(cls, work: Blockwise, precision: Precision) -> Self | None:
        """Return the drift in the terms' dtype, which under autocast is not the result's; None in another precision."""
        dtype = max((view.dtype for view in (*work.operands, work.observed) if view), key=dtypes.round_off)
        fitting = ("bfloat16", "float16") if precision.arithmetic.is_narrow else ("float32",)
        return cls(dtype, work.summed) if dtype in fitting else None

    def add(self, block: Array) -> None:
        """Add the next terms, which lie along the summed axes."""
        kept = [1 if axis in self._summed else size for axis, size in enumerate(block.shape)]
        terms = np.moveaxis(block, self._summed, range(len(self._summed))).reshape(-1, math.prod(kept))
        rounded, exact = terms.astype(dtypes.to_numpy(self._dtype)), terms.astype(float)
        rounded[0], exact[0] = terms[0] + self._rounded, terms[0] + self._exact
        rounded, exact = np.add.accumulate(rounded).astype(float), np.add.accumulate(exact)
        self._rounded, self._exact = rounded[-1], exact[-1]
        self._largest = np.maximum(self._largest, np.abs(rounded - exact).max(0).reshape(kept))

    @property
    def spread(self) -> Array:
        """The squared error, in the unit of `Rounded.spread`. A sum that overflows is given none."""
        squares: Array = np.nan_to_num(np.square(self._largest), posinf=0)
        return squares / Precision.of(self._dtype).relative
