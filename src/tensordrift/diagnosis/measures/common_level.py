"""The error that all of a dump's tensors have in common, where it holds only outputs and so shows no op's own.

Coarse arithmetic adds random error in every product, from the first on. A fault leaves the products before it exact,
or is a scale or lies in a few places, or fades in the layers after it.
"""

import re
from typing import NamedTuple

import numpy as np

from tensordrift.diagnosis.arrays import Flags, Indices
from tensordrift.diagnosis.graph.calls import Calls
from tensordrift.diagnosis.measures.errors import Errors
from tensordrift.diagnosis.rows import Rows
from tensordrift.formats.order import words

_EXACT = 2e-5  # an error that float32 arithmetic gives
_TELLING = 64  # elements
_FIRST = 3  # tensors, whose median error is that of the onset
_FADES, PILES_UP = 0.9, 1.15  # the later tensors' error, against the first one's
_ALIGNED, _MANY = 0.85, 32  # an error that is so much a scale or an offset, over so many elements, is no rounding
_BY_CHANCE, _NEARLY_ALL = 0.2, 0.8  # shares of the tensors
_MOST_UNKNOWN = 3  # exact tensors whose names tell nothing: an embedding and a norm may come before the first product
_GRADIENT_GAIN = 4  # a gradient has been through so many roundings that its error is about this many times the onset's

_END = r"(\d+ )*(out )?(\d+ )*$"
_PRODUCT = re.compile(rf"\b(attn|mlp|proj|linear|dense|fc|conv|conv \d d|mat ?mul|gemm|q|k|v|qkv|head|logits) {_END}")
_LAYER = re.compile(rf"\b(layers?|blocks?|blk|h|l) {_END}")
_NO_PRODUCT = re.compile(r"\b(in|args|kwargs|x|embed|wte|wpe|norm|ln|drop|dropout|mask|rope|rotary|cos|sin|pixel) ")


class Level(NamedTuple):
    onset: float  # the error of the first tensors that differ; with no order, that of the nearest
    typical: float
    tensors: int  # that differ
    piles_up: bool  # the later ones are known to be further off than the first


def common_level(rows: Rows, calls: Calls, errors: Errors) -> Level | None:
    """Return the level of the errors in the first step and rank, if they look like rounding in every product."""
    results = rows.by_values & rows.is_real & rows.is_output & (rows.size >= _TELLING) & (errors.golden_rms > 0)
    if not results.any():
        return None
    results &= calls.rank_step_of_row == calls.rank_step_of_row[results.argmax()]
    forward = results & ~rows.is_backward
    of_gradients = not forward.any()
    chosen = results if of_gradients else forward
    is_off = chosen & (errors.total > _EXACT)
    if not is_off.any() or not _may_be_exact(rows, chosen & ~is_off, int(chosen.argmax()), int(is_off.sum())):
        return None

    off = np.flatnonzero(is_off)
    in_order = off[rows.is_ordered[off]] if not of_gradients else off[:0]
    has_order = len(in_order) > _FIRST
    sizes = np.maximum(errors.total, errors.of_ordinary_tokens())
    first = in_order[:_FIRST] if has_order else off
    if not _is_random(rows, errors, first):
        return None
    typical = float(np.median(sizes[off]))
    if not has_order:
        onset = float(np.quantile(sizes[off], 0.25)) / (_GRADIENT_GAIN if of_gradients else 1)
        return Level(onset, typical, len(off), piles_up=False)
    if (growth := float(np.median(sizes[in_order[1:]]) / sizes[in_order[0]])) < _FADES:
        return None
    # The first counts alone if a fault follows it at once.
    return Level(float(min(np.median(sizes[first]), 2 * sizes[first[0]])), typical, len(off), growth >= PILES_UP)


def _may_be_exact(rows: Rows, exact: Flags, first: int, differing: int) -> bool:
    """Return whether these tensors could be exact in a run of coarse products, as far as their names tell."""
    if (exact & rows.is_product).any():
        return False
    where, unknown = np.flatnonzero(exact & ~rows.is_backward), 0
    for at, name in zip(where.tolist(), rows.take("name", where), strict=True):
        text = words.spelled(name)
        if words.content(text) is words.Content.STATE:
            continue
        # The first of a list of layers may be the embedding.
        if _PRODUCT.search(text) or (_LAYER.search(text) and at != first):
            return False
        unknown += not _NO_PRODUCT.search(text)
    # Only the gradient of a last bias owes nothing to a product.
    return unknown + int((exact & rows.is_backward).sum()) <= min(1 + differing // 10, _MOST_UNKNOWN)


def _is_random(rows: Rows, errors: Errors, where: Indices) -> bool:
    """Return whether these rows' errors are no scale or offset, and do not all lie in a few places."""
    is_biased = ((errors.bias() > _ALIGNED * errors.total) & (rows["err_concentration"] < 1 / _MANY))[where]
    # Some gradients are scaled by chance: all their terms have the error of one token's loss.
    by_chance = _BY_CHANCE * rows.is_backward[where].mean()
    return bool(is_biased.mean() <= by_chance and errors.is_sparse[where].mean() < _NEARLY_ALL)
