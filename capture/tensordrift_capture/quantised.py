"""torchao's quantised tensors, which are known by their attributes: the library is never imported."""

from __future__ import annotations

from typing import Any

import torch

_ROWS = 1024  # of an identity matrix, at a time


def is_quantised(tensor: torch.Tensor) -> bool:
    """Return whether torchao holds the tensor in a form of its own. Its wrappers for training keep plain values."""
    is_torchaos = any(each.__name__ == "TorchAOBaseTensor" for each in type(tensor).__mro__)
    return is_torchaos and any(hasattr(tensor, name) for name in ("qdata", "packed_weights", "quantized_data"))


def parts(tensor: Any) -> tuple[dict[str, torch.Tensor], dict[str, object]] | None:
    """Return the codes, scales and zero points, and the rest of the grid; or None if the codes are packed."""
    if type(tensor).__name__ not in ("Int8Tensor", "IntxUnpackedToInt8Tensor", "Float8Tensor"):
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
