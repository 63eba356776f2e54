"""Views that change the type of the elements: by rounding their values, or by reading their bits another way."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tensordrift.tensors import dtypes
from tensordrift.tensors.boxes import Box
from tensordrift.tensors.transforms import Derived
from tensordrift.tensors.views import Array, View


@dataclass(frozen=True)
class _Cast(Derived):
    def read(self, box: Box) -> Array:
        with np.errstate(all="ignore"):  # an overflow gives Inf, which the metrics count
            return self.source.read(box).astype(dtypes.to_numpy(self.dtype))

    def spelled(self, save: Callable[[View], str]) -> str:
        return f"rounded({self.source.spelled(save)}, {round(-math.log2(dtypes.round_off(self.dtype)))})"


@dataclass(frozen=True)
class _Reinterpreted(Derived):
    def read(self, box: Box) -> Array:
        narrow = self.source.read(box).astype(dtypes.to_numpy(self.source.dtype), copy=False)
        return narrow.view(dtypes.to_numpy(self.dtype))


def cast(view: View, dtype: str) -> View:
    """The values, rounded to nearest even."""
    return view if view.dtype == dtype else _Cast(dtype, view.shape, view)


def reinterpret(view: View, dtype: str) -> View:
    """The same bits as another dtype of the same width."""
    if view.dtype == dtype:
        return view
    if dtypes.itemsize(dtype) != dtypes.itemsize(view.dtype):
        raise ValueError(f"{view.dtype} cannot be read as {dtype}")
    return _Reinterpreted(dtype, view.shape, view)
