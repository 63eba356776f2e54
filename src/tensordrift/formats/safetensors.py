"""The safetensors format: a length, a JSON header, then the tensors' bytes."""

import json
import math
from collections.abc import Iterator
from typing import Any

from tensordrift.errors import UnreadableError
from tensordrift.files import too_deep
from tensordrift.formats.entries import Entry
from tensordrift.tensors import dtypes
from tensordrift.tensors.decoded import nibbles
from tensordrift.tensors.regions import FileRegion, cut_short, whole_file
from tensordrift.tensors.views import View, is_shape, stored

_MAX_HEADER = 100_000_000  # the format's own limit
DTYPES = {
    **{"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16", "C64": "complex64", "BOOL": "bool"},
    **{"F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2", "F8_E8M0": "float8_e8m0fnu"},
    **{"F8_E4M3FNUZ": "float8_e4m3fnuz", "F8_E5M2FNUZ": "float8_e5m2fnuz"},
    **{f"{sign[0].upper()}{width}": f"{sign}{width}" for sign in ("int", "uint") for width in (8, 16, 32, 64)},
}


def entries(path: str) -> Iterator[Entry]:
    """The tensors of a file. One that lies past a cut is damaged; those before the cut still read."""
    file = whole_file(path)
    header, data = _header(file)
    for key, fields in header.items():
        if key != "__metadata__":
            try:
                yield Entry(key, _view(file, data, key, fields))
            except UnreadableError as error:
                yield Entry(key, damage=str(error))


def writer(path: str) -> str | None:
    """The framework that a file says it is from, such as "pt"."""
    match _header(whole_file(path))[0]:
        case {"__metadata__": {"format": str(name)}}:
            return name
    return None


def _header(file: FileRegion) -> tuple[dict[str, Any], int]:
    length = int.from_bytes(file.read(0, min(file.size, 8)).tobytes(), "little")
    if _MAX_HEADER < length <= file.size - 8:
        raise UnreadableError(f"{file.path}: its header has {length:,} bytes, and may have 100 MB. Split the file.")
    if length > _MAX_HEADER:
        raise UnreadableError(f"{file.path}: not a safetensors file: it does not begin with a header's length")
    if 8 + length > file.size:
        raise cut_short(file.path, file.size, 8 + length)
    try:
        return {**json.loads(file.read(8, length).tobytes())}, 8 + length
    except RecursionError as error:
        raise too_deep(file.path) from error
    except (ValueError, TypeError) as error:
        raise UnreadableError(f"{file.path}: the safetensors header is damaged ({error!s:.120})") from error


def _view(file: FileRegion, data: int, key: str, fields: Any) -> View:
    try:  # a match statement would take a third of the time of a long header
        code, shape, (begin, end) = fields["dtype"], fields["shape"], fields["data_offsets"]
        if code == "F4" and is_shape(shape) and begin >= 0 and 2 * (end - begin) == math.prod(shape):
            return nibbles(stored(file, "uint8", (end - begin,), offset=data + begin), dtypes.FLOAT4, tuple(shape))
        if type(shape) is list and begin >= 0:
            view = stored(file, DTYPES.get(code, code), tuple(shape), offset=data + begin)
            if end - begin == view.nbytes:
                return view
    except (LookupError, TypeError, ValueError):
        pass
    raise UnreadableError(f"{file.path}: the safetensors header is damaged at {key!r}")
