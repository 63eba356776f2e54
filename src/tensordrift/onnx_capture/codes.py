"""The codes, scales and zero points of a quantised weight."""

from typing import NamedTuple

import numpy as np
from onnx import NodeProto

from tensordrift.onnx_capture.naming import attributes_of
from tensordrift.tensors.boxes import Shape
from tensordrift.tensors.quantised import block_along
from tensordrift.tensors.views import Array


class Coded(NamedTuple):
    codes: Array
    scales: Array
    zero_points: Array | None
    kind: str
    block: Shape


def coded(node: NodeProto, codes: Array, scales: Array, zero_points: Array | None = None) -> Coded:
    """Return the weight that a DequantizeLinear or a MatMulNBits is given."""
    settings = attributes_of(node)
    if node.op_type != "MatMulNBits":
        block = block_along(codes.shape, scales.shape, settings.get("axis", 1), settings.get("block_size", 0))
        return Coded(codes, scales, zero_points, codes.dtype.name, block)
    bits, group, columns = settings.get("bits", 4), settings["block_size"], settings["N"]
    scales = scales.reshape(columns, -1).T
    if zero_points is None:
        zero_points = np.array(1 << bits - 1, np.uint8)
    else:
        by_column = zero_points.reshape(columns, -1)
        zero_points = (_unpacked(by_column, bits) if by_column.dtype == np.uint8 else by_column).T[: len(scales)]
    unpacked = _unpacked(codes.reshape(columns, -1), bits).T[: settings["K"]]
    return Coded(unpacked, scales, zero_points, f"uint{bits}", (group, 1))


def _unpacked(rows: Array, bits: int) -> Array:
    """Return the codes in each row of bytes, the lowest bits first."""
    codes: Array = rows[..., None] >> np.arange(0, 8, bits, dtype=np.uint8) & (1 << bits) - 1
    return codes.reshape(len(rows), -1)
