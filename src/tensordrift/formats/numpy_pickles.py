"""Stand-ins for the NumPy arrays and scalars inside a pickle."""

import math
from functools import lru_cache
from typing import Any

import numpy as np

from tensordrift.errors import UnreadableError
from tensordrift.formats.npy import array_view
from tensordrift.formats.pickle_blobs import Blob, TextRegion
from tensordrift.formats.pickles import StandIns
from tensordrift.tensors.regions import FileRegion, MemoryRegion, Region
from tensordrift.tensors.views import View, is_shape


class _PickledDType:
    def __init__(self, code: Any, *_flags: Any) -> None:
        self.code, self.order = code, "<"

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.order = state[1]


class PickledArray:
    def __init__(self, content: Any = b"", dtype: Any = None, shape: Any = (), order: Any = "C") -> None:
        self.content, self.dtype, self.shape, self.fortran = content, dtype, shape, order == "F"

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.shape, self.dtype, self.fortran, self.content = state[-4:]

    def view(self, path: str, *, uint16: str = "uint16") -> View:
        """`uint16` is the dtype that items of that type stand for."""
        code = getattr(self.dtype, "code", None)
        if not (isinstance(self.content, bytes | bytearray | Blob) and isinstance(code, str) and code[:1] in "biufc"):
            raise UnreadableError(f"{path}: holds a NumPy array that is not of plain numbers")
        try:
            dtype, width, big_endian = _described(f"{self.dtype.order}{code}")
        except (TypeError, ValueError) as error:
            raise UnreadableError(f"{path}: holds a NumPy array of the unknown type {code!r:.40}") from error
        region = self._region(path, width)
        return array_view(region, 0, uint16 if dtype == "uint16" else dtype, self.shape, bool(self.fortran), big_endian)

    def _region(self, path: str, width: int) -> Region:
        if not isinstance(self.content, Blob):
            return MemoryRegion(path, bytes(self.content))
        region = FileRegion(path, self.content.start, self.content.size)
        if self.content.as_text and is_shape(self.shape):
            return TextRegion(region, math.prod(self.shape) * width)
        return region


class PickledScalar(PickledArray):
    """Such as a numpy.float64."""

    def __init__(self, dtype: Any, content: Any) -> None:
        super().__init__(content, dtype)


def unboxed(value: Any) -> Any:
    """Return the items of an array of objects, or the only one if it has no axes. Any other value stays as it is."""
    if type(value) is not PickledArray or type(value.content) is not list:
        return value
    return value.content[0] if value.shape == () and len(value.content) == 1 else value.content


@lru_cache(maxsize=64)
def _described(code: str) -> tuple[str, int, bool]:
    """A dtype's name and width, and whether it is big-endian. NumPy is slow to give the name."""
    dtype = np.dtype(code)
    return dtype.name, dtype.itemsize, dtype.byteorder == ">"


STAND_INS: StandIns = {
    "numpy.dtype": _PickledDType,
    **{
        f"numpy.{core}.{name}": stand_in
        for core in ("core", "_core")
        for name, stand_in in {
            "multiarray._reconstruct": lambda *_: PickledArray(),
            "multiarray.scalar": PickledScalar,
            "numeric._frombuffer": PickledArray,
        }.items()
    },
}
