"""Quantised weights: torchao's, known by their attributes so that it is never imported, and `quantize_dynamic`'s."""

from __future__ import annotations

from typing import Any

import torch

_ROWS = 1024  # of an identity matrix, at a time


def is_quantised(tensor: torch.Tensor) -> bool:
    """Return whether torchao holds the tensor in a form of its own. Its wrappers for training keep plain values."""
    is_torchaos = any(each.__name__ == "TorchAOBaseTensor" for each in type(tensor).__mro__)
    return is_torchaos and any(hasattr(tensor, name) for name in ("qdata", "packed_weights", "quantized_data"))


def is_dynamic(module: torch.nn.Module) -> bool:
    """Return whether `quantize_dynamic` made this linear or recurrent layer. It packs its weights out of sight."""
    is_made = type(module).__module__.startswith("torch.ao.nn.quantized.dynamic.")
    return is_made and type(module).__name__ in ("Linear", "LSTM", "GRU")


def unpacked(module: Any) -> dict[str, torch.Tensor]:
    """Return the weights and biases of such a layer, under the names that they had before."""
    if hasattr(module, "get_weight"):
        state = {**module.get_weight(), **module.get_bias()}
    else:
        state = {"weight": module.weight(), "bias": module.bias()}
    return {name: _as_held(tensor) for name, tensor in state.items() if tensor is not None}


def _as_held(tensor: Any) -> torch.Tensor:
    held: Any = tensor.detach()
    held.is_dynamic_weight = held.is_quantized
    found: torch.Tensor = held if held.is_quantized or held.ndim == 1 else held.half()  # float16 comes back widened
    return found


def parts(tensor: Any) -> tuple[dict[str, torch.Tensor], dict[str, object]] | None:
    """Return the codes, scales and zero points, and the rest of the grid; or None if there are none to be had."""
    if getattr(tensor, "is_dynamic_weight", False):
        return _of_dynamic(tensor)
    is_unpacked = type(tensor).__name__ in ("Int8Tensor", "IntxUnpackedToInt8Tensor", "Float8Tensor")
    if not (is_unpacked and is_quantised(tensor)):
        return None
    held = {"codes": tensor.qdata, "scales": tensor.scale, "zero_points": getattr(tensor, "zero_point", None)}
    grid: dict[str, object] = {
        "kind": _name(getattr(tensor, "target_dtype", tensor.qdata.dtype), tensor),
        "block": list(tensor.block_size),
        "dtype": _name(tensor.dtype),
        "inputs": _inputs(tensor),
    }
    return {name: each for name, each in held.items() if each is not None}, grid


@torch.no_grad()
def values(tensor: Any) -> torch.Tensor:
    """Return the real values. Packed codes have no way to those but through the kernel that multiplies by them."""
    try:
        found: torch.Tensor = tensor.dequantize()
        return found
    except (NotImplementedError, RuntimeError):
        width = tensor.shape[-1]
        at = torch.arange(width, device=tensor.device)
        ones = ((rows[:, None] == at).to(tensor.dtype) for rows in torch.split(at, _ROWS))
        return torch.cat([torch.nn.functional.linear(each, tensor) for each in ones]).T


def _of_dynamic(tensor: torch.Tensor) -> tuple[dict[str, torch.Tensor], dict[str, object]]:
    if tensor.qscheme() in (torch.per_tensor_affine, torch.per_tensor_symmetric):
        scales, zeros, rows = torch.tensor(tensor.q_scale()), torch.tensor(tensor.q_zero_point()), len(tensor)
    else:
        scales, zeros, rows = tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points(), 1
    held = {"codes": tensor.int_repr(), "scales": scales.float().view(-1, 1), "zero_points": zeros.view(-1, 1)}
    # Its kernels leave a bit of each activation unused, so that their sums cannot overflow.
    return held, {"kind": "int8", "block": [rows, tensor.shape[1]], "dtype": "float32", "inputs": "int7 by tensor"}


def _inputs(tensor: Any) -> str | None:
    """Return how the op rounds its activations, if it takes their scales from them as it runs."""
    if getattr(tensor, "activation_quantization", None):
        return "int8 by token"
    settings = getattr(tensor, "act_quant_kwargs", None)
    if settings is None or getattr(tensor, "act_quant_scale", None) is not None:
        return None
    codes = _name(getattr(settings, "float8_dtype", torch.int8), settings)
    return f"{codes} by {'tensor' if type(settings.granularity).__name__ == 'PerTensor' else 'token'}"


def _name(dtype: torch.dtype, settings: object = None) -> str:
    return "int7" if getattr(settings, "reduce_range", False) else str(dtype).rpartition(".")[2]
