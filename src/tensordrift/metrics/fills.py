"""Fills: huge values that both sides share, such as a padding of -1e9. They are masks too, and would swamp the rest."""

import math
from typing import Any

import numpy as np

from tensordrift.tensors import dtypes
from tensordrift.tensors.views import Array, View

_HUGE = 990  # 1e3, however it was rounded
_GAP = 16  # times: a fill is so much larger than every other value
_WITH_SCORE = 2.0**-7  # a mask may have had a score added, of this share of its size


def may_hold_fills(record: Any) -> bool:
    """Return whether a chunk's extremes allow for fills. It spares nearly all chunks a second pass."""
    low, high = -record["golden_min"], record["golden_max"]
    if not max(low, high) >= _HUGE:
        return False
    return bool(min(low, high) <= max(low, high) / _GAP or low == high or record["golden_std"] == 0)


def masked(t: Array, g: Array, target: View, golden: View) -> tuple[Array, Array] | None:
    """Return two chunks of these views with their dtypes' lowest numbers in place of fills; None if they have none."""
    floors = dtypes.lowest(target.dtype), dtypes.lowest(golden.dtype)
    if math.isnan(sum(floors)) or target is golden:  # a tensor's own statistics stand for a dump's, fills and all
        return None
    with np.errstate(all="ignore"):
        sizes = np.nan_to_num(np.abs(g.astype(f"f{max(g.itemsize, 4)}")), posinf=0)
        is_huge = sizes >= _HUGE
        if not is_huge.any() or sizes.min(where=is_huge, initial=np.inf) < _GAP * sizes.max(where=~is_huge, initial=0):
            return None
        if is_huge.all() and (g.size == math.prod(golden.shape) or sizes.min() < sizes.max()):
            return None  # only a constant part of a larger tensor is a fill with nothing beside it
        round_off = max(dtypes.round_off(target.dtype), dtypes.round_off(golden.dtype))
        is_huge[is_huge] = _are_shared(t[is_huge].astype(float), g[is_huge].astype(float), round_off)
    if not is_huge.any():
        return None
    t, g = t.copy(), g.copy()
    t[is_huge], g[is_huge] = floors
    return t, g


def _are_shared(t: Array, g: Array, round_off: float) -> Array:
    shared: Array = np.abs(t - g) <= np.where(g < dtypes.MASK, max(_WITH_SCORE, round_off), round_off) * np.abs(g)
    for narrow in map(dtypes.to_numpy, ("bfloat16", "float16")):  # one side may have been saved widened
        shared |= (t == g.astype(narrow)) | (g == t.astype(narrow))
    return shared
