"""Writing one tensor as a file: a header, then its elements in row-major order, a chunk at a time."""

import io
import json
import math
import os
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tensordrift.formats import safetensors
from tensordrift.tensors import dtypes
from tensordrift.tensors.boxes import Chunks
from tensordrift.tensors.views import View

FORMATS = ("npy", "bin", "safetensors")


class Encoding(NamedTuple):
    header: bytes
    dtype: str  # as written


def encoding(form: str, view: View, name: str) -> Encoding:
    """A float that the format lacks is widened to float32, which holds it exactly. Raises ValueError for any other."""
    dtype = dtypes.to_numpy(view.dtype)
    if form == "bin":
        return Encoding(b"", dtype.name)
    if form == "npy":
        dtype = dtype if dtype.type.__module__ == "numpy" else np.dtype(np.float32)
        header = io.BytesIO()
        np.lib.format.write_array_header_1_0(header, {"descr": dtype.str, "fortran_order": False, "shape": view.shape})
        return Encoding(header.getvalue(), dtype.name)
    codes = {dtype: code for code, dtype in safetensors.DTYPES.items()}
    if dtype.name not in codes:
        raise ValueError(f"safetensors has no {dtype.name}. Use --to npy")
    span = [0, math.prod(view.shape) * dtype.itemsize]
    text = json.dumps({name: {"dtype": codes[dtype.name], "shape": view.shape, "data_offsets": span}}).encode()
    text += b" " * (-len(text) % 8)
    return Encoding(len(text).to_bytes(8, "little") + text, dtype.name)


def write_chunks(path: Path, view: View, encoded: Encoding, which: range) -> None:
    """Each chunk goes to its own place, so several processes may fill one file."""
    chunks, dtype = Chunks.of(view.shape), dtypes.to_numpy(encoded.dtype)
    with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
        if 0 in which:
            file.write(encoded.header)
        for box, start in map(chunks.box, which):
            file.seek(len(encoded.header) + start * dtype.itemsize)
            file.write(np.ascontiguousarray(view.read(box), dtype).reshape(-1).view(np.uint8).data)
