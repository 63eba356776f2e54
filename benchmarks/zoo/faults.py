"""The kinds of fault. Each is a wrong way to make one call, or a change to the state of one module."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional


@dataclass(frozen=True)
class Call:
    """A call about to be made: of a torch function, or of a module's forward."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    module: nn.Module

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Make the call, with these leading and keyword arguments in place of its own."""
        return self.function(*args, *self.args[len(args) :], **{**self.kwargs, **kwargs})


@dataclass(frozen=True)
class Defect:
    """What goes wrong. Both functions also take the fault's size, which some ignore."""

    kind: str
    call: Callable[[Call, float], Any] = lambda call, _: call()
    state: Callable[[nn.Module, float], object] = lambda *_: None
    record: str = "forward"  # or "backward", or "parameters_grad"
    in_weights: bool = False


def _result(kind: str, change: Callable[[Tensor, float], Tensor]) -> Defect:
    def wrong(call: Call, size: float) -> Any:
        result = call()
        if isinstance(result, tuple):
            return (change(result[0].float(), size).to(result[0].dtype), *result[1:])
        return change(result.float(), size).to(result.dtype)

    return Defect(kind, call=wrong)


def _gradient(kind: str, change: Callable[[Tensor, float], Tensor]) -> Defect:
    def wrong(call: Call, size: float) -> Any:
        alias = call.args[0].view_as(call.args[0])
        alias.register_hook(lambda gradient: change(gradient.float(), size).to(gradient.dtype))
        return call(alias)

    return Defect(kind, call=wrong, record="backward")


def _weight(kind: str, change: Callable[[Tensor, float], Tensor]) -> Defect:
    def wrong(module: nn.Module, size: float) -> None:
        module.weight.data.copy_(change(module.weight.data.float().clone(), size))

    return Defect(kind, state=wrong, in_weights=True)


def setting(kind: str, attribute: str) -> Defect:
    """The module's attribute is set to the fault's size."""
    return Defect(kind, state=lambda module, size: setattr(module, attribute, size))


def activation(function: Callable[[Tensor], Tensor]) -> Defect:
    return Defect("wrong_activation", call=lambda call, _: function(call.args[0]))


def no_residual(forward: Callable[..., Tensor]) -> Defect:
    """`forward(module, *args)` is the module's code, less the sum."""
    return Defect("missing_residual", call=lambda call, _: forward(call.module, *call.args))


def _rms(x: Tensor) -> Tensor:
    return x.detach().square().mean().sqrt()


def _scaled(x: Tensor, size: float) -> Tensor:
    return x * (1 + size)


def _noisy(x: Tensor, size: float) -> Tensor:
    return x + size * _rms(x) * torch.randn(x.shape, generator=torch.Generator().manual_seed(1))


def _bad_row(x: Tensor, size: float) -> Tensor:
    """Only one token of the first sample (in an image, one channel) is wrong."""
    x = x.clone()
    row = (0, 5) if x.dim() > 2 else 5
    x[row] = _noisy(x[row], size)
    return x


def _bad_column(x: Tensor, size: float) -> Tensor:
    """Only one place along the last axis is wrong: a channel of every token."""
    x = x.clone()
    x[..., 5] = _noisy(x[..., 5], size)
    return x


def _tail_unwritten(x: Tensor, columns: float) -> Tensor:
    return functional.pad(x[..., : -int(columns)], (0, int(columns)))


def _swapped(x: Tensor, width: float, axis: int) -> Tensor:
    first, second, rest = x.tensor_split([int(width), 2 * int(width)], axis)
    return torch.cat([second, first, rest], axis)


def _truncated(x: Tensor, bits: float) -> Tensor:
    """Keep so many bits of the fraction, rounding towards zero."""
    kept = (x.detach().contiguous().view(torch.int32) & -(1 << (23 - int(bits)))).view(torch.float32)
    return x + (kept - x.detach())


def _overflowed(x: Tensor, _: float) -> Tensor:
    """An fp16 intermediate is scaled up too far, so that the largest values do not come back."""
    factor = 2.0 ** math.ceil(math.log2(2 * torch.finfo(torch.float16).max / x.abs().max().item()))
    return (x * factor).half().float() / factor


def _sees_next_token(call: Call, _: float) -> Any:
    mask = call.kwargs["attention_mask"]
    return call(attention_mask=torch.cat([mask[..., 1:, :], mask[..., -1:, :]], dim=-2))


def _without_bias(call: Call, _: float) -> Tensor:
    return call(*call.args[:2], None)


def _with_rope_base(call: Call, base: float) -> Any:
    right = call.module.inv_freq
    call.module.inv_freq = base ** -(torch.arange(len(right)) / len(right))
    try:
        return call()
    finally:
        call.module.inv_freq = right


def _scale_weight_gradient(module: nn.Module, size: float) -> None:
    module.weight.register_hook(lambda gradient: _scaled(gradient.float(), size).to(gradient.dtype))


SCALE = _result("wrong_scale", _scaled)
OFFSET = _result("offset", lambda x, size: x + size * _rms(x))
NOISE = _result("noisy_kernel", _noisy)
BAD_ROW = _result("bad_row", _bad_row)
BAD_COLUMN = _result("bad_column", _bad_column)
TAIL_TILE = _result("tail_tile", _tail_unwritten)
SWAPPED_HEADS = _result("swapped_heads", lambda x, width: _swapped(x, width, -1))
SWAPPED_CHANNELS = _result("swapped_channels", lambda x, width: _swapped(x, width, 1))
TRUNCATION = _result("truncation", _truncated)
OVERFLOW = _result("fp16_overflow", _overflowed)

DROPPED_BIAS = Defect("dropped_bias", call=_without_bias)  # of functional.linear
MASK_OFF_BY_ONE = Defect("mask_off_by_one", call=_sees_next_token)
ROPE_BASE = Defect("wrong_rope_base", call=_with_rope_base)
OTHER_TOKENS = Defect("inputs_differ")  # planted in the batch, not in the model

EPS = setting("wrong_eps", "eps")
RMS_EPS = setting("wrong_eps", "variance_epsilon")
ATTENTION_SCALE = setting("attention_scale", "scaling")
SLOPE = setting("wrong_slope", "negative_slope")
ALIGNED_CORNERS = Defect("aligned_corners", state=lambda module, _: setattr(module, "align_corners", True))
TOP_K = setting("wrong_top_k", "top_k")
DROPOUT_ON = Defect("dropout_left_on", state=lambda module, _: module.train())
BATCH_STATISTICS = Defect("batch_norm_mode", state=lambda module, _: module.train())

STALE_WEIGHT = _weight("stale_weight", _noisy)
TRANSPOSED_WEIGHT = _weight("transposed_weight", lambda weight, _: weight.transpose(0, 1))

GRADIENT_SCALE = _gradient("gradient_scale", _scaled)
GRADIENT_ROW = _gradient("gradient_bad_row", _bad_row)
WEIGHT_GRADIENT_SCALE = Defect("weight_gradient_scale", state=_scale_weight_gradient, record="parameters_grad")
