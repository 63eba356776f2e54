"""The Kullback-Leibler divergence, in a second pass: it needs each side's extremes first.

Each side becomes a distribution: u = max((x - min) / (max - min), 2^-23), or x itself if it is constant, over Σu.
Then KL = Σ p ln(p/q) = Σ u ln(u/v) / Σu + ln(Σv / Σu), over the positions that the other metrics cover.
"""

import math
from collections.abc import Iterable
from functools import cache
from typing import Any

import numpy as np

from tensordrift.metrics.masks import is_mask
from tensordrift.tensors.views import Array

_LEAST = 2.0**-23
_BLOCK = 1 << 15  # of elements: all the passes over one stay in the CPU's cache


def kl_divergence(chunks: Iterable[tuple[Array, Array]], sums: np.void, floors: tuple[float, float]) -> float | None:
    """`chunks` are flat, and `sums` is their merged record. None with nothing to cover, and for complex numbers."""
    if not sums["n"]:
        return None
    extremes = [(float(sums[f"{side}_min"]), float(sums[f"{side}_max"])) for side in ("target", "golden")]
    whole = not any(sums[name] for name in ("n_masked", "target_nan", "target_inf", "golden_nan", "golden_inf"))
    ordinary = all(low == high or 1e-30 < high - low < 1e30 for low, high in extremes)
    terms = u_total = v_total = 0.0
    for t, g in chunks:
        if "c" in (t.dtype.kind, g.dtype.kind):
            return None
        if not whole:
            t, g = _covered(t.astype(np.float64), g.astype(np.float64), floors)
        narrow = ordinary and all(x.itemsize <= 2 or x.dtype == np.float32 for x in (t, g))
        blocks = np.empty((2, min(t.size, _BLOCK)), np.float32 if narrow else np.float64)
        for start in range(0, t.size, _BLOCK):
            u = _weights(t[start : start + _BLOCK], *extremes[0], blocks[0])
            v = _weights(g[start : start + _BLOCK], *extremes[1], blocks[1])
            u_total, v_total = u_total + float(u.sum()), v_total + float(v.sum())
            terms += float(u @ np.log(np.divide(u, v, out=v), out=v))
    return max(terms / u_total + math.log(v_total / u_total), 0.0)


def _weights(x: Array, low: float, high: float, block: Array) -> Array:
    out = block[: x.size]
    if low == high:  # any constant gives the same distribution
        out.fill(1)
        return out
    if x.dtype == np.float16 and out.dtype == np.float32:
        x = _halves().take(x.view(np.uint16), out=out, mode="wrap")  # several times as fast as NumPy's cast
    elif x.dtype != out.dtype:
        out[:] = x
        x = out
    if math.isinf(high - low):
        x, low, high = x / 2, low / 2, high / 2
    np.subtract(x, low, out=out)
    out /= high - low
    return np.maximum(out, _LEAST, out=out)


@cache
def _halves() -> Array:
    with np.errstate(invalid="ignore"):
        return np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)


def _covered(t: Array, g: Array, floors: tuple[float, float]) -> tuple[Array, Array]:
    kept = np.isfinite(t) & np.isfinite(g)
    suspects = np.flatnonzero(kept & ((t == floors[0]) | (np.maximum(t, g) < -64000)))
    distinct, places = np.unique(t[suspects] + 1j * g[suspects], return_inverse=True)  # masks repeat a few values
    masks: Any = np.array([is_mask(pair.real, pair.imag, *floors) for pair in distinct.tolist()], bool)
    kept[suspects] = ~masks[places]
    return t[kept], g[kept]
