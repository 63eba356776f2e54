"""The GGUF format of llama.cpp: settings, a list of tensors, then their bytes. The `gguf` package decodes the blocks.

Its own reader is not used: it takes seconds and hundreds of MB for a vocabulary, and gives nothing of a cut file.
"""

import math
import os
import struct
from dataclasses import dataclass
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from tensordrift.errors import InputError, UnreadableError
from tensordrift.files import open_binary
from tensordrift.tensors.boxes import Box, Shape, extent
from tensordrift.tensors.quantised import on_grid
from tensordrift.tensors.regions import FileRegion, cut_short, whole_file
from tensordrift.tensors.transforms import Derived
from tensordrift.tensors.views import MAX_AXES, Array, View, stored

MAGIC = b"GGUF"
IMATRIX = "+imatrix"  # ends the dtype of a tensor whose scales an importance matrix chose
Setting = bool | int | float | str

_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_TEXT, _LIST = 8, 9
_PLAIN = {"BF16": "bfloat16", **{f"F{n}": f"float{n}" for n in (16, 32, 64)}}
_PLAIN |= {f"I{n}": f"int{n}" for n in (8, 16, 32, 64)}
# The codes of each type, and the number of elements that share a scale.
_GRIDS = {
    **{"Q8_0": ("int8", 32), "Q5_0": ("int5", 32), "Q4_0": ("int4", 32), "Q5_1": ("uint5", 32), "Q4_1": ("uint4", 32)},
    **{"Q6_K": ("int6", 16), "Q5_K": ("uint5", 32), "Q4_K": ("uint4", 32), "Q3_K": ("int3", 16), "Q2_K": ("uint2", 16)},
}
# Code books, whose error as a whole is no larger than that of such a grid.
_GRIDS |= {"IQ4_NL": ("int4", 32), "IQ4_XS": ("int4", 32), "IQ3_S": ("int3", 32), "IQ3_XXS": ("int3", 32)}
# The blocks in 256 elements, and the codes that their scales are rounded to.
_RUNS = {"Q6_K": (16, 127), "Q5_K": (8, 63), "Q4_K": (8, 63), "Q3_K": (16, 31), "Q2_K": (16, 15)}


class Listed(NamedTuple):
    """A tensor of the file. It has a view, or else damage."""

    name: str
    dtype: str | None  # of a quantised one, its type, such as "q4_k"; its view reads as float32
    shape: Shape
    view: View | None = None
    damage: str | None = None


@dataclass(frozen=True)
class _Blocks(Derived):
    """Its source has the bytes of each row's blocks."""

    code: int

    def read(self, box: Box) -> Array:
        if 0 in extent(box):
            return np.empty(extent(box), np.float32)
        gguf, wanted = package(), box[-1]
        elements, size = gguf.GGML_QUANT_SIZES[self.code]
        first, stop = wanted.start // elements, -(-wanted.stop // elements)
        packed = self.source.read((*box[:-1], slice(first * size, stop * size)))
        with np.errstate(all="ignore"):  # a damaged scale gives NaN, which the metrics count
            values: Array = gguf.dequantize(packed.reshape(1, -1), gguf.GGMLQuantizationType(self.code))
        return values.reshape(*packed.shape[:-1], -1)[..., wanted.start % elements :][..., : extent(box)[-1]]


def package() -> Any:
    """Return the module `gguf`, which is an extra."""
    try:
        import gguf
    except ImportError as error:
        raise InputError("GGUF files need gguf. In tensordrift's folder, run: pip install '.[gguf]'") from error
    return gguf


def read(path: str) -> tuple[dict[str, Setting], list[Listed]]:
    """Return a file's settings, less its lists, and its tensors. Those before a cut still read."""
    region = whole_file(path)
    with open_binary(path) as file:
        header = _Header(file, region)
        if file.read(4) != MAGIC:
            raise UnreadableError(f"{path}: it does not begin as a GGUF file does. Convert or copy it again.")
        if header.number("I") not in (2, 3):
            raise UnreadableError(f"{path}: only GGUF 2 and 3 in little-endian order are read. Convert it again.")
        tensor_count, setting_count = header.count(), header.count()
        found = ((header.text(), header.value(header.number("I"))) for _ in range(setting_count))
        settings = {name: value for name, value in found if value is not None}
        places = [(header.text(), header.shape(), header.number("I"), header.number("Q")) for _ in range(tensor_count)]
        alignment = settings.get("general.alignment", 32)
        if type(alignment) is not int or alignment < 1:
            raise header.damaged(f"the alignment is {alignment!r:.40}")
        data = file.tell() + -file.tell() % alignment
    return settings, [_listed(region, name, shape, code, data + offset) for name, shape, code, offset in places]


def _listed(region: FileRegion, name: str, shape: Shape, code: int, offset: int) -> Listed:
    gguf, kind = package(), f"{code}"
    try:
        kind = gguf.GGMLQuantizationType(code).name
        elements, size = gguf.GGML_QUANT_SIZES[code]
        if offset + math.prod(shape) // elements * size > region.size:  # one cause for all that are lost
            raise UnreadableError(f"{region.path}: the file is cut short at {region.size:,} bytes. Copy it again.")
        if kind in _PLAIN:
            return Listed(name, _PLAIN[kind], shape, stored(region, _PLAIN[kind], shape, offset=offset))
        gguf.dequantize(np.zeros(size, np.uint8), gguf.GGMLQuantizationType(code))  # not every type has a decoder
        if not shape or shape[-1] % elements:
            raise UnreadableError(f"{region.path}: the rows of {name!r} do not hold whole blocks of {kind}")
        packed = stored(region, "uint8", (*shape[:-1], shape[-1] // elements * size), offset=offset)
    except UnreadableError as error:
        return Listed(name, None, shape, damage=str(error))
    except (ValueError, NotImplementedError):
        cause = f"{region.path}: the gguf package cannot decode tensors of type {kind}. Try: pip install -U gguf"
        return Listed(name, None, shape, damage=cause)
    view: View = _Blocks("float32", shape, packed, code)
    if kind in _GRIDS:
        view = on_grid(view, _GRIDS[kind][0], (*[1] * (len(shape) - 1), _GRIDS[kind][1]), _RUNS.get(kind))
    return Listed(name, kind.lower(), shape, view)


class _Header:
    """Reads one item after another. No count or length is trusted further than the file goes."""

    def __init__(self, file: BinaryIO, region: FileRegion) -> None:
        self._file, self._region = file, region

    def number(self, form: str) -> Any:
        return struct.unpack(f"<{form}", self._file.read(self._fitting(struct.calcsize(form))))[0]

    def count(self) -> int:
        return self._fitting(self.number("Q"))

    def text(self) -> str:
        return self._file.read(self.count()).decode(errors="replace")

    def shape(self) -> Shape:
        if (axes := self.number("I")) > MAX_AXES:
            raise self.damaged(f"a tensor has {axes:,} axes")
        return tuple([self.number("Q") for _ in range(axes)][::-1])  # ggml lists the innermost axis first

    def value(self, kind: int) -> Setting | None:
        """Return a setting; or None for a list, which is passed over."""
        if kind != _LIST:
            return self.text() if kind == _TEXT else self.number(self._form(kind))
        kind, count = self.number("I"), self.count()
        if kind == _TEXT:
            for _ in range(count):
                self._file.seek(self.count(), os.SEEK_CUR)
        else:
            self._file.seek(self._fitting(count * struct.calcsize(self._form(kind))), os.SEEK_CUR)
        return None

    def damaged(self, cause: str) -> UnreadableError:
        return UnreadableError(f"{self._region.path}: the GGUF header is damaged: {cause}. Convert or copy it again.")

    def _form(self, kind: int) -> str:
        if kind not in _NUMBERS:
            raise self.damaged(f"a setting has the type {kind}")
        return _NUMBERS[kind]

    def _fitting(self, size: int) -> int:
        if (needed := self._file.tell() + size) > self._region.size:
            raise cut_short(self._region.path, self._region.size, needed)
        return size
