"""Emulate how other devices round in their products. A dispatch mode lies beneath autograd and every dumper."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from msprobe.core.dump.hook_manager import BaseHookManager
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten
Kernel = Callable[..., Any]  # takes the aten op and its arguments

# For each op, the positions of its two factors and of its bias.
PRODUCTS = {
    aten.mm.default: (0, 1, None),
    aten.bmm.default: (0, 1, None),
    aten.addmm.default: (1, 2, 0),
    aten.baddbmm.default: (1, 2, 0),
    aten.convolution.default: (0, 1, 2),
}
CONVOLUTION, CONVOLUTION_BACKWARD = aten.convolution.default, aten.convolution_backward.default
EVERY_PRODUCT = [*PRODUCTS, CONVOLUTION_BACKWARD]


class Device(TorchDispatchMode):
    """Runs `kernel` in place of each of `ops`, unless the op is in float64."""

    def __init__(self, kernel: Kernel, ops: list[Any]) -> None:
        super().__init__()
        self._kernel, self._ops = kernel, ops

    def __torch_dispatch__(self, op: Any, _: object, args: Any = (), kwargs: Any = None) -> Any:
        if op in self._ops and args[0].dtype != torch.float64:
            with _unrecorded():
                return self._kernel(op, *args, **kwargs or {})
        return op(*args, **kwargs or {})


def _unrecorded() -> AbstractContextManager[object]:
    """In backward no API encloses a kernel, so msprobe would record the kernel's own calls."""
    return patch.dict(BaseHookManager.inner_switch, {threading.get_ident(): True})


def shortened(x: Tensor, bits: int, *, truncate: bool) -> Tensor:
    """Return `x` with so many fraction bits: rounded to the nearest, or truncated towards zero."""
    step = 1 << (23 - bits)
    return ((x.float().view(torch.int32) + (0 if truncate else step // 2)) & -step).view(torch.float32).to(x.dtype)


def _tf32(op: Any, *args: Any, truncate: bool = False, **kwargs: Any) -> Any:
    factors = (0, 1, 2) if op is CONVOLUTION_BACKWARD else PRODUCTS[op][:2]
    rounded = [shortened(each, 10, truncate=truncate) if at in factors else each for at, each in enumerate(args)]
    return _with_plain_bias_gradient(op, args, op(*rounded, **kwargs))


def _with_plain_bias_gradient(op: Any, args: tuple[Any, ...], result: Any) -> Any:
    """A bias's gradient is a plain sum, with no factors to round or split."""
    if op is CONVOLUTION_BACKWARD and args[-1][2]:
        return *result[:2], op(*args[:-1], [False, True, True])[2]
    return result


def _late_bias(op: Any, *args: Any, **kwargs: Any) -> Tensor:
    at = PRODUCTS[op][2]
    if (bias := args[at]) is None:
        return op(*args, **kwargs)
    product = op(*args[:at], torch.zeros_like(bias), *args[at + 1 :], **kwargs)
    if op is CONVOLUTION:
        bias = bias.view(-1, *[1] * (product.dim() - 2))
    return product.add_(bias, alpha=kwargs.get("beta", 1))


def split_sum(op: Any, *args: Any, parts: int, kept_in: torch.dtype | None = None, **kwargs: Any) -> Any:
    """Return the product as a sum of float32 parts. Each part and each running total is rounded to `kept_in`."""
    dtype = args[0].dtype
    wide = [each.float() if isinstance(each, Tensor) else each for each in args]
    left, right, bias = PRODUCTS.get(op, (0, None, None))
    convolves = op in (CONVOLUTION, CONVOLUTION_BACKWARD)
    if convolves:  # deal out the terms by channel and position, which also suits a depthwise or transposed kernel
        terms = sum(torch.meshgrid(*map(torch.arange, args[0].shape[1:]), indexing="ij")) % parts
        pieces = ({0: wide[0] * (terms == part)} for part in range(parts))
    else:
        chunks = zip(wide[left].chunk(parts, -1), wide[right].chunk(parts, -2), strict=True)
        pieces = ({left: first, right: second} for first, second in chunks)
    totals = None
    for piece in pieces:
        result = op(*(piece.get(at, each) for at, each in enumerate(wide)), **kwargs)
        results = [each if each is None else each.to(kept_in or dtype) for each in _as_tuple(result)]
        totals = [a if a is None else a + b for a, b in zip(totals, results, strict=True)] if totals else results
        if bias is not None and wide[bias] is not None:
            wide[bias] = torch.zeros_like(wide[bias])  # the first part has added it
    totals = tuple(each if each is None else each.to(dtype) for each in totals)
    return _with_plain_bias_gradient(op, args, totals) if op is CONVOLUTION_BACKWARD else totals[0]


def _as_tuple(result: Any) -> tuple[Tensor | None, ...]:
    return result if isinstance(result, tuple) else (result,)


def _rounded_attention(op: Any, query: Tensor, key: Tensor, value: Tensor, *rest: Any, **kwargs: Any) -> Any:
    output, log_sums = op(query, key, value, *rest, **kwargs)
    key, value = (each.float().repeat_interleave(query.shape[1] // each.shape[1], 1) for each in (key, value))
    scores = query.float() @ key.mT * (kwargs.get("scale") or query.shape[-1] ** -0.5)
    if kwargs.get("attn_mask") is not None:
        scores += kwargs["attn_mask"]
    if len(rest) > 1 and rest[1]:  # is_causal
        scores.masked_fill_(torch.ones_like(scores, dtype=torch.bool).triu(1), -torch.inf)
    return output.copy_(scores.softmax(-1).to(query.dtype).float() @ value), log_sums


DEVICES = {
    "tf32": Device(_tf32, EVERY_PRODUCT),
    "tf32_truncated": Device(partial(_tf32, truncate=True), EVERY_PRODUCT),
    "tf32_convolutions": Device(_tf32, [CONVOLUTION, CONVOLUTION_BACKWARD]),
    "late_bias": Device(_late_bias, [aten.addmm.default, aten.baddbmm.default, CONVOLUTION]),
    "rounded_attention": Device(_rounded_attention, [aten._scaled_dot_product_flash_attention_for_cpu.default]),
    **{f"split{parts}": Device(partial(split_sum, parts=parts), EVERY_PRODUCT) for parts in (2, 3, 4)},
}
