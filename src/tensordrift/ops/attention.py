"""Attention in one op, from its queries, keys, values and masks."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tensordrift.ops.calls import Call, require
from tensordrift.ops.computations import Computation, blockwise
from tensordrift.ops.formula import Formula, spelled
from tensordrift.ops.rounded import Values, kept_wide, value_of
from tensordrift.ops.spec import OpSpec, Trait
from tensordrift.tensors import dtypes
from tensordrift.tensors.taken import held, take
from tensordrift.tensors.transforms import permute, reshape
from tensordrift.tensors.views import View

_MOST_QUERIES = 512  # of a head. Computing all of a long sequence would take time in the square of its length
_ALL = 1 << 31
_QUERIES = 3  # the axis, among samples, heads of keys, heads that share them, queries, keys and channels


def attention(
    q: Values, k: Values, v: Values, bias: Values, mask: Values, rows: Values, columns: Values, **how: Values
) -> Values:
    wide = kept_wide if how["is_fused"] else lambda x: x
    scores = q[..., 0, :] @ k[..., 0, :, :].mT * how["scale"]
    if bias is not None:
        scores = scores + bias[..., 0] * how["bias_scale"]
    ahead = value_of(columns)[..., 0] - value_of(rows)[..., 0]
    shut = (ahead > how["window"][1]) | (ahead < -how["window"][0])
    if mask is not None:
        shut = shut | (mask[..., 0] == how["masked"])
    scores = np.where(shut, -np.inf, scores)
    top = scores.max(-1, keepdims=True)
    powers = np.exp(wide(scores - np.where(top > -np.inf, top, 0)))
    total = wide(powers.sum(-1, keepdims=True))
    return (powers @ v[..., 0, :, :] / np.maximum(total, 1))[..., None, :]  # a query that sees no key gives zeros


@dataclass(frozen=True)
class Attention(Formula):
    operands: tuple[str, ...] = ("query", "key", "value", "attn_mask")
    scale: float | None = None  # None: 1 over the root of a head's width
    layout: str = "BNSD"  # batch, heads, sequence, a head's width; or H for the two of them
    heads: int = 1  # in H
    window: tuple[int, int] = (_ALL, _ALL)  # how far a query sees behind and ahead
    from_end: bool = False  # the last query, and not the first, lines up with its key
    masked: int = 0  # what a boolean mask holds where a key is shut out
    bias: str = ""  # Ascend's: an operand that is added to the scores before they are scaled
    is_fused: bool = True
    name = "attention"
    rounds_operands = True

    def has_guessed_number(self, call: Call) -> bool:
        return True

    def __str__(self) -> str:
        sight = {_ALL: "no causal mask", 0: "a causal mask"}.get(self.window[1], f"{self.window[1]:+} keys in sight")
        scale = "" if self.scale is None else f" and the scale {spelled(self.scale)}"
        return f"attention with {sight}{' from the last query' * self.from_end}{scale}"

    def forward(self, call: Call) -> Sequence[Computation]:
        q, y = (self._by_head(view, self.heads) for view in (call.real(self.operands[0]), call.result))
        k = self._by_head(key := call.real(self.operands[1]), shared := max(key.shape[-1] // q.shape[-1], 1))
        v = self._by_head(call.real(self.operands[2]), shared)
        (samples, heads, queries, width), (_, groups, keys, _) = q.shape, k.shape
        require(call.output == 0 and k.shape[-1] == width and k.shape[:3] == v.shape[:3] and heads % groups == 0)
        require(y.shape == (samples, heads, queries, v.shape[-1]))
        q, y = (reshape(view, (samples, groups, -1, queries, 1, view.shape[-1])) for view in (q, y))
        k, v = (reshape(view, (-1, groups, 1, 1, keys, view.shape[-1])) for view in (k, v))
        mask, bias = (_of_scores(call.optional(name), groups) for name in (self.operands[3], self.bias))
        if mask and not dtypes.is_discrete(mask.dtype):
            require(bias is None)
            mask, bias = None, mask
        require(all(view.shape[4] in (1, keys) for view in (mask, bias) if view))
        rows = held(np.arange(queries).reshape(1, 1, 1, -1, 1, 1) + (keys - queries) * self.from_end)
        operands = [q, k, v, bias, mask, rows, held(np.arange(keys)[:, None])]
        if is_sample := queries > _MOST_QUERIES:
            chosen = np.linspace(0, queries - 1, _MOST_QUERIES).astype(int)
            y = take(y, _QUERIES, chosen)
            operands[:-1] = [_at(view, chosen) for view in operands[:-1]]
        scale = 1 / math.sqrt(width) if self.scale is None else self.scale
        how: Values = {"scale": scale, "bias_scale": scale if self.bias else 1, "window": self.window}
        how |= {"masked": self.masked, "is_fused": self.is_fused}
        work = max(keys // 16, width)  # a block must have many queries, as it reads all keys
        return [replace(blockwise(attention, operands, y, whole=(4, 5), work=work, **how), is_sample=is_sample)]

    def neighbours(self, call: Call) -> Iterator[Formula]:
        for ahead, from_end in itertools.product((_ALL, 0, 1, -1), (False, True)):
            yield replace(self, window=(self.window[0], ahead), from_end=from_end and ahead != _ALL)
        yield from (replace(self, scale=scale) for scale in (None, 1.0))

    def _by_head(self, view: View, heads: int) -> View:
        """Return the view with the axes BNSD."""
        if self.layout == "BNSD":
            return reshape(view, (-1, *(1, *view.shape)[-3:]))
        require(len(view.shape) == len(self.layout))
        view = reshape(view, (*view.shape[:2], heads, -1)) if "H" in self.layout else view
        return permute(view, [self.layout.replace("H", "ND").index(axis) for axis in "BNSD"])


def _of_scores(view: View | None, groups: int) -> View | None:
    if view is None:
        return None
    *samples, heads, queries, keys = (1, 1, 1, *view.shape)
    return reshape(view, (math.prod(samples), groups if heads > 1 else 1, -1, queries, keys, 1))


def _at(view: View | None, queries: Values) -> View | None:
    return take(view, _QUERIES, queries) if view and view.shape[_QUERIES] > 1 else view


def _scaled_dot_product(call: Call) -> Iterator[Formula]:
    require(call.number("dropout_p", 0) == 0)
    scale = None if call.get("scale") is None else call.number("scale")
    yield Attention(scale=scale, window=(_ALL, 0 if call.setting("is_causal") else _ALL))


def _ascend(call: Call) -> Iterator[Formula]:
    """Yield the formula of npu_fusion_attention. From sparse mode 2 on, its mask is a fixed triangle."""
    mode, layout = call.integers("sparse_mode", 1, 0)[0], str(call.setting("input_layout")).upper()
    require(call.number("keep_prob", 1) == 1 and layout in ("BNSD", "BSND", "BSH", "SBH") and 0 <= mode <= 4)
    require(call.get("padding_mask") is None and call.get("prefix") is None)
    band = call.integers("pre_tockens", 1, _ALL)[0], call.integers("next_tockens", 1, _ALL)[0]
    window = {0: band, 1: (_ALL, _ALL), 4: band}.get(mode, (_ALL, 0)) if call.optional("atten_mask") else (_ALL, _ALL)
    operands = "query", "key", "value", "atten_mask" if mode < 2 else ""
    heads, bias = call.integers("head_num", 1)[0], "pse" if call.optional("pse") else ""
    yield Attention(operands, call.number("scale", 1), layout, heads, window, mode > 2, 1, bias)


def guesses(call: Call) -> Iterator[Formula]:
    """Yield the attentions of a module whose first three tensors have four axes. It may round its scores."""
    names = (*list(call.tensors)[:4], "")[:4]
    require(len(call.tensors) >= 3 and all(len(call.real(name).shape) == 4 for name in names[:3]))
    for layout, ahead, masked in itertools.product(("BNSD", "BSND", "SBND"), (_ALL, 0), (0, 1)[: 1 + bool(names[3])]):
        yield Attention(names, None, layout, window=(_ALL, ahead), masked=masked, is_fused=False)


SPECS = (
    OpSpec(
        "attention",
        Trait.ATTENDS,
        "scaled_dot_product_attention",
        signature="query key value attn_mask dropout_p is_causal scale enable_gqa",
        formulas=_scaled_dot_product,
    ),
    OpSpec(
        "attention",
        Trait.ATTENDS,
        "NPU.npu_fusion_attention",
        signature="query key value head_num input_layout pse padding_mask atten_mask scale keep_prob pre_tockens "
        "next_tockens inner_precise prefix actual_seq_qlen actual_seq_kvlen sparse_mode gen_mask_parallel sync",
        formulas=_ascend,
    ),
    OpSpec("attention", Trait.ATTENDS, words="attention attn flashattn", guesses=guesses),
)
