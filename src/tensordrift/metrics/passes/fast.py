"""The vectorised pass over a chunk of ordinary numbers and masks, in bfloat16, float16 or float32.

Memory is read once. Each block is widened to float32 in the CPU's first cache, where two tight loops run over it.
"""

import math
from typing import Any

import numpy as np

from tensordrift.metrics.masks import is_mask
from tensordrift.metrics.passes.compiled import (
    bits,
    compiled,
    count,
    from_bfloat16,
    from_bits,
    from_float16,
    unsigned_max,
    vectorised,
)
from tensordrift.metrics.sums import BFLOAT16, BLOCK, FLOAT32, TOTALS
from tensordrift.tensors.views import Array

Floors = tuple[float, float]
Chunk = tuple[int, Array, Array]  # a kind, and the same memory as float32 and as 16-bit words

_LARGEST = 1e38  # differences of smaller numbers fit in float32

_is_mask = compiled(is_mask)

# Running sums, by their place in an array.
_T, _G, _TT, _TG, _DG, _D4, _D_ABS, _ROW_DD, _ROW_GG, _DD, _GG = range(TOTALS)


@compiled
def scan(target: Chunk, golden: Chunk, blocks: Array, sums: Array, row: int, floors: Floors, out: Any) -> bool:
    """Fill the record `out` from two chunks. False if they need the exact pass.

    `row` is the length of a row, and `floors` the numbers at which each side may hold a mask. `sums` begins at zero.
    """
    n, narrow = target[1].size, True
    out.target_min = out.golden_min = math.inf
    out.target_max = out.golden_max = -math.inf
    out.max_abs_err = -1.0
    for start in range(0, n, BLOCK):
        stop = min(start + BLOCK, n)
        t, g = _widen(target, start, stop, blocks[0]), _widen(golden, start, stop, blocks[1])
        plain = _take_extremes(t, g, t, g, start, floors, out)
        done = start
        while done < stop:
            end = min(stop, done - done % row + row)
            t_part, g_part = t[done - start : end - start], g[done - start : end - start]
            if not plain:
                kept = _without_masks(t_part, g_part, blocks[2], blocks[3], floors, out)
                if kept and not _take_extremes(blocks[2][:kept], blocks[3][:kept], t_part, g_part, done, floors, out):
                    return False
                t_part, g_part = blocks[2][:kept], blocks[3][:kept]
            narrow = narrow and _add_narrow_moments(t_part, g_part, sums)
            if not narrow:
                _add_moments(t_part, g_part, sums)
            if end % row == 0 or end == n:
                close_row(out, math.sqrt(sums[_ROW_DD]), math.sqrt(sums[_ROW_GG]))
                sums[_DD], sums[_GG] = sums[_DD] + sums[_ROW_DD], sums[_GG] + sums[_ROW_GG]
                sums[_ROW_DD] = sums[_ROW_GG] = 0.0
            done = end
    n = out.n
    if n == 0:
        out.max_abs_err = 0.0
        return True
    out.target_mean, out.golden_mean, out.mean_abs_err = sums[_T] / n, sums[_G] / n, sums[_D_ABS] / n
    out.target_std = _std(sums[_T], sums[_TT], n, out.target_min == out.target_max)
    out.golden_std = _std(sums[_G], sums[_GG], n, out.golden_min == out.golden_max)
    close_chunk(out, sums[_TT], sums[_GG], sums[_DD], sums[_TG], sums[_DG], sums[_D4])
    return not math.isnan(out.target_std + out.golden_std)


@compiled
def _take_extremes(t: Array, g: Array, t_all: Array, g_all: Array, start: int, floors: Floors, out: Any) -> bool:
    """False, with nothing taken, unless all numbers are ordinary. They are from `t_all` and `g_all`, at `start`."""
    t_low, t_high, g_low, g_high, d_high, r_high, r_sum, differ, past_1e3, past_5e3 = _extremes_and_ratios(t, g)
    # NaN fails too: its bits lie beyond an infinity's, so it is one of the extremes.
    ordinary = t_low >= -_LARGEST and g_low >= -_LARGEST and t_high <= _LARGEST and g_high <= _LARGEST
    if not (ordinary and r_sum < _LARGEST) or t_low <= floors[0]:
        return False
    out.target_min, out.target_max = min(out.target_min, t_low), max(out.target_max, t_high)
    out.golden_min, out.golden_max = min(out.golden_min, g_low), max(out.golden_max, g_high)
    out.n += t.size
    out.n_diff += differ
    out.n_within_1e3 += t.size - past_1e3
    out.n_within_5e3 += t.size - past_5e3
    out.sum_rel_err += r_sum
    out.max_rel_err = max(out.max_rel_err, r_high)
    if d_high > np.float32(out.max_abs_err):
        i = 0
        while abs(t_all[i] - g_all[i]) != d_high or t_all[i] <= floors[0] or g_all[i] < -_LARGEST:
            i += 1
        out.worst_index, out.max_abs_err = start + i, abs(np.float64(t_all[i]) - np.float64(g_all[i]))
    return True


@compiled
def _without_masks(t: Array, g: Array, t_kept: Array, g_kept: Array, floors: Floors, out: Any) -> int:
    """Copy all but masks, and -Inf on both sides. Gives how many are left."""
    kept, low = 0, mask_ceiling(floors[0])
    for i in range(t.size):
        if t[i] <= low and _is_mask(np.float64(t[i]), np.float64(g[i]), floors[0], floors[1]):
            out.n_masked += 1
        elif t[i] == g[i] == -math.inf:
            out.target_inf += 1
            out.golden_inf += 1
        else:
            t_kept[kept], g_kept[kept] = t[i], g[i]
            kept += 1
    return kept


@compiled
def mask_ceiling(floor: float) -> float:
    """No mask lies above this."""
    return floor if floor > -64000 else -64000.0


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
    t_least = t_most = t_negative = bits(t[0])
    g_least = g_most = g_negative = bits(g[0])
    d_high = r_high = differ = past_1e3 = past_5e3 = np.int32(0)
    zero = r_sum = np.float32(0)
    for i in range(t.size):
        x, y = bits(t[i]), bits(g[i])
        t_least, t_most, t_negative = min(t_least, x), max(t_most, x), unsigned_max(t_negative, x)
        g_least, g_most, g_negative = min(g_least, y), max(g_most, y), unsigned_max(g_negative, y)
        d = abs(t[i] - g[i])
        r = d / abs(g[i])  # NaN where both are 0, which is past no limit
        differ = count(differ, d > zero)
        past_1e3, past_5e3 = count(past_1e3, r >= np.float32(1e-3)), count(past_5e3, r >= np.float32(5e-3))
        r = r if g[i] != zero else zero
        r_sum += r
        d_high, r_high = max(d_high, bits(d)), max(r_high, bits(r))
    return (
        *_range(t_least, t_most, t_negative),
        *_range(g_least, g_most, g_negative),
        *(from_bits(d_high), from_bits(r_high), float(r_sum), int(differ), int(past_1e3), int(past_5e3)),
    )


@compiled
def _range(least: int, most: int, negative: int) -> tuple[float, float]:
    """The lowest and highest float, from the extremes of their bits. Negative ones sort by their size."""
    return from_bits(negative if negative < 0 else least), from_bits(most if most >= 0 else least)


@vectorised
def _add_narrow_moments(t: Array, g: Array, sums: Array) -> bool:
    """In float32, at twice the speed. The target's sums follow from the golden's and the error's.

    False, with nothing added, where that would lose digits: a large error, extreme values, or a mean that dwarfs the
    spread.
    """
    g_sum = gg = d_sum = d_abs = dd = dg = d4 = np.float32(0)
    for i in range(t.size):
        d = t[i] - g[i]
        square = d * d
        g_sum, gg = g_sum + g[i], gg + g[i] * g[i]
        d_sum, d_abs, dd, dg, d4 = d_sum + d, d_abs + abs(d), dd + square, dg + d * g[i], d4 + square * square
    if not (1e-30 < gg < 1e30 and g_sum * g_sum < 0.9 * t.size * gg):
        return not d_abs and not gg and _all_zero(g)
    if d_abs and not (1e-33 < d4 < 1e33 and dd < 1e-2 * gg):
        return False
    wide = np.float64
    tg = wide(gg) + dg
    first = wide(g_sum) + d_sum, wide(g_sum), tg + dg + dd, tg
    _add(sums, (*first, wide(dg), wide(d4), wide(d_abs), wide(dd), wide(gg)))
    return True


@vectorised
def _all_zero(values: Array) -> bool:
    others = np.int32(0)
    for i in range(values.size):
        others = count(others, values[i] != 0)
    return bool(others == 0)


@vectorised
def _add_moments(t32: Array, g32: Array, sums: Array) -> None:
    """In float64, where even the fourth power of a float32 neither overflows nor underflows."""
    t_sum = g_sum = tt = tg = dg = d4 = d_abs = dd = gg = np.float64(0)
    for i in range(t32.size):
        t, g = np.float64(t32[i]), np.float64(g32[i])
        d = t - g
        square = d * d
        t_sum, g_sum, d_abs = t_sum + t, g_sum + g, d_abs + abs(d)
        tt, gg, tg, dg = tt + t * t, gg + g * g, tg + t * g, dg + d * g
        dd, d4 = dd + square, d4 + square * square
    _add(sums, (t_sum, g_sum, tt, tg, dg, d4, d_abs, dd, gg))


@compiled
def _add(sums: Array, terms: tuple[Any, ...]) -> None:
    for at in range(len(terms)):
        sums[at] += terms[at]


@compiled
def _std(total: float, squares: float, n: int, constant: bool) -> float:
    """NaN when the mean is so large against the spread that the subtraction would lose the answer."""
    variance = squares / n - (total / n) ** 2
    if constant:
        return 0.0
    return math.sqrt(variance) if variance > 1e-7 * squares / n else math.nan
