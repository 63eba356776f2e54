"""Weights that a checkpoint keeps as 8-bit codes, with their scales in keys beside them."""

from dataclasses import replace

from tensordrift.formats.checkpoints.keys import Checkpoint, Key
from tensordrift.formats.safetensors import DTYPES
from tensordrift.tensors import dtypes
from tensordrift.tensors.quantised import block_for, dequantised

_SCALES = ("weight_scale", "weight_scale_inv")  # the codes are multiplied by either
_CODES = {dtype: code.lower() for code, dtype in DTYPES.items() if dtypes.itemsize(dtype) == 1 and dtype != "bool"}


def has_scales(checkpoint: Checkpoint) -> bool:
    return any(name.endswith(_SCALES) for name in checkpoint.keys)


def with_scales_applied(checkpoint: Checkpoint) -> Checkpoint:
    """Return the checkpoint with one key of real values for each weight's codes, scales and zero points."""
    keys = dict(checkpoint.keys)
    for name in [name for name in keys if name.endswith(_SCALES)]:
        weight = name.rpartition("_scale")[0]
        if (codes := keys.get(weight)) and codes.dtype in _CODES:
            parts = [codes, keys.pop(name), *filter(None, [keys.pop(f"{weight}_zero_point", None)])]
            keys[weight] = _real(weight, parts)._replace(replicas=[each for key in parts for each in key.replicas])
    return replace(checkpoint, keys=keys)


def _real(name: str, parts: list[Key]) -> Key:
    if damaged := [key for key in parts if not key.view]:
        return damaged[0]
    codes, scales, *zero_points = (key.view for key in parts if key.view)
    try:
        view = dequantised(codes, scales, *zero_points, block=block_for(codes.shape, scales.shape))
    except ValueError as error:
        return Key.damaged(f"{name} cannot be dequantised: {error}")
    return Key(f"{_CODES[codes.dtype]}_scaled", view.shape, view)
