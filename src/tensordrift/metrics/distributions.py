"""Logits as distributions: for each token, the KL divergence of the softmax, the top token, and log-probabilities."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tensordrift.tensors.boxes import CHUNK_ELEMENTS
from tensordrift.tensors.gathered import rows_of
from tensordrift.tensors.transforms import reshape
from tensordrift.tensors.views import Array, View

CLEAR_TREND, BY_CHANCE = 3.5, 4  # standard errors
DEVIATION = 1.5  # of the gaps, in their mean size
_FEWEST, _SAMPLE = 8, 64  # tokens
_MASKED = 1e3  # below a token's best logit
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


def centred(target: View, golden: View) -> tuple[Array, Array]:
    """Return both sides' logits of some tokens, less each token's mean. Those that are masked are left out."""
    count = math.prod(target.shape[:-1])
    chosen = np.unique(np.linspace(0, count - 1, _SAMPLE).astype(int))
    ours, theirs = (rows_of(view, count, chosen) for view in (target, golden))
    with np.errstate(all="ignore"):
        is_seen = (theirs >= theirs.max(1, keepdims=True) - _MASKED) & np.isfinite(ours) & np.isfinite(theirs)
        if is_seen.all():
            return (ours - ours.mean(1, keepdims=True)).ravel(), (theirs - theirs.mean(1, keepdims=True)).ravel()
        counts = is_seen.sum(1, keepdims=True)
        own, other = ((each - each.sum(1, keepdims=True, where=is_seen) / counts)[is_seen] for each in (ours, theirs))
    return own, other


def of_centred(target: View, golden: View) -> dict[str, float]:
    """Return the columns of `tensors` that give the size of the centred logits, and of their error."""
    ours, theirs = centred(target, golden)
    root = math.sqrt(len(ours) or 1)
    return {
        "centred_rms": float(np.linalg.norm(theirs)) / root,
        "centred_rmse": float(np.linalg.norm(ours - theirs)) / root,
    }


def summed_up(found: ByToken, groups: Sequence[Array]) -> dict[str, float | None]:
    """Return the columns of `tensors`: means over the tokens. `groups` has each token's sequence, and its position."""
    with np.errstate(all="ignore"):
        has_top = len(found.golden_top) and found.golden_top[0] >= 0
        is_known = ~np.isnan(found.golden_logprob) | (not has_top)
        golden = found.golden_logprob[is_known]
        gap = np.where(found.target_logprob[is_known] == golden, 0, found.target_logprob[is_known] - golden)
        return {
            "softmax_kl": float(found.kl.mean()) if has_top else None,
            "top_agreement": float((found.target_top == found.golden_top).mean()) if has_top else None,
            "logprob_gap": float(np.abs(gap).mean()) if len(gap) else None,
            "importance_ratio": float(np.exp(gap).mean()) if len(gap) else None,
            "logprob_worst": float(np.abs(gap).max()) if len(gap) else None,
            "logprob_trend": None if has_top else _trend(gap[golden != 0], golden[golden != 0]),
            "logprob_drift": None if has_top else max(_drift(gap, each) for each in groups),
            "logprob_count": len(gap),
        }


def _drift(gap: Array, group: Array) -> float:
    """Return by how much the median gap of some group lies further from 0 than chance explains, in nats."""
    order = np.lexsort((gap, group))
    _, starts, counts = np.unique(group[order], return_index=True, return_counts=True)
    by_chance = BY_CHANCE * DEVIATION * np.abs(gap).sum() / max(len(gap), 1) / np.sqrt(counts)
    return float((np.abs(gap[order][starts + counts // 2]) - by_chance).max(initial=0, where=counts >= _FEWEST))


def _trend(gap: Array, golden: Array) -> float | None:
    """Return by how many standard errors likely tokens have lost against unlikely ones, as at a higher temperature.

    It is a rank correlation. Noise has none, once each gap is divided by 1 - p, with which it grows.
    """
    if len(gap) < _FEWEST or not (np.isfinite(gap).all() and gap.any()):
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
