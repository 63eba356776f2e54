"""TF32 products, recognised in a dump of statistics. A minimum and a maximum are two samples of a tensor's error."""

import numpy as np

from tensordrift.diagnosis.arrays import Flags
from tensordrift.diagnosis.measures.statistics import norm_slack
from tensordrift.diagnosis.rows import Rows
from tensordrift.tensors import dtypes

# Changes of the extremes, against the larger of them.
_TF32 = dtypes.round_off("float16")
_FLOAT32_NOISE = 4e-6
_FIRST, _NEXT = 2 * _TF32, (_TF32 / 16, 8 * _TF32)  # at most, in the first product; between, in the next few

_EXACT_BEFORE = 2  # products of its type: a library has no TF32 kernel for some shapes, such as three input channels
_FEWEST, _MOST = 3, 8  # of the next products
_SCALED = 0.02  # both extremes move by the same factor, to within this share of the move


def show_tf32(rows: Rows, singles: Flags) -> bool:
    """Return whether error begins in one of the first products, is no wrong scale, and stays at the level of TF32.

    `singles` marks the outputs in float32.
    """
    where = np.flatnonzero(singles & rows.by_statistics & rows.is_ordered & ~rows.is_backward)
    if not rows.is_product[where].any():
        return False
    golden = np.array([rows[f"golden_{name}"][where] for name in ("min", "max")])
    moves = np.array([rows[f"target_{name}"][where] for name in ("min", "max")]) - golden
    changes = np.nan_to_num(np.abs(moves).max(0) / np.abs(golden).max(0))
    first = int(np.argmax(changes > _FLOAT32_NOISE))
    row, types = where[first], rows.codes("op_type")[0][where]
    if not (rows.is_product[row] and _FLOAT32_NOISE < changes[first] < _FIRST):
        return False
    low, high = moves[:, first] / golden[:, first]
    norm = abs(rows["target_norm"][row] / rows["golden_norm"][row] - 1) - norm_slack(rows)[row]
    if abs(low - high) < _SCALED * abs(high) or norm > _TF32 / 2:
        return False
    alike = types == types[first]
    later = changes[first + 1 :][(rows.is_product[where] & (rows.is_api[where] == rows.is_api[row]))[first + 1 :]]
    is_early = np.count_nonzero(alike[:first]) <= _EXACT_BEFORE
    return bool(is_early and len(later) >= _FEWEST and _NEXT[0] < np.median(later[:_MOST]) < _NEXT[1])
