"""One .bin file: lines of `key=value` up to `$End=1`, then the tensor's bytes, or the name of a file that has them."""

import math
from contextlib import suppress
from typing import NamedTuple

from tensordrift.errors import UnreadableError
from tensordrift.files import RandomAccess
from tensordrift.tensors import decoded, dtypes, layouts
from tensordrift.tensors.boxes import Shape
from tensordrift.tensors.regions import FileRegion, cut_short
from tensordrift.tensors.views import View, is_shape, refuse_oversized, stored

_DTYPES = {
    **{0: "float32", 1: "float16", 2: "int8", 3: "int32", 4: "uint8", 6: "int16", 7: "uint16", 8: "uint32"},
    **{9: "int64", 10: "uint64", 11: "float64", 12: "bool", 13: "string", 16: "complex64", 17: "complex128"},
    **{27: "bfloat16", 29: "int4", 30: "uint1", 33: "complex32", 34: dtypes.HIFLOAT8, 35: "float8_e5m2"},
    **{36: "float8_e4m3fn", 37: "float8_e8m0fnu", 38: "float6_e3m2", 39: "float6_e2m3", 40: "float4_e2m1"},
    41: "float4_e1m2",
}
_PACKED = {"int4": 2, "uint1": 8}  # elements a byte
_FRACTAL_NZ = {29: None, 50: 16, 51: 32}  # with the C0 that the code fixes
_FIRST, _LAST = b"$Version=", b"$End=1"
_MAX_HEADER = 4096


class TensorFile(NamedTuple):
    dtype: str
    shape: Shape
    layout: int
    content: FileRegion
    pointer: str | None  # the file that holds the same tensor, as <op id>_<its name>
    is_blank: bool  # its header says that no bytes were saved, as of an optional input that was not given


def read_file(path: str) -> TensorFile:
    with RandomAccess(path) as file:
        head, size = file.read(0, _MAX_HEADER), file.size
    if not head.startswith(_FIRST[: len(head)]):
        raise UnreadableError(f"{path}: not an ATB tensor: it does not begin with {_FIRST.decode()}")
    header, end, _ = head.partition(b"\n" + _LAST + b"\n")
    if not end:
        cause = "the file is cut short" if size < _MAX_HEADER else f"a header may have {_MAX_HEADER:,} bytes"
        raise UnreadableError(f"{path}: {cause}: it has no line {_LAST.decode()}. Dump or copy it again.")
    fields = {key: text for key, _, text in (line.partition("=") for line in header.decode("latin-1").split("\n"))}
    start = len(header) + len(end)
    try:
        code, layout = int(fields["dtype"]), int(fields["format"])
        shape = tuple(int(length) for length in fields["dims"].split(",")) if fields["dims"] else ()
        offset, length = map(int, fields.get("$Object.data", f"0,{size - start}").split(","))
        refuse_oversized(shape, path)
        if not is_shape(shape) or min(offset, length) < 0:
            raise ValueError("a size is out of range")
    except (KeyError, ValueError) as error:
        raise UnreadableError(f"{path}: the header is damaged ({error!r:.80})") from error
    if start + offset + length > size and "data" not in fields:
        raise cut_short(path, size, start + offset + length)
    content = FileRegion(path, start + offset, length)
    is_blank = not length and 0 not in shape and ("$Object.data" in fields or fields.get("$Object.Count") == "0")
    return TensorFile(_DTYPES.get(code, f"number {code}"), shape, layout, content, fields.get("data"), is_blank)


def view_of(file: TensorFile) -> View:
    """Packed integers are compared as their bytes."""
    if file.dtype in _PACKED:
        return stored(file.content, "uint8", (-(-math.prod(file.shape) // _PACKED[file.dtype]),))
    if file.layout in _FRACTAL_NZ:
        with suppress(ValueError, UnreadableError):
            return _from_fractals(file)
    return _elements(file, file.shape)


def _elements(file: TensorFile, shape: Shape) -> View:
    if file.dtype == dtypes.HIFLOAT8:
        return decoded.hifloat8(stored(file.content, "uint8", shape))
    return stored(file.content, file.dtype, shape)


def _from_fractals(file: TensorFile) -> View:
    """ATB gives the dims of such a tensor as [batch, K1, M, K0], or as those of the matrices themselves."""
    k0 = _FRACTAL_NZ[file.layout] or 32 // min(dtypes.itemsize(file.dtype), 2)
    logical = file.shape
    if len(logical) == 4 and logical[3] == k0:
        batch, k1, m, _ = logical
        fractals, logical = _elements(file, (batch, k1, 1, m, k0)), (batch, m, k1 * k0)
    else:
        *outer, m, k = logical
        fractals = _elements(file, (*outer, -(-k // k0), -(-m // 16), 16, k0))
    return layouts.unpack(layouts.Laid(fractals, "FRACTAL_NZ", logical)).view
