"""Reading a transposed tensor in large blocks.

A few rows of it are a few columns of its file, which cost as much to find as many columns do.
"""

import math
import threading
from dataclasses import dataclass

import numpy as np

from tensordrift.tensors.boxes import CHUNK_ELEMENTS, Box, extent, whole
from tensordrift.tensors.transforms import Derived
from tensordrift.tensors.views import Array, View

_BLOCK_BYTES = 16 << 20
_HELD = threading.local()  # one block a thread, however many views there are


@dataclass(frozen=True)
class _ReadAhead(Derived):
    rows: int  # of a block

    def read(self, box: Box) -> Array:
        wanted = box[0]
        if box[1:] != whole(self.shape[1:]) or not 0 < extent(box)[0] < self.rows:
            return self.source.read(box)
        view, start, block = getattr(_HELD, "block", None) or (None, 0, np.empty(0))
        if view is not self or not start <= wanted.start < wanted.stop <= start + len(block):
            start = wanted.start
            block = self.source.read((slice(start, min(start + self.rows, self.shape[0])), *box[1:]))
        _HELD.block = (self, start, block) if wanted.stop < start + len(block) else None
        # Made compact as it lies: the caller's transposing is then done inside the CPU's cache.
        rows: Array = block[wanted.start - start : wanted.stop - start].copy(order="K")
        return rows


def read_ahead(view: View) -> View:
    """The same values, for a caller that goes through them in row-major order."""
    if math.prod(view.shape) <= CHUNK_ELEMENTS:
        return view
    return _ReadAhead(view.dtype, view.shape, view, _BLOCK_BYTES * view.shape[0] // view.nbytes)
