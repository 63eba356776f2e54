"""ONNX TensorProto files, such as `test_data_set_0/output_0.pb`, read without onnx."""

import math
import os
import re
from typing import Any

import numpy as np

from tensordrift.errors import UnreadableError
from tensordrift.files import inside
from tensordrift.formats import protobuf
from tensordrift.tensors import decoded, dtypes
from tensordrift.tensors.deferred import Deferred
from tensordrift.tensors.regions import FileRegion, MemoryRegion, Region, cut_short, whole_file
from tensordrift.tensors.views import View, is_shape, stored

_MAX_BYTES = 2 << 30  # protobuf's own limit
_MESSAGES = (
    ("Pair", "1 key bytes, 2 value bytes"),
    (
        "TensorProto",
        "1 dims int64*, 2 data_type int32, 3 segment bytes*, 4 float_data float*, 5 int32_data int32*, "
        "7 int64_data int64*, 9 raw_data bytes, 10 double_data double*, 11 uint64_data uint64*, "
        "13 external_data Pair*, 14 data_location int32",
    ),
)
_NAMES = (
    "undefined float32 uint8 int8 uint16 int16 int32 int64 string bool float16 float64 uint32 uint64 complex64 "
    "complex128 bfloat16 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz uint4 int4 float4_e2m1fn "
    "float8_e8m0fnu"
)
_DTYPES = dict(enumerate(_NAMES.split()))
_FIELDS = {  # any other dtype has its bits in int32_data
    **dict.fromkeys(("float32", "complex64"), ("float_data", "<f4")),
    **dict.fromkeys(("float64", "complex128"), ("double_data", "<f8")),
    "int64": ("int64_data", "<i8"),
    "uint32": ("uint64_data", "<u4"),
    "uint64": ("uint64_data", "<u8"),
}
# Its sizes, then its type. A graph or a model, which has the same suffix, goes on otherwise.
_START = re.compile(rb"(?:\x08[\x80-\xff]*[\x00-\x7f])*(?:\x10[\x01-\x3f]|[\x08\x10]?[\x80-\xff]*\Z)")


def is_tensor(head: bytes) -> bool:
    """Return whether a file begins as a TensorProto, or as what a cut has left of one."""
    if head[:1] == b"\n" and head[1:2]:  # the sizes are packed, with their length before them
        return head[2 + head[1] :].startswith(b"\x10")
    return bool(_START.match(head))


def open_tensor(path: str) -> View:
    """Return a file's tensor. Values in typed fields are parsed again when measured, so that a plan holds none."""
    view, is_in_place = _parsed(path)
    return view if is_in_place else Deferred(view.dtype, view.shape, path, _open)


def _open(path: str) -> View:
    return _parsed(path)[0]


def _parsed(path: str) -> tuple[View, bool]:
    """Return the tensor, and whether its view reads from a file."""
    file = whole_file(path)
    if file.size > _MAX_BYTES:
        raise UnreadableError(f"{path}: a protobuf file may have 2 GB. Save the tensor as .npy.")
    content = file.read(0, file.size).tobytes()
    try:
        message = protobuf.parse(_MESSAGES, content)
    except ValueError as error:
        raise UnreadableError(f"{path}: the TensorProto is cut short or damaged. Dump or copy it again.") from error
    if message.segment:
        raise UnreadableError(f"{path}: it holds a sequence or a segment. Save each whole tensor to a file of its own.")
    if not message.data_type:
        raise UnreadableError(f"{path}: the TensorProto is cut short: it has no type. Dump or copy it again.")
    dtype, shape = _DTYPES.get(message.data_type, f"number {message.data_type}"), tuple(message.dims)
    is_packed = dtype in decoded.NIBBLES
    if not (is_packed or dtype in dtypes.NAMES):
        raise UnreadableError(f"{path}: elements of type {dtype} cannot be read")
    region = _values(path, message, content, dtype)
    count = math.prod(shape) if is_shape(shape) else 0
    size = -(-count // 2) if is_packed else count * dtypes.itemsize(dtype)
    view = stored(region, "uint8" if is_packed else dtype, (size,) if is_packed and is_shape(shape) else shape)
    if region.size != size:
        raise UnreadableError(f"{path}: the TensorProto is damaged: {region.size:,} bytes are no {dtype} {list(shape)}")
    return decoded.nibbles(view, dtype, shape) if is_packed else view, isinstance(region, FileRegion)


def _values(path: str, message: Any, content: bytes, dtype: str) -> Region:
    if message.data_location:
        return _external(path, {pair.key: os.fsdecode(pair.value) for pair in message.external_data})
    if raw := message.raw_data:
        return FileRegion(path, len(content) - len(raw) if content.endswith(raw) else content.find(raw), len(raw))
    field, code = _FIELDS.get(dtype) or ("int32_data", f"<i{1 if dtype in decoded.NIBBLES else dtypes.itemsize(dtype)}")
    parsed = np.array(getattr(message, field), "<u8" if field == "uint64_data" else None)
    return MemoryRegion(path, parsed.astype(code).tobytes())


def _external(path: str, place: dict[bytes, str]) -> Region:
    """Return the values that lie in another file, which must be beside this one."""
    file = whole_file(inside(os.path.dirname(path), place.get(b"location", "").removeprefix("./")))
    start, size = place.get(b"offset", "0"), place.get(b"length")
    if not all(re.fullmatch("[0-9]{1,18}", number) for number in (start, size or "0")):
        raise UnreadableError(f"{path}: the TensorProto is damaged: its external data has no valid offset and length")
    end = max(file.size, int(start)) if size is None else int(start) + int(size)
    if end > file.size:
        raise cut_short(file.path, file.size, end)
    return FileRegion(file.path, int(start), end - int(start))
