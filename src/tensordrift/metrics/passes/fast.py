"""The vectorised pass over a chunk of ordinary numbers in bfloat16, float16 or float32.

Memory is read once. Each block is widened to float32 in the CPU's first cache, where two tight loops run over it.
"""

import math
from typing import Any

import numpy as np

from tensordrift.metrics.passes.compiled import (
    bits,
    compiled,
    count,
    from_bfloat16,
    from_float16,
    from_sort_key,
    sort_key,
    vectorised,
)
from tensordrift.metrics.sums import BFLOAT16, BLOCK, FLOAT16, FLOAT32
from tensordrift.tensors.views import Array

Chunk = tuple[int, Array, Array]  # a kind, and the same memory as float32 and as 16-bit words

_LARGEST = 1e38  # differences of smaller numbers fit in float32
_LARGEST_FLOAT16 = 65504.0


@compiled
def scan(target: Chunk, golden: Chunk, blocks: Array, row: int, floor: float, out: Any) -> bool:
    """Fill the record `out` from two chunks. False if they need the exact pass.

    `row` is the length of a row, and `floor` the number at which the target may hold a mask.
    """
    n = target[1].size
    t_min, t_max, g_min, g_max = math.inf, -math.inf, math.inf, -math.inf
    t_sum = g_sum = tt = gg = tg = dd = dg = d4 = d_abs = row_dd = row_gg = 0.0
    worst = -1.0
    for start in range(0, n, BLOCK):
        stop = min(start + BLOCK, n)
        t, g = _widen(target, start, stop, blocks[0]), _widen(golden, start, stop, blocks[1])
        t_low, t_high, g_low, g_high, d_high, r_high, r_sum, differ, past_1e3, past_5e3 = _extremes_and_ratios(t, g)
        ordinary = _ordinary(t_low, t_high, target[0]) and _ordinary(g_low, g_high, golden[0])
        if not ordinary or t_low <= floor or not r_sum < _LARGEST:
            return False
        t_min, t_max, g_min, g_max = min(t_min, t_low), max(t_max, t_high), min(g_min, g_low), max(g_max, g_high)
        out.n_diff += differ
        out.n_within_1e3 += t.size - past_1e3
        out.n_within_5e3 += t.size - past_5e3
        out.sum_rel_err += r_sum
        out.max_rel_err = max(out.max_rel_err, r_high)
        if d_high > worst:
            worst = d_high
            out.worst_index, out.max_abs_err = _locate_worst(t, g, d_high, start)
        done = start
        while done < stop:
            end = min(stop, done - done % row + row)
            part = _moments(t[done - start : end - start], g[done - start : end - start])
            t_sum, g_sum, tt, tg, dg = t_sum + part[0], g_sum + part[1], tt + part[2], tg + part[3], dg + part[4]
            d4, d_abs, row_dd, row_gg = d4 + part[5], d_abs + part[6], row_dd + part[7], row_gg + part[8]
            if end % row == 0 or end == n:
                close_row(out, math.sqrt(row_dd), math.sqrt(row_gg))
                dd, gg, row_dd, row_gg = dd + row_dd, gg + row_gg, 0.0, 0.0
            done = end
    out.n = n
    out.target_min, out.target_max, out.golden_min, out.golden_max = t_min, t_max, g_min, g_max
    out.target_mean, out.golden_mean, out.mean_abs_err = t_sum / n, g_sum / n, d_abs / n
    out.target_std, out.golden_std = _std(t_sum, tt, n, t_min == t_max), _std(g_sum, gg, n, g_min == g_max)
    close_chunk(out, tt, gg, dd, tg, dg, d4)
    return not math.isnan(out.target_std + out.golden_std)


@compiled
def close_row(out: Any, error: float, size: float) -> None:
    """Count a row's relative L2 error, capped at 1 so that a row of near-zeros cannot swamp the mean."""
    if error > 0 or size > 0:
        share = min(error / size, 1.0)
        out.n_rows += 1
        out.sum_row_err += share
        out.max_row_err = max(out.max_row_err, share)


@compiled
def close_chunk(out: Any, tt: float, gg: float, dd: float, tg: float, dg: float, d4: float) -> None:
    t, g, d = math.sqrt(tt), math.sqrt(gg), math.sqrt(dd)
    out.target_norm, out.golden_norm, out.l2_dist = t, g, d
    out.cosine = tg / (t * g) if t * g > 0 else 0.0
    out.err_alignment = dg / (d * g) if d * g > 0 else 0.0
    out.err_concentration = d4 / (dd * dd) if dd > 0 else 0.0


@vectorised
def _widen(chunk: Chunk, start: int, stop: int, block: Array) -> Array:
    kind, halves = chunk[0], chunk[2][start:stop]
    if kind == FLOAT32:
        return chunk[1][start:stop]
    if kind == BFLOAT16:
        for i in range(halves.size):
            block[i] = from_bfloat16(halves[i])
    else:
        for i in range(halves.size):
            block[i] = from_float16(halves[i])
    return block[: halves.size]


@vectorised
def _extremes_and_ratios(t: Array, g: Array) -> tuple[float, float, float, float, float, float, float, int, int, int]:
    t_low = t_high = sort_key(t[0])
    g_low = g_high = sort_key(g[0])
    d_high = r_high = differ = past_1e3 = past_5e3 = np.int32(0)
    zero = r_sum = np.float32(0)
    for i in range(t.size):
        t_low, t_high = min(t_low, sort_key(t[i])), max(t_high, sort_key(t[i]))
        g_low, g_high = min(g_low, sort_key(g[i])), max(g_high, sort_key(g[i]))
        d = abs(t[i] - g[i])
        r = d / abs(g[i])  # NaN where both are 0, which is past no limit
        differ = count(differ, d > zero)
        past_1e3, past_5e3 = count(past_1e3, r >= np.float32(1e-3)), count(past_5e3, r >= np.float32(5e-3))
        r = r if g[i] != zero else zero
        r_sum += r
        d_high, r_high = max(d_high, bits(d)), max(r_high, bits(r))
    return (
        *(from_sort_key(t_low), from_sort_key(t_high), from_sort_key(g_low), from_sort_key(g_high)),
        *(from_sort_key(d_high), from_sort_key(r_high), float(r_sum), int(differ), int(past_1e3), int(past_5e3)),
    )


@vectorised
def _moments(t32: Array, g32: Array) -> tuple[float, float, float, float, float, float, float, float, float]:
    """In float64, where even the fourth power of a float32 neither overflows nor underflows."""
    t_sum = g_sum = tt = tg = dg = d4 = d_abs = dd = gg = np.float64(0)
    for i in range(t32.size):
        t, g = np.float64(t32[i]), np.float64(g32[i])
        d = t - g
        square = d * d
        t_sum, g_sum, d_abs = t_sum + t, g_sum + g, d_abs + abs(d)
        tt, gg, tg, dg = tt + t * t, gg + g * g, tg + t * g, dg + d * g
        dd, d4 = dd + square, d4 + square * square
    return t_sum, g_sum, tt, tg, dg, d4, d_abs, dd, gg


@compiled
def _ordinary(low: float, high: float, kind: int) -> bool:
    """False for NaN too: its sort key lies beyond an infinity's, so it is one of the two extremes."""
    limit = _LARGEST_FLOAT16 if kind == FLOAT16 else _LARGEST
    return -limit <= low and high <= limit


@compiled
def _locate_worst(t: Array, g: Array, d_high: float, start: int) -> tuple[int, float]:
    i = 0
    while abs(t[i] - g[i]) != d_high:
        i += 1
    return start + i, abs(np.float64(t[i]) - np.float64(g[i]))


@compiled
def _std(total: float, squares: float, n: int, constant: bool) -> float:
    """NaN when the mean is so large against the spread that the subtraction would lose the answer."""
    variance = squares / n - (total / n) ** 2
    if constant:
        return 0.0
    return math.sqrt(variance) if variance > 1e-7 * squares / n else math.nan
