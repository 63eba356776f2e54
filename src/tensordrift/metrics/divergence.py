"""The Kullback-Leibler divergence, in a second pass: it needs each side's extremes first.

Each side becomes a distribution: u = max((x - min) / (max - min), 2^-23), over Σu; a constant gives an even one.
Then KL = Σ p ln(p/q) = Σ u ln(u/v) / Σu + ln(Σv / Σu), over the positions that the other metrics cover.
"""

import math
from collections.abc import Iterable, Iterator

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
    ordinary = all(low == high or 1e-12 < high - low < 1e12 for low, high in extremes)
    terms = u_total = v_total = 0.0
    for t, g in chunks:
        if "c" in (t.dtype.kind, g.dtype.kind):
            return None
        if not whole:
            t, g = _covered(t.astype(np.float64), g.astype(np.float64), floors)
        weights = _narrow if ordinary and all(x.itemsize <= 2 or x.dtype == np.float32 for x in (t, g)) else _wide
        for u, v in zip(weights(t, *extremes[0]), weights(g, *extremes[1]), strict=True):
            u_total, v_total = u_total + float(u.sum()), v_total + float(v.sum())
            terms += float(u @ np.log2(np.divide(u, v, out=v), out=v))
    return max(math.log(2) * terms / u_total + math.log(v_total / u_total), 0.0)


def _narrow(chunk: Array, low: float, high: float) -> Iterator[Array]:
    """Blocks of u in float32. Each takes the place of the one before."""
    block, least = np.full((2, min(chunk.size, _BLOCK)), _LEAST if high > low else 1, np.float32)
    for start in range(0, chunk.size, _BLOCK):
        x = chunk[start : start + _BLOCK]
        out = block[: x.size]
        np.subtract(_as_float32(x, out), low, out=out)
        out *= 1 / (high - low or 1)  # it cancels in the end, but large logarithms would drown a small result
        yield np.maximum(out, least[: x.size], out=out)  # against an array it vectorises, and against a number not


def _wide(chunk: Array, low: float, high: float) -> Iterator[Array]:
    half = 0.5 if math.isinf(high - low) else 1.0
    yield np.maximum((chunk.astype(np.float64) * half - low * half) / (high * half - low * half or 1), _LEAST)


def _as_float32(x: Array, out: Array) -> Array:
    """Finite float16 is widened by moving its bits, which is five times as fast as NumPy's cast."""
    if x.dtype == np.float16:
        words = out.view(np.int32)
        words[:] = x.view(np.int16)
        words <<= 13
        words &= ~0x70000000
        out *= 2.0**112
    elif x.dtype != np.float32:
        out[:] = x
    return x if x.dtype == np.float32 else out


def _covered(t: Array, g: Array, floors: tuple[float, float]) -> tuple[Array, Array]:
    kept = np.isfinite(t) & np.isfinite(g)
    suspects = np.flatnonzero(kept & ((t == floors[0]) | (np.maximum(t, g) < -64000)))
    distinct, places = np.unique(t[suspects] + 1j * g[suspects], return_inverse=True)  # masks repeat a few values
    masks = np.array([is_mask(pair.real, pair.imag, *floors) for pair in distinct.tolist()], bool)
    kept[suspects] = ~masks[places]
    return t[kept], g[kept]
