"""Sequences that part. Greedy runs do so where the golden's two best logits lie within the noise."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tensordrift.pairing.samples.findings import finding
from tensordrift.pairing.samples.matching import Match
from tensordrift.pairing.samples.tokens import Tokens
from tensordrift.pairing.traces import OpPair
from tensordrift.tensors import dtypes
from tensordrift.tensors.gathered import rows_of
from tensordrift.tensors.views import Array, View
from tensordrift.vocabulary import Kind

_SAMPLE, _BEST = 64, 8  # tokens, and logits of each, that show the noise
_DEVIATIONS = 5
_SHOWN = 3
_REMEDY = "Dump the model's logits, and pad a decoder on the left."
_OF_NORMAL = 1.5  # standard deviations in a median deviation


class Logits(NamedTuple):
    target: View
    golden: View
    tokens: Array  # an index into Tokens, for each row


class Partings(NamedTuple):
    faults: list[OpPair]
    notes: list[str]
    problems: list[str]


def judge_partings(parted: Sequence[tuple[int, Match]], tokens: Tokens, logits: Logits | None) -> Partings:
    found, ties, noise = Partings([], [], []), [], None
    for number, (target, golden, length, _) in parted:
        ours, theirs = target.ids[length], golden.ids[length]
        agreed = f"sequence {number} agrees for {length - min(target.prompt, golden.prompt, length)} new tokens"
        is_last = (tokens.sequence == number) & (tokens.position == length - 1)
        rows = np.flatnonzero(is_last[logits.tokens] if logits else [])[:1]
        if logits is None or not len(rows) or not 0 <= min(ours, theirs) <= max(ours, theirs) < logits.golden.shape[-1]:
            needed = f"only both sides' logits of position {length - 1} could show why"
            found.problems.append(f"The runs part, and {needed}: {agreed}. {_REMEDY}")
            continue
        noise = _noise(logits) if noise is None else noise
        own, other = (rows_of(view, len(logits.tokens), rows)[0] for view in logits[:2])
        margin = float(other.max() - other[[ours, theirs]].min())
        rounding = 2 * max(dtypes.round_off(view.dtype) for view in logits[:2]) * abs(float(other.max()))
        if margin <= noise + rounding:
            ties.append(f"{agreed}, then a near tie (margin {margin:.2g}, within the noise of {noise + rounding:.2g})")
            continue
        words = (
            f"{agreed}; at position {length} the target goes on with token {ours}, and the golden with {theirs}. The "
            f"margin of {margin:.2g} in the golden's logits is beyond the noise of {noise + rounding:.2g}"
        )
        unlikely = [
            side for side, row, chosen in (("target", own, ours), ("golden", other, theirs)) if row[chosen] < row.max()
        ]
        words += "".join(
            f". The {side} did not take its own best token: if it samples, feed both the same" for side in unlikely[:1]
        )
        found.faults.append(finding(f"sequence {number}", Kind.UNEXPLAINED, words, ours, theirs))
    if ties:
        listed = "; ".join(ties[:_SHOWN]) + f"; and {len(ties) - _SHOWN:,} more" * (len(ties) > _SHOWN)
        found.notes.append(f"The runs part: {listed}. The rest is not compared.")
    return found._replace(faults=found.faults[:_SHOWN], problems=found.problems[:1])


def _noise(logits: Logits) -> float:
    """Return how far noise can move the difference of two likely tokens' logits."""
    count = len(logits.tokens)
    chosen = np.unique(np.linspace(0, count - 1, _SAMPLE).astype(int))
    ours, theirs = (rows_of(view, count, chosen) for view in logits[:2])
    best = np.argsort(-theirs, axis=1)[:, :_BEST]
    with np.errstate(all="ignore"):
        errors = np.nan_to_num(np.take_along_axis(ours - theirs, best, 1), posinf=0, neginf=0)
    # Medians, so that a fault in the best logit is not taken for noise.
    deviations = np.abs(errors - np.median(errors, 1, keepdims=True))
    return float(_DEVIATIONS * np.sqrt(2) * _OF_NORMAL * np.median(deviations))
