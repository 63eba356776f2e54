"""Stand-ins for the NumPy arrays and scalars inside a pickle."""

from typing import Any

import numpy as np

from tensordrift.errors import UnreadableError
from tensordrift.formats.npy import array_view
from tensordrift.formats.pickles import StandIns
from tensordrift.tensors.regions import MemoryRegion
from tensordrift.tensors.views import View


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

    def view(self, path: str) -> View:
        code = getattr(self.dtype, "code", None)
        if not (isinstance(self.content, bytes | bytearray) and isinstance(code, str) and code[:1] in "biufc"):
            raise UnreadableError(f"{path}: holds a NumPy array that is not of plain numbers")
        try:
            dtype = np.dtype(f"{self.dtype.order}{code}")
        except (TypeError, ValueError) as error:
            raise UnreadableError(f"{path}: holds a NumPy array of the unknown type {code!r:.40}") from error
        region = MemoryRegion(path, bytes(self.content))
        return array_view(region, 0, dtype.name, self.shape, bool(self.fortran), dtype.byteorder == ">")


STAND_INS: StandIns = {
    "numpy.dtype": _PickledDType,
    **{
        f"numpy.{core}.{name}": stand_in
        for core in ("core", "_core")
        for name, stand_in in {
            "multiarray._reconstruct": lambda *_: PickledArray(),
            "multiarray.scalar": lambda dtype, content: PickledArray(content, dtype),
            "numeric._frombuffer": PickledArray,
        }.items()
    },
}
