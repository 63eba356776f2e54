"""Logits as distributions: for each token, the KL divergence of the softmax, the top token, and log-probabilities."""

import math
from typing import NamedTuple

import numpy as np

from tensordrift.tensors.boxes import CHUNK_ELEMENTS
from tensordrift.tensors.transforms import reshape
from tensordrift.tensors.views import Array, View

CLEAR_TREND = 3.5  # standard errors
_CERTAIN = 1e-4  # of 1 - p: a smaller one is mostly rounding
_MODERATE = 30  # a larger gap between two logits takes the exact way
_NORMALISED = 0.05  # in the logarithm of the probabilities' sum


class ByToken(NamedTuple):
    """Arrays with an item a token: the columns of `tokens` that have these names. NaN and -1 stand for NULL."""

    kl: Array
    target_top: Array
    golden_top: Array
    target_logprob: Array
    golden_logprob: Array


def is_over_words(golden: View) -> bool:
    """Return whether log-probabilities are those of all words, and not of the one token that was chosen."""
    row = reshape(golden, (-1, golden.shape[-1])).read((slice(0, 1), slice(0, golden.shape[-1]))).astype(np.float64)
    with np.errstate(all="ignore"):
        return golden.shape[-1] > 1 and bool(abs(np.log(np.exp(row).sum())) < _NORMALISED)


def of_chosen(target: View, golden: View) -> ByToken:
    ours, theirs = (view.read_all().astype(np.float64).ravel() for view in (target, golden))
    return ByToken(np.full(len(ours), np.nan), *np.full((2, len(ours)), -1), ours, theirs)  # type: ignore[call-arg]


def of_logits(target: View, golden: View, following: Array) -> ByToken:
    """Return KL(golden ‖ target) in nats, and the log-probabilities of the token that followed, where that is known."""
    width = target.shape[-1]
    views, step = [reshape(view, (-1, width)) for view in (target, golden)], max(CHUNK_ELEMENTS // width, 1)
    blocks = []
    for start in range(0, len(following), step):
        rows = slice(start, min(start + step, len(following)))
        ours, theirs = (view.read((rows, slice(0, width))) for view in views)
        wide = np.float64 if 8 in (ours.itemsize, theirs.itemsize) else np.float32
        with np.errstate(all="ignore"):
            blocks.append(_block(ours.astype(wide), theirs.astype(wide), following[rows]))
    return ByToken(*map(np.concatenate, zip(*blocks, strict=True)))


def summed_up(found: ByToken) -> dict[str, float | None]:
    """Return the columns of `tensors`: means over the tokens."""
    with np.errstate(all="ignore"):
        is_known = ~np.isnan(found.golden_logprob)
        golden = found.golden_logprob[is_known]
        gap = np.where(found.target_logprob[is_known] == golden, 0, found.target_logprob[is_known] - golden)
        has_top = len(found.golden_top) and found.golden_top[0] >= 0
        return {
            "softmax_kl": float(found.kl.mean()) if has_top else None,
            "top_agreement": float((found.target_top == found.golden_top).mean()) if has_top else None,
            "logprob_gap": float(np.abs(gap).mean()) if len(gap) else None,
            "importance_ratio": float(np.exp(gap).mean()) if len(gap) else None,
            "logprob_worst": float(np.abs(gap).max()) if len(gap) else None,
            "logprob_trend": None if has_top else _trend(gap[golden != 0], golden[golden != 0]),
            "logprob_count": len(gap),
        }


def _trend(gap: Array, golden: Array) -> float | None:
    """Return by how many standard errors likely tokens have lost against unlikely ones, as at a higher temperature.

    It is a rank correlation. Noise has none, once each gap is divided by 1 - p, with which it grows.
    """
    if len(gap) < 8 or not (np.isfinite(gap).all() and gap.any()):
        return None
    middle = golden + gap / 2  # either side alone would line up with its own noise
    weighed = gap / np.maximum(-np.expm1(middle), _CERTAIN)
    # Equal values share a rank, so that their order makes no trend.
    ranks = [np.searchsorted(np.sort(each), each) for each in (weighed, -middle)]
    return float(np.nan_to_num(np.ravel(np.corrcoef(ranks))[1]) * math.sqrt(len(gap) - 1))


def _block(ours: Array, theirs: Array, following: Array) -> ByToken:
    tops, rows = (ours.argmax(1), theirs.argmax(1)), np.arange(len(ours))
    highest = theirs[rows, tops[1]]
    weights = np.exp(theirs - highest[:, None])
    total = weights.sum(1, dtype=np.float64)
    gaps = np.where(ours == theirs, 0, ours - theirs)
    mean = np.einsum("ij,ij->i", weights, gaps) / total
    gaps -= mean[:, None].astype(gaps.dtype)
    golden_sum = highest + np.log(total)
    if np.abs(gaps).max() < _MODERATE:
        # KL = log E[exp(gap)] - E[gap]. This way float32 resolves one of 1e-12.
        kl = np.log1p(np.einsum("ij,ij->i", weights, np.expm1(gaps) - gaps) / total)
        target_sum = golden_sum + mean + kl
    else:
        ours, theirs = ours.astype(np.float64), theirs.astype(np.float64)
        target_sum = ours.max(1) + np.log(np.exp(ours - ours.max(1, keepdims=True)).sum(1))
        logs = theirs - golden_sum[:, None]
        kl = np.where(np.exp(logs) == 0, 0, np.exp(logs) * (logs - ours + target_sum[:, None])).sum(1)
    is_known = (following >= 0) & (following < ours.shape[1])
    chosen = np.where(is_known, following, 0)
    own, other = (
        np.where(is_known, each[rows, chosen] - sums, np.nan)
        for each, sums in ((ours, target_sum), (theirs, golden_sum))
    )
    return ByToken(np.maximum(kl, 0), *tops, own, other)
