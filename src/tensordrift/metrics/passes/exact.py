"""The exact pass: any chunk, in float64 or complex128, one element at a time.

It serves what the vectorised pass leaves: NaN, Inf, extreme values, wide integers and complex numbers.
"""

import math
from typing import Any

import numpy as np

from tensordrift.metrics.masks import is_mask
from tensordrift.metrics.passes.compiled import compiled, power_of_two
from tensordrift.metrics.passes.fast import close_chunk, close_row, mask_ceiling
from tensordrift.tensors.views import Array

_is_mask = compiled(is_mask)


@compiled
def scan(t: Array, g: Array, d: Array, kept: Array, row: int, floors: tuple[float, float], out: Any) -> None:
    """Fill the record `out`. The difference `d` is given, since float64 cannot work it out for large integers."""
    _survey(t, g, d, kept, floors, out)
    if out.n == 0:
        return
    # Scaled by powers of two, which is exact, so that no square overflows or underflows.
    t_scale = _scale(max(abs(out.target_min), abs(out.target_max)))
    g_scale = _scale(max(abs(out.golden_min), abs(out.golden_max)))
    d_scale = _scale(out.max_abs_err)
    # Spreads are summed around the first element, so that a large mean does not cancel them.
    first = 0
    while not kept[first]:
        first += 1
    t_origin, g_origin = _real(t[first]) * t_scale, _real(g[first]) * g_scale
    t_sum = g_sum = t_spread = g_spread = tt = gg = tg = dd = dg = d4 = d_abs = 0.0
    for start in range(0, t.size, row):
        row_dd = row_gg = 0.0
        for i in range(start, min(start + row, t.size)):
            if kept[i]:
                x, y, e = t[i] * t_scale, g[i] * g_scale, d[i] * d_scale
                u, v, square = _real(x) - t_origin, _real(y) - g_origin, _dot(e, e)
                t_sum, g_sum, t_spread, g_spread = t_sum + u, g_sum + v, t_spread + u * u, g_spread + v * v
                tt, tg, dg, row_gg = tt + _dot(x, x), tg + _dot(x, y), dg + _dot(e, y), row_gg + _dot(y, y)
                row_dd, d4, d_abs = row_dd + square, d4 + square * square, d_abs + abs(e)
        close_row(out, math.sqrt(row_dd) / d_scale, math.sqrt(row_gg) / g_scale)
        dd, gg = dd + row_dd, gg + row_gg
    t_shift, g_shift = t_sum / out.n, g_sum / out.n
    out.target_mean, out.golden_mean = (t_origin + t_shift) / t_scale, (g_origin + g_shift) / g_scale
    out.target_std = math.sqrt(max(t_spread / out.n - t_shift**2, 0.0)) / t_scale
    out.golden_std = math.sqrt(max(g_spread / out.n - g_shift**2, 0.0)) / g_scale
    out.mean_abs_err = d_abs / out.n / d_scale
    close_chunk(out, tt, gg, dd, tg, dg, d4)
    out.target_norm /= t_scale
    out.golden_norm /= g_scale
    out.l2_dist /= d_scale


@compiled
def _survey(t: Array, g: Array, d: Array, kept: Array, floors: tuple[float, float], out: Any) -> None:
    """Count, find the extremes, and mark in `kept` the positions that the metrics cover."""
    t_min, t_max, g_min, g_max, worst = math.inf, -math.inf, math.inf, -math.inf, -1.0
    low = mask_ceiling(floors[0])
    for i in range(t.size):
        x, y = _real(t[i]), _real(g[i])
        if x <= low and _is_mask(x, y, floors[0], floors[1]):
            out.n_masked += 1
        elif not (np.isfinite(t[i]) and np.isfinite(g[i])):
            _count_nonfinite(t[i], g[i], out)
        else:
            kept[i] = True
            t_min, t_max, g_min, g_max = min(t_min, x), max(t_max, x), min(g_min, y), max(g_max, y)
            error = abs(d[i])
            r = error / abs(y) if y != 0 else 0.0
            out.n += 1
            out.n_diff += error > 0
            out.n_within_1e3 += (error == 0) | (error < 1e-3 * abs(y))
            out.n_within_5e3 += (error == 0) | (error < 5e-3 * abs(y))
            out.sum_rel_err += r
            out.max_rel_err = max(out.max_rel_err, r)
            if error > worst:
                worst, out.max_abs_err, out.worst_index = error, error, i
    out.target_min, out.target_max, out.golden_min, out.golden_max = t_min, t_max, g_min, g_max


@compiled
def _count_nonfinite(t: Any, g: Any, out: Any) -> None:
    t_nan, g_nan = np.isnan(t), np.isnan(g)
    out.target_nan += t_nan
    out.golden_nan += g_nan
    out.target_inf += np.isinf(t) and not t_nan
    out.golden_inf += np.isinf(g) and not g_nan
    if not (t == g or (t_nan and g_nan)):
        out.n_nonfinite_diff += 1
        out.n_diff += 1


@compiled
def _real(x: Any) -> Any:
    """The number that the per-side statistics describe: the modulus, if it is complex."""
    return abs(x) if isinstance(x, complex) else x


@compiled
def _dot(x: Any, y: Any) -> Any:
    return (x * y.conjugate()).real


@compiled
def _scale(largest: float) -> float:
    """A power of two that brings `largest` near 1."""
    return float(1.0 / power_of_two(min(max(largest, 1e-300), 1e300)))
