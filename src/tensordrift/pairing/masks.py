"""A boolean attention mask against an additive one: a fused attention takes the first, and a plain one the second."""

from dataclasses import dataclass

import numpy as np

from tensordrift.tensors import dtypes
from tensordrift.tensors.boxes import Box
from tensordrift.tensors.transforms import Derived
from tensordrift.tensors.views import Array, View


@dataclass(frozen=True)
class _Additive(Derived):
    """Booleans that read as their partner's numbers for "seen" and "shut out", where it holds only those."""

    partner: View
    is_named: bool  # as a mask, so that a partner of zeros shuts nothing out

    def read(self, box: Box) -> Array:
        seen, partner = self.source.read(box), self.partner.read(box)
        lowest = partner.min(initial=0)
        if partner.max(initial=0) == 0 and (lowest < dtypes.MASK or (self.is_named and lowest == 0)):
            return np.where(seen, 0, lowest or dtypes.MASK).astype(partner.dtype)
        return seen.astype(partner.dtype)


def comparable(target: View, golden: View, name: str) -> tuple[View, View]:
    """Return two views of one shape. If one holds booleans and the other floats, the first may stand for a mask."""
    if target.dtype == "bool" and "float" in golden.dtype:
        return _Additive(golden.dtype, target.shape, target, golden, "mask" in name.lower()), golden
    if golden.dtype == "bool" and "float" in target.dtype:
        return target, comparable(golden, target, name)[0]
    return target, golden
