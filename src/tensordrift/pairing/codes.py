"""Weights that the target holds as codes, with scales and zero points beside them, where the golden holds floats."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace

import numpy as np

from tensordrift.errors import UnreadableError
from tensordrift.formats.records import Op, Tensor, Trace
from tensordrift.pairing.shards.gathering import Ranks
from tensordrift.tensors import dtypes
from tensordrift.tensors.boxes import Shape, middle, tile_shape
from tensordrift.tensors.casts import reinterpret
from tensordrift.tensors.decoded import nibbles
from tensordrift.tensors.quantised import block_for, dequantised
from tensordrift.tensors.taken import held
from tensordrift.tensors.transforms import scale
from tensordrift.tensors.views import View
from tensordrift.vocabulary import Role

_CODES = {"int8", "uint8", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2"}
_PARTS = {
    "scales": re.compile(r"(weight_|w_)?scale[sr]?(_inv)?"),
    "zero_points": re.compile(r"(weight_|w_)?(zero_?points?|zeros?|zp)"),
    "codes": re.compile(r"\w*(weight|codes|qdata)\w*"),
}
_SAMPLE = 1 << 14

Parts = Mapping[str, Tensor]


def with_real_weights(target: Trace, golden: Trace) -> Trace:
    """Return the target with one real weight in the place of such parts. A module of them stands for the golden's."""
    if isinstance(target, Ranks) or not (coded := dict(_coded(target))) or any(_coded(golden)):
        return target
    modules = {_path(op): op for op in golden.ops if op.type and not op.is_function}
    loose = {op.name: op for op in golden.ops if not op.type}
    ops, replaced = [], dict[str, Tensor | None]()
    for op in target.ops:
        for owner, parts in ((owner, coded[owner]) for owner in map(_owner, op.tensors) if owner in coded):
            partner = modules.get(_path(op)) if op.type else loose.get(f"{owner}.weight")
            shapes = (each.shape for each in (partner.tensors if partner else ()) if each.name.endswith(".weight"))
            if parts["codes"] in op.tensors and (weight := _weight(parts, next(shapes, None))):
                replaced |= dict.fromkeys(each.name for each in parts.values()) | {parts["codes"].name: weight}
                like = partner or (op if op.type else op._replace(signature=weight.name))
                op = op._replace(name=op.name if op.type else weight.name, signature=like.signature, type=like.type)
                break
        ops.append(op)
    changed = (op._replace(tensors=list(filter(None, (replaced.get(t.name, t) for t in op.tensors)))) for op in ops)
    return replace(
        target, ops=[op for op, before in zip(changed, ops, strict=True) if op.tensors or not before.tensors]
    )


def _coded(trace: Trace) -> Iterator[tuple[str, Parts]]:
    """Yield the parts of each such weight, after what their names begin with."""
    if not any(tensor.dtype in _CODES for op in trace.ops for tensor in op.tensors):
        return
    owners = defaultdict[str, dict[str, Tensor]](dict)
    for tensor in (t for op in trace.ops for t in op.tensors if t.view and (t.role is Role.PARAMETER or not op.type)):
        key = tensor.name.rpartition(".")[2]
        part = next((part for part, pattern in _PARTS.items() if pattern.fullmatch(key)), None)
        if part and (part != "codes" or (tensor.dtype in _CODES and len(tensor.shape or ()) > 1)):
            owners[_owner(tensor)][part] = tensor
    yield from ((owner, parts) for owner, parts in owners.items() if {"codes", "scales"} <= {*parts})


def _owner(tensor: Tensor) -> str:
    return tensor.name.rpartition(".")[0]


def _path(op: Op) -> str:
    """Return a module's signature, less its class."""
    return op.signature.replace(f".{op.type}.", ".")


def _weight(parts: Parts, shape: Shape | None) -> Tensor | None:
    """Return the real weight, or None if the parts do not fit each other. `shape` is the golden's, if it is known."""
    codes, scales, zeros = (parts[name].view if name in parts else None for name in ("codes", "scales", "zero_points"))
    assert codes
    assert scales
    with suppress(ValueError, ZeroDivisionError, UnreadableError):
        if shape == (*codes.shape[:-1], 2 * codes.shape[-1]) and dtypes.is_discrete(codes.dtype):
            codes, zeros = _unpacked(reinterpret(codes, "uint8"), shape, zeros)
        dtype = scales.dtype if scales.dtype in ("bfloat16", "float16") else "float32"
        # A byte may hold fewer bits, so the grid is left to be recognised.
        view = scale(dequantised(codes, scales, zeros, block=block_for(codes.shape, scales.shape), dtype=dtype), 1)
        name, slot = (re.sub(r"[^.]+$", "weight", each) for each in parts["codes"][:2])
        return parts["codes"]._replace(name=name, slot=slot, dtype=dtype, shape=view.shape, view=view, statistics=None)
    return None


def _unpacked(packed: View, shape: Shape, zeros: View | None) -> tuple[View, View | None]:
    """Return the codes of 4 bits and their zero points. With none, they are signed or else offset: most are near 0."""
    signed, unsigned = (nibbles(packed, kind, shape) for kind in ("int4", "uint4"))
    if zeros:
        return unsigned, zeros
    is_signed = np.abs(signed.read(middle(shape, tile_shape(shape, _SAMPLE)))).mean() < 4
    return (signed, None) if is_signed else (unsigned, held(np.array(8, np.float32)))
