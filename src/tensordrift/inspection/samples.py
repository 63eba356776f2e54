"""Where a pair's error lies among its sequences, and what it does to a distribution."""

import math
from typing import NamedTuple

import numpy as np

from tensordrift.diagnosis.rows import Row
from tensordrift.diagnosis.verdict.kinds import Named
from tensordrift.inspection.batching import cause_of
from tensordrift.inspection.kinds import ranges_in_brief
from tensordrift.inspection.profile import AxisErrors
from tensordrift.metrics.distributions import centred
from tensordrift.pairing.samples.tokens import Tokens
from tensordrift.tensors import dtypes
from tensordrift.tensors.boxes import Chunks
from tensordrift.tensors.transforms import reshape
from tensordrift.tensors.views import Array, View
from tensordrift.vocabulary import Kind

_SMALL_TOKEN = 0.1  # of a typical one: a smaller token's error is measured against this
_ABOVE_THE_BEST = 3  # times the error of the best tenth of the tokens
_EXPLAINS, _CLEARLY = 3, 1.5  # times
_UNNOTICED = 0.05  # nats


class Located(NamedTuple):
    words: str
    is_local: bool  # at most half of the tokens are off
    rank: int | None  # that has all of those
    last_axis: int | None  # None if that is the tokens'


def token_sums(target: View, golden: View, count: int) -> tuple[Array, Array]:
    """Return each row's squared error, and the golden's square."""
    views, sums = [reshape(view, (count, -1)) for view in (target, golden)], np.zeros((2, count))
    for box, _ in Chunks.of(views[0].shape):
        ours, theirs = (view.read(box).astype(np.float64) for view in views)
        with np.errstate(all="ignore"):
            errors = np.where((ours == theirs) | (np.isnan(ours) & np.isnan(theirs)), 0, ours - theirs)
            sums[0, box[0]] += np.nan_to_num(errors**2, nan=1e60, posinf=1e60).sum(1)
            sums[1, box[0]] += np.nan_to_num(theirs**2, posinf=0).sum(1)
    return sums[0], sums[1]


def by_sequence_and_position(target: View, golden: View, tokens: Tokens, rows: Array) -> dict[str, AxisErrors]:
    """Return the errors under "sequence" and "position". A sample that is no text counts as a sequence."""
    if "complex" in target.dtype + golden.dtype or math.prod(target.shape) % len(rows):
        return {}
    sums = token_sums(target, golden, len(rows))
    keys = {"sequence": tokens.sequence} | ({"position": tokens.position} if tokens.are_texts else {})
    return {
        word: AxisErrors(*(np.bincount(key[rows], each).astype(float) for each in sums)) for word, key in keys.items()
    }


def locate(target: View, golden: View, tokens: Tokens, rows: Array, noise: float, name: str) -> Located | None:
    """Return the first token that is off, and how many are."""
    if "complex" in target.dtype + golden.dtype or math.prod(target.shape) % len(rows):
        return None
    squares, sizes = token_sums(target, golden, len(rows))
    errors = np.sqrt(squares / np.maximum(sizes, _SMALL_TOKEN**2 * sizes.mean() or 1))
    if not errors.any():
        return None
    off = rows[errors > min(max(noise, _ABOVE_THE_BEST * float(np.quantile(errors, 0.1))), errors.max() / 2)]
    first = int(off[np.lexsort((tokens.sequence[off], tokens.position[off]))[0]])
    noun, whose = ("tokens", "sequence") if tokens.are_texts else ("samples", "sample")
    call = [
        f"{word} {each[first]}"
        for word, each in (("call", tokens.call), ("rank", tokens.rank), ("step", tokens.step))
        if np.ptp(each)
    ]
    words = f"first in {tokens.words(first)}" + f" (the target's {', '.join(call)})" * bool(call)
    words += f"; {len(off):,} of {len(rows):,} {noun} are off"
    if len(sequences := np.unique(tokens.sequence[off])) < len(np.unique(tokens.sequence)):
        words += f", in {whose} {ranges_in_brief(sequences.tolist())}"
    if tokens.are_texts and (cause := cause_of(tokens, rows, off, first, name)):
        words += f"; {cause}"
    ranks = np.unique(tokens.rank[off])
    rank = int(ranks[0]) if len(ranks) == 1 and np.ptp(tokens.rank) else None
    last_axis = len(target.shape) - 1 if math.prod(target.shape) > len(rows) else None
    return Located(words, 2 * len(off) <= len(rows), rank, last_axis)


def of_logits(target: View, golden: View, row: Row, noise: float) -> Named | None:
    """Return a shift or a temperature, if undoing it leaves only noise."""
    ours, theirs = centred(target, golden)
    if not (theirs.any() and row["n"] and math.isfinite(row["rel_l2"])):
        return None
    factor, root = ours @ theirs / (theirs @ theirs), math.sqrt(len(theirs))
    after_shift, after_scale = (float(np.linalg.norm(ours / each - theirs)) / root for each in (1, factor or 1))
    size = row["golden_norm"] / math.sqrt(row["n"])
    rounding = max(dtypes.round_off(view.dtype) for view in (target, golden)) * size
    enough = min(noise * size, row["rmse"] / _EXPLAINS, noise * np.linalg.norm(theirs) / root + rounding)
    if factor > 0 and after_scale <= enough and _CLEARLY * after_scale < after_shift:
        return Kind.SCALED, f"scaled by {factor:#.3g}, as by a temperature of {1 / factor:#.3g} times the golden's"
    if after_shift <= enough and after_shift <= max(rounding / 2, _UNNOTICED):
        return Kind.OFFSET, "each token's logits are shifted alike, which changes no probability"
    return None
