"""The factor between a part's gradients and the whole batch's.

A mean loss over one of W data-parallel ranks gives its activations W times the golden's gradients, and the mean over
the ranks undoes that. Micro-batches that divide their losses give 1. Any other factor would reach the optimizer.
"""

from typing import NamedTuple

import numpy as np

from tensordrift.pairing.samples.findings import finding
from tensordrift.pairing.samples.tokens import Tokens
from tensordrift.pairing.traces import OpPair
from tensordrift.tensors.gathered import rows_of
from tensordrift.tensors.views import Array, View
from tensordrift.vocabulary import Kind, Phase

_MOST_ELEMENTS = 1 << 20  # of each part
_FINEST = 1e-4
_UNRELATED = 0.2  # of error that no factor explains: then the forward pass has gone wrong
_SHOWN = 4


class Scales(NamedTuple):
    target: float  # what each side's gradients are to be divided by
    golden: float
    excess: float = 1  # the part of the target's that no reduction undoes
    parts: tuple[tuple[float, int], ...] = ()  # if they are unequal: each one's factor, and its tokens


def scales(target: View, golden: View, rows: Array, tokens: Tokens, replicas: tuple[int, int]) -> Scales:
    """Return the scales, from the backward pass's first gradient, which has a row for each of the tokens `rows`."""
    cells = tokens.target.passes[rows] * (tokens.golden.passes.max() + 1) + tokens.golden.passes[rows]
    width, found = max(int(np.prod(target.shape)) // len(rows), 1), []
    for cell in np.unique(cells):
        own = np.flatnonzero(cells == cell)
        sample = own[:: -(-len(own) * width // _MOST_ELEMENTS)]
        with np.errstate(all="ignore"):
            ours, theirs = (rows_of(view, len(rows), sample).ravel() for view in (target, golden))
            if theirs.any():
                factor = ours @ theirs / (theirs @ theirs)
                found.append((factor, np.linalg.norm(ours / factor - theirs) / np.linalg.norm(theirs), len(own)))
    usual = Scales(*replicas)
    if not found or not all(factor > 0 and error < _UNRELATED for factor, error, _ in found):
        return usual
    factors, errors, counts = np.array(found).T
    common, noise = float(np.average(factors, weights=counts)), max(2 * float(errors.max()), _FINEST)
    expected = replicas[0] / replicas[1]
    if np.abs(factors / common - 1).max() > noise:
        return usual._replace(parts=tuple(zip((factors / expected).tolist(), counts.astype(int).tolist(), strict=True)))
    if abs(common / expected - 1) <= noise:
        return usual
    if abs(common - 1) <= noise:  # the losses are sums, and so are the reductions
        return Scales(1, 1)
    excess = common / expected
    whole = round(excess) if excess > 1 else 1 / round(1 / excess)
    excess = whole if abs(excess / whole - 1) <= noise else excess
    return Scales(replicas[0] * excess, replicas[1], excess)


def of_scales(found: Scales, calls: tuple[int, int], is_undone: bool | None) -> tuple[list[OpPair], list[str]]:
    """Return the findings and notes. `is_undone` says whether the optimizer is seen to get the golden's gradients.

    It is None where the optimizer was recorded, but clipping would hide a factor. `calls` are those of one rank.
    """
    if found.parts:
        listed = ", ".join(f"{factor:.3g} ({count:,} tokens)" for factor, count in found.parts[:_SHOWN])
        words = (
            "the parts of the batch are weighted unequally, as by a mean of means over unequal parts: their gradients "
            f"are the golden's times {listed}{', ...' * (len(found.parts) > _SHOWN)}. Divide each part's summed loss "
            "by the tokens of the whole batch"
        )
        return [finding("loss", Kind.OPTIMIZER, words, found.parts[0][0], "1 for each part", Phase.BACKWARD)], []
    if found.excess == 1:
        return [], []
    times = f"gradients are {found.excess:.4g} times the golden's"
    undivided = [
        side
        for side, factor in (("target", calls[0] / calls[1]), ("target", calls[0]), ("golden", 1 / calls[1]))
        if np.isclose(found.excess, factor)
    ]
    if is_undone or (is_undone is None and not undivided):
        return [], [
            f"The target's {times} in the backward pass. Those that the optimizer sees are judged with no factor."
        ]
    cause = (
        f"the {undivided[0]}'s loss is not divided by the number of its micro-batches"
        if undivided
        else "the loss is scaled"
    )
    advice = ". If they are divided later, give capture the optimizer" * (is_undone is False)
    return [finding("loss", Kind.OPTIMIZER, f"{cause}: {times}{advice}", found.excess, 1, Phase.BACKWARD)], []
