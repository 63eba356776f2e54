"""NumPy's arrays, as .npy files and .npz members hold them, and raw .bin files."""

import io
import os
import warnings
from functools import lru_cache
from typing import Any

import numpy as np

from tensordrift.errors import UnreadableError
from tensordrift.settings import RawFiles
from tensordrift.tensors import dtypes
from tensordrift.tensors.boxes import Shape, row_major_strides
from tensordrift.tensors.regions import Region, cut_short, whole_file
from tensordrift.tensors.transforms import settle
from tensordrift.tensors.views import View, is_shape, stored

_MAGIC = b"\x93NUMPY"
_MAX_HEADER = 10_000  # NumPy's own limit


class PickledError(UnreadableError):
    """An array of objects, which NumPy saves as a pickle."""

    start = 0  # of the pickle, in its region


def open_npy(path: str, declared: RawFiles | None = None) -> View:
    return npy_view(whole_file(path), declared)


def open_raw(path: str, declared: RawFiles | None) -> View:
    if declared is None:
        raise UnreadableError(
            f"{path}: a raw file does not say what it holds. Declare it in --config, "
            'as in raw_files: [{match: "*.bin", dtype: float32, shape: [2, 3]}]'
        )
    region = whole_file(path)
    if not region.size and 0 not in (declared.shape or ()):
        raise UnreadableError(f"{path}: the file is empty. Dump or copy it again.")
    elements, rest = divmod(region.size, dtypes.itemsize(declared.dtype))
    shape = (-1,) if declared.shape is None else declared.shape
    try:
        settled = settle(shape, -1 if rest else elements)
    except ValueError as error:
        raise UnreadableError(
            f"{path}: its {region.size:,} bytes are not {declared.dtype} of shape {list(shape)}. "
            "The file is cut short, or its raw_files entry is wrong."
        ) from error
    return stored(region, declared.dtype, settled, big_endian=declared.byte_order == "big")


def npy_view(region: Region, declared: RawFiles | None = None) -> View:
    start = region.read(0, min(region.size, 256)).tobytes()
    if not _MAGIC.startswith(start[: len(_MAGIC)]):
        raise UnreadableError(f"{region.path}: not a NumPy file: it does not begin as one")
    width = 2 if start[6:7] == b"\x01" else 4
    offset = 8 + width + int.from_bytes(start[8 : 8 + width], "little")
    if offset > region.size:
        raise cut_short(region.path, region.size, offset)
    if (length := offset - 8 - width) > _MAX_HEADER:
        raise UnreadableError(f"{region.path}: its .npy header has {length:,} bytes, and may have {_MAX_HEADER:,}")
    header = start[:offset] if offset <= len(start) else region.read(0, offset).tobytes()
    try:
        shape, fortran, dtype = _parse_header(header)
    except Exception as error:  # NumPy's parser raises many kinds
        raise UnreadableError(f"{region.path}: the .npy header is damaged ({error!s:.120})") from error
    if dtype.kind == "O":
        pickled = PickledError(f"{region.path}: refused: it holds objects, not numbers")
        pickled.start = offset
        raise pickled
    big_endian = dtype.byteorder == ">" or (dtype.kind == "V" and declared is not None and declared.byte_order == "big")
    view = array_view(region, offset, _element_type(region.path, dtype, declared), shape, fortran, big_endian)
    if (end := offset + view.nbytes) + len(_MAGIC) <= region.size and region.read(end, len(_MAGIC)).tobytes() == _MAGIC:
        raise UnreadableError(f"{region.path}: it holds more than one array. Save each to a file of its own.")
    return view


def array_view(region: Region, offset: int, dtype: str, shape: Any, fortran: bool, big_endian: bool) -> View:
    strides = row_major_strides(shape[::-1])[::-1] if fortran and is_shape(shape) else None
    return stored(region, dtype, shape, offset=offset, strides=strides, big_endian=big_endian)


@lru_cache(maxsize=1024)  # a dump has many files of few shapes
def _parse_header(header: bytes) -> tuple[Shape, bool, np.dtype[Any]]:
    # ml_dtypes writes float8_e5m2 as "f1", which NumPy cannot read back.
    file = io.BytesIO(header.replace(b"'<f1'", b"'|V1'"))
    old = np.lib.format.read_magic(file) == (1, 0)
    with warnings.catch_warnings(action="ignore"):
        return np.lib.format.read_array_header_1_0(file) if old else np.lib.format.read_array_header_2_0(file)


def _element_type(path: str, dtype: np.dtype[Any], declared: RawFiles | None) -> str:
    """Untyped items take the declared dtype. So do unsigned ones of its size, in which Paddle keeps bfloat16."""
    fits = declared is not None and dtypes.itemsize(declared.dtype) == dtype.itemsize
    if (
        declared
        and fits
        and dtype.names is None
        and (dtype.kind == "V" or (dtype.kind == "u" and declared.dtype == "bfloat16"))
    ):
        return declared.dtype
    if dtype.kind == "V" and dtype.names is None and dtype.itemsize <= 2:
        likely = "bfloat16" if dtype.itemsize == 2 else "float8_e4m3fn"
        raise UnreadableError(
            f"{path}: the header gives {dtype.itemsize}-byte items but no type. If they are {likely}, "
            f'declare it in --config: raw_files: [{{match: "*{os.path.splitext(path)[1]}", dtype: {likely}}}]'
        )
    if dtype.kind not in "biufc":
        raise UnreadableError(f"{path}: refused: it holds {dtype} items, not numbers")
    return dtype.name
