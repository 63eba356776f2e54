"""The few keys that a model keeps wider than the rest, such as float32 norms among bfloat16 weights.

They are wide on purpose, so rounding them harms the model more than rounding the others does.
"""

import math
from collections import Counter

import pyarrow as pa

from tensordrift.columns import among
from tensordrift.tensors import dtypes
from tensordrift.vocabulary import Evidence

NARROWED = "narrowed"  # in `tensors.allowance`


def wide_dtypes(tensors: pa.Table) -> set[str]:
    """Return the golden's float dtypes that are finer than the one which most of its compared elements have."""
    floats = [dtype for dtype in tensors["golden_dtype"].unique().to_pylist() if dtypes.round_off(dtype)]
    if len(floats) < 2:
        return set()
    rows = tensors.select(["golden_dtype", "golden_shape"]).filter(among(tensors["evidence"], *Evidence))
    elements = Counter[str]()
    for dtype, shape in zip(*(column.to_pylist() for column in rows.columns), strict=True):
        elements[dtype] += math.prod(shape)
    usual = max(floats, key=elements.__getitem__)
    return {dtype for dtype in floats if dtypes.round_off(dtype) < dtypes.round_off(usual)}


def is_narrower(dtype: str | None, than: str | None) -> bool:
    """Return whether a dtype is the coarser one. That of quantised codes always is."""
    return (dtypes.round_off(dtype) or 1) > dtypes.round_off(than)
