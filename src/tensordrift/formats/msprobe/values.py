"""The values inside a record, flattened to one tensor a leaf."""

import json
from functools import lru_cache, partial
from typing import Any

from tensordrift import storage
from tensordrift.errors import UnreadableError
from tensordrift.files import inside
from tensordrift.formats import folders, npy, torch_single
from tensordrift.formats.msprobe.meshes import recorded_cuts
from tensordrift.formats.records import Checksum, Statistics, Tensor
from tensordrift.settings import RawFiles
from tensordrift.tensors import dtypes
from tensordrift.tensors.boxes import Shape
from tensordrift.tensors.deferred import Deferred
from tensordrift.tensors.regions import MemoryRegion
from tensordrift.tensors.views import View, is_shape, oversized, stored
from tensordrift.vocabulary import Role

DATA_FOLDER = "dump_tensor_data"
# These say where and in what precision a run computes, which is meant to differ between the two sides.
_SET_UP = {"torch.dtype", "mindspore.dtype", "torch.device", "torch.memory_format"}
_WITH_STATISTICS = {"float32", "float16", "bfloat16", "int8", "uint8", "int16", "int32", "int64"}


class Leaves:
    """Turns the leaves of one JSON file into tensors."""

    def __init__(self, folder: str, header: dict[str, Any]) -> None:
        self.folder = folder
        self._data = f"{folder}/{DATA_FOLDER}"
        self._has_files = header.get("task") == "tensor"
        self._from_mindspore = header.get("framework") == "mindspore"
        self._unsaved: list[str] = []

    def notes(self) -> list[str]:
        if not self._unsaved:
            return []
        more = f" and {len(self._unsaved) - 1:,} more" if len(self._unsaved) > 1 else ""
        return [
            f"Not compared: {self._unsaved[0]}{more}. msprobe records neither the values nor the statistics of a "
            "tensor in the FRACTAL_NZ layout."
        ]

    def collect(self, value: Any, op: str, slot: str, role: Role, into: list[Tensor]) -> None:
        kind = type(value)
        if kind is dict and type(value.get("type")) is str:
            into.append(self._leaf(value, f"{op}.{slot}" if slot else op, slot, role))
        elif kind is dict and type(value.get("class_type")) is str:  # a point-to-point op stands for its tensor
            self.collect(value.get("tensor"), op, slot, role, into)
        elif kind is dict or kind is list:
            for key, child in value.items() if kind is dict else enumerate(value):
                inner = f"{slot}.{key}" if slot else str(key)
                if type(child) is dict and type(child.get("type")) is str:  # most are, and a call less counts
                    into.append(self._leaf(child, f"{op}.{inner}", inner, role))
                else:
                    self.collect(child, op, inner, role, into)
        else:
            scalar = None if value is None else str(value)
            into.append(Tensor(f"{op}.{slot}" if slot else op, slot, role, scalar=scalar))

    def _leaf(self, leaf: dict[str, Any], name: str, slot: str, role: Role) -> Tensor:
        if "dtype" not in leaf or "shape" not in leaf:
            return _argument(leaf, name, slot, role)
        try:
            dtype, shape = _described(leaf["dtype"], *leaf["shape"]) if type(leaf["shape"]) is list else ("", None)
        except TypeError:  # a list or an object, where a name or a size should be
            shape = None
        if shape is None:
            cause = oversized(leaf["shape"]) or f"the shape or dtype of {name} is damaged"
            return Tensor(name, slot, role, damage=f"{self.folder}: {cause}")
        view, file = None, leaf.get("data_name")
        if file is not None or self._has_files:
            try:
                view = self._view(file, dtype, shape)
            except UnreadableError as error:
                return Tensor(name, slot, role, dtype, shape, damage=str(error))
            if type(view) is Deferred:
                name = str(file).rpartition(".")[0]
                if leaf.get("Max") is None and self._is_unsaved(leaf, view):
                    self._unsaved.append(name)
                    return Tensor(name, slot, role, dtype, shape)
        try:
            statistics = _statistics(leaf, shape)
        except ValueError:
            if view is None:
                damage = f"{self.folder}: a statistic of {name} is not a number. Dump or copy it again."
                return Tensor(name, slot, role, dtype, shape, damage=damage)
            statistics = None  # its values are what counts
        checksum = self._checksum(leaf, dtype) if "md5" in leaf else None
        cuts = recorded_cuts(leaf, folders.position(self.folder)[1]) if "placements" in leaf else None
        return Tensor(name, slot, role, dtype, shape, view, statistics, checksum, cuts=cuts)

    def _is_unsaved(self, leaf: dict[str, Any], view: Deferred) -> bool:
        """Return whether msprobe named the file without writing it. It then gives no statistics either.

        Nor does it for the narrowest floats, or with `async_dump` for complex numbers: there a missing file is lost.
        """
        is_blank = all(leaf.get(key, 0) is None for key in ("Max", "Min")) or leaf.get("md5", 0) is None
        has_statistics = view.dtype in _WITH_STATISTICS and 0 not in view.shape and not self._from_mindspore
        return is_blank and has_statistics and not storage.exists(view.path)

    def _view(self, file: Any, dtype: str, shape: Shape) -> View | None:
        if file is None or file == "-1":
            empty = self._has_files and 0 in shape and dtype in dtypes.NAMES
            return stored(MemoryRegion(self.folder, b""), dtype, shape) if empty else None
        path = inside(self._data, file)
        if not path.endswith(".npy"):
            return Deferred(dtype, shape, path, torch_single.open_tensor)
        return Deferred(dtype, shape, path, partial(_open_npy, dtype=dtype))

    def _checksum(self, leaf: dict[str, Any], dtype: str) -> Checksum | None:
        """The key is called md5, but holds a CRC-32 or an XOR of the bytes. MindSpore widens bfloat16 first."""
        digest = leaf.get("md5")
        if type(digest) is not str or not digest:
            return None
        summed = "float32" if self._from_mindspore and dtype == "bfloat16" else dtype
        return Checksum(digest, f"{'xor' if digest.startswith('0x') else 'crc32'} of {dtype} as {summed}")


@lru_cache(maxsize=4096, typed=True)  # many tensors have few shapes
def _described(dtype: object, *shape: int) -> tuple[str, Shape | None]:
    return dtypes.canonical(str(dtype)), shape if is_shape(shape) else None


def _open_npy(path: str, dtype: str) -> View:
    return npy.open_npy(path, RawFiles(dtype=dtype) if dtype in dtypes.NAMES else None)


def _argument(leaf: dict[str, Any], name: str, slot: str, role: Role) -> Tensor:
    kind = leaf["type"]
    value = leaf.get("value", leaf.get("group_ranks", leaf.get("format")))
    if value is None and ("dtype" in leaf or "shape" in leaf or "data_name" in leaf):
        return Tensor(name, slot, role, damage=f"the record of {name} lacks its shape or dtype")
    if value is None:
        return Tensor(name, slot, role, kind, skip=f"the dump gives no value for this {kind}")
    text = json.dumps(value) if type(value) is list else str(value)
    is_set_up = kind in _SET_UP or slot == "input.device"
    return Tensor(name, slot, role, kind, scalar=text, skip="a dtype, device or layout" if is_set_up else None)


def _statistics(leaf: dict[str, Any], shape: Shape) -> Statistics | None:
    low, high, mean, norm = leaf.get("Min"), leaf.get("Max"), leaf.get("Mean"), leaf.get("Norm")
    if not type(low) is type(high) is type(mean) is type(norm) is float:
        low, high, mean, norm = map(_number, (low, high, mean, norm))
        if low is None and high is None and mean is None and norm is None:
            return None
    # The norm of a 0-d tensor keeps the value's sign.
    return Statistics(low, high, mean, abs(norm) if norm and not shape else norm)


def _number(value: Any) -> float | None:
    """A tool that keeps to strict JSON writes NaN and Infinity as text."""
    if value is None:
        return None
    try:
        return float(value)
    except (TypeError, OverflowError) as error:
        raise ValueError from error
