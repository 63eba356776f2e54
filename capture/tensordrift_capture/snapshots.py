"""Storing torch's tensors, whatever their device, layout or subclass."""

from __future__ import annotations

import ctypes
import warnings
from typing import Any

import torch

from . import quantised
from .writer import CODES, Snapshot, StepWriter, Stored

_LARGE = 1 << 14  # bytes
_SUMS = ("cpu", "cuda")  # others may keep a weight in a layout of their own


def put(writer: StepWriter, value: object, placed_as: torch.Tensor | None = None) -> Stored:
    """Return the fields by which a manifest's entry finds a value, as it is now. It may be the part of a DTensor."""
    if not isinstance(value, torch.Tensor):
        return {"value": value}
    if parts := quantised.parts(value):
        held = {name: put(writer, each) for name, each in parts[0].items()}
        return {**held.pop("codes"), "grid": {**parts[1], **held}} if all(held.values()) else {}
    mark = _mark(value)
    known, key = writer.weights.get(value.data_ptr(), (None, "")) if mark else (None, "")
    if mark and mark == known and (stored := writer.again(key)):
        return stored
    try:
        stored = writer.put(snapshot(value))
    except (TypeError, NotImplementedError) as error:
        warnings.warn(f"The capture leaves out a tensor: {error}", stacklevel=1)
        return {}
    if mark:
        writer.weights[value.data_ptr()] = mark, stored["key"]
    return {**stored, "cuts": cuts} if (cuts := _cuts(value if placed_as is None else placed_as)) else stored


def get(writer: StepWriter, stored: Stored, like: torch.Tensor) -> torch.Tensor:
    """Return a stored tensor, which has the dtype and the shape of another."""
    content = writer.read(stored)
    return (torch.frombuffer(content, dtype=like.dtype) if content else torch.empty(0)).reshape(like.shape)


def _mark(tensor: torch.Tensor) -> tuple[object, ...] | None:
    """Return a large weight's version and the sum of its bits, which are far quicker to find than a digest.

    Decoding meets each weight again for every token.
    """
    is_plain = type(tensor) is torch.nn.Parameter and tensor.layout == torch.strided and tensor.is_floating_point()
    if not is_plain or tensor.is_meta or tensor.is_nested or not tensor.is_contiguous():
        return None
    size, width = tensor.numel() * tensor.element_size(), tensor.element_size()
    is_aligned = size % 8 == tensor.storage_offset() * width % 8 == 0
    if size < _LARGE or width == 8 or not is_aligned or tensor.device.type not in _SUMS:
        return None
    bits = tensor.detach().view(-1).view(torch.int64)
    return tensor.shape, tensor.dtype, tensor.device, tensor.is_inference() or tensor._version, bits.sum().item()


def snapshot(tensor: torch.Tensor) -> Snapshot:
    """Return a dense copy on the CPU. Of a DTensor, it is this rank's part."""
    if tensor.is_meta or tensor.is_nested or torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        raise TypeError("meta and nested tensors, and those inside a torch.func transform, have no values to store")
    tensor = local(quantised.values(tensor) if quantised.is_quantised(tensor) else tensor)
    if tensor.is_quantized:
        tensor = tensor.dequantize()
    if tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor)
    if copy.is_complex() and copy.dtype != torch.complex64:
        copy = torch.view_as_real(copy)
    dtype, shape = str(copy.dtype).rpartition(".")[2], tuple(copy.shape)
    if dtype not in CODES:
        raise TypeError(f"safetensors has no type for {dtype}")
    if CODES[dtype] == "F4":  # two to a byte
        shape = (*shape[:-1], 2 * shape[-1]) if shape else (2,)
    content = (ctypes.c_char * (copy.numel() * copy.element_size())).from_address(copy.data_ptr())
    return Snapshot(dtype, shape, memoryview(content), copy)


def local(tensor: torch.Tensor) -> torch.Tensor:
    """Return the values that this rank holds, outside the autograd graph."""
    held: Any = tensor.detach()
    held = held.to_local() if is_distributed(held) else held
    found: torch.Tensor = (
        held.trigger_wait() if hasattr(held, "trigger_wait") else held
    )  # a collective may be under way
    return found


def is_distributed(tensor: torch.Tensor) -> bool:
    return hasattr(tensor, "to_local")


def _cuts(tensor: Any) -> list[tuple[str, str, int, int]] | None:
    """Return a DTensor's mesh axes: the name, placement and size of each, and this rank's coordinate on it."""
    if not is_distributed(tensor) or (coordinates := tensor.device_mesh.get_coordinate()) is None:
        return None
    mesh, found = tensor.device_mesh, []
    names = getattr(mesh, "mesh_dim_names", None) or [f"mesh{axis}" for axis in range(mesh.ndim)]
    for axis, placement in enumerate(tensor.placements):
        if (words := _placement(placement)) is None:
            return None  # the comparison infers it from the values
        found.append((names[axis], words, mesh.size(axis), coordinates[axis]))
    # A strided shard is cut from what the later axes left, as by FSDP2 after tensor parallelism.
    is_late = [type(placement).__name__ == "_StridedShard" for placement in tensor.placements]
    return [found[axis] for axis in sorted(range(len(found)), key=is_late.__getitem__)]


def _placement(placement: Any) -> str | None:
    kind = type(placement).__name__
    if kind in ("Shard", "_StridedShard"):
        return f"shard {placement.dim}"
    if kind in ("Partial", "_Partial"):
        reductions = {"sum": "partial", "avg": "partial mean", "max": "partial max", "min": "partial min"}
        return reductions.get(str(placement.reduce_op).rpartition(".")[2].lower())
    return "replicate" if kind == "Replicate" else None
