"""Files written by torch.save, in the ZIP form and the older one, read without torch."""

import io
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, BinaryIO

from tensordrift.errors import UnreadableError
from tensordrift.files import open_binary, size_of
from tensordrift.formats import archives, numpy_pickles
from tensordrift.formats.entries import Entry
from tensordrift.formats.numpy_pickles import PickledArray, PickledScalar
from tensordrift.formats.pickles import Inert, Refused, Sealed, StandIns, leaves, unpickle
from tensordrift.tensors import dtypes
from tensordrift.tensors.decoded import nibbles
from tensordrift.tensors.regions import FileRegion, MemoryRegion, Region, cut_short
from tensordrift.tensors.views import View, stored

LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_STORAGES = {
    **{"Double": "float64", "Float": "float32", "Half": "float16", "BFloat16": "bfloat16", "Bool": "bool"},
    **{"Long": "int64", "Int": "int32", "Short": "int16", "Char": "int8", "Byte": "uint8"},
    **{"ComplexFloat": "complex64", "ComplexDouble": "complex128"},
}
_FLOAT4_PAIRS = "float4_e2m1fn_x2"  # an element is a byte, with two values along the last axis
_DTENSORS = ("torch.distributed.tensor.DTensor", "torch.distributed._tensor.api.DTensor")  # from and before 2.5


@dataclass(frozen=True)
class DTypeTag(Sealed):
    name: str


@dataclass(frozen=True)
class _Storage(Sealed):
    key: str
    dtype: str


@dataclass(frozen=True)
class _PickledTensor(Sealed):
    key: str
    dtype: str
    offset: Any
    shape: tuple[Any, ...]
    strides: tuple[Any, ...]


@dataclass(frozen=True)
class Saved:
    """What a file holds: the pickled object, and where the storages of its tensors lie."""

    path: str
    root: Any
    storages: dict[str, Region]
    big_endian: bool

    def entries(self, *, numpy_scalars: bool = True) -> Iterator[Entry]:
        for key, value in leaves(self.root, self.path, unbox=numpy_pickles.unboxed):
            try:
                if numpy_scalars or not isinstance(value, PickledScalar):
                    yield self._entry(key, value)
            except UnreadableError as error:
                yield Entry(key, damage=str(error))

    def values(self) -> Iterator[Entry]:
        """Yield all that it holds, also inside objects. Bytes are a tensor, and a NumPy scalar is a number."""
        for key, value in leaves(self.root, self.path, into_inert=True, unbox=numpy_pickles.unboxed):
            if isinstance(value, PickledScalar):
                yield Entry(key, scalar=value.view(self.path).read_all().item())
            elif isinstance(value, bytes | bytearray):
                yield Entry(key, stored(MemoryRegion(self.path, bytes(value)), "uint8", (len(value),)))
            elif isinstance(value, DTypeTag | type):
                yield Entry(key, scalar=str(getattr(value, "origin", None) or getattr(value, "name", None)))
            elif not isinstance(value, Inert):
                yield self._entry(key, value)

    def _entry(self, key: str, value: Any) -> Entry:
        if isinstance(value, _PickledTensor | PickledArray | Refused):
            return Entry(key, view=self._view(value))
        if value is None or isinstance(value, bool | int | float | str):
            return Entry(key, scalar=value)
        return foreign_entry(key, value, self.path)

    def _view(self, value: _PickledTensor | PickledArray | Refused) -> View:
        if isinstance(value, Refused):
            raise UnreadableError(f"{self.path}: refused: {value.reason}")
        if isinstance(value, PickledArray):
            return value.view(self.path)
        if value.key not in self.storages or type(value.offset) is not int:
            raise UnreadableError(f"{self.path}: the file is damaged: a tensor's storage is not in it")
        dtype = "uint8" if value.dtype == _FLOAT4_PAIRS else value.dtype
        region, offset = self.storages[value.key], value.offset * dtypes.itemsize(dtype)
        view = stored(region, dtype, value.shape, offset=offset, strides=value.strides, big_endian=self.big_endian)
        if value.dtype == _FLOAT4_PAIRS:
            return nibbles(view, dtypes.FLOAT4, (*view.shape[:-1], 2 * math.prod(view.shape[-1:])))
        return view


def foreign_entry(key: str, value: Any, path: str) -> Entry:
    """An object that is no tensor is left out. If it hides one, that must not go unseen."""
    origin = getattr(value, "origin", type(value).__name__)
    inner = (held for _, held in leaves(value, path, into_inert=True) if not isinstance(held, PickledScalar))
    if any(isinstance(held, _PickledTensor | _Storage | PickledArray | Refused) for held in inner):
        raise UnreadableError(
            f"{path}: refused: its values are inside a {origin}, and a file's code is never run. "
            "Save plain tensors, or a dict of them."
        )
    return Entry(key, skip=f"a {origin} is not a tensor")


def load(path: str, *, checked: bool = False) -> Saved:
    with open_binary(path) as file:
        magic = file.read(len(archives.MAGIC))
        file.seek(0)
        if archives.MAGIC.startswith(magic):
            return load_archive(archives.Archive(file, path, checked=checked), path)
        return _load_legacy(file, path)


def load_archive(archive: archives.Archive, path: str) -> Saved:
    top = next((name.removesuffix("data.pkl") for name in archive.names if name.endswith("/data.pkl")), None)
    if top is None:
        raise UnreadableError(f"{path}: it is a ZIP archive, but torch.save did not write it: it has no data.pkl")
    keys: dict[str, str] = {}
    root = unpickle(io.BytesIO(archive.read(f"{top}data.pkl")), path, STAND_INS, _storage_loader(keys))
    big_endian = f"{top}byteorder" in archive.names and archive.read(f"{top}byteorder") == b"big"
    return Saved(path, root, {key: archive.region(f"{top}data/{key}") for key in keys}, big_endian)


def _load_legacy(file: BinaryIO, path: str) -> Saved:
    """Five pickles, then each storage as an element count and its bytes."""
    if file.read(1) != b"\x80" or file.seek(0) or unpickle(file, path, {}) != LEGACY_MAGIC:
        raise UnreadableError(f"{path}: torch.save did not write this file")
    types: dict[str, str] = {}
    *_, root, keys = (unpickle(file, path, STAND_INS, _storage_loader(types)) for _ in range(4))
    if not isinstance(keys, list) or not all(isinstance(key, str) and key in types for key in keys):
        raise UnreadableError(f"{path}: the file is damaged: its list of storages cannot be read")
    storages: dict[str, Region] = {}
    end = size_of(file)
    for key in keys:
        start = file.tell() + 8
        size = int.from_bytes(file.read(8), "little") * dtypes.itemsize(types[key])
        if start + size > end:
            raise cut_short(path, end, start + size)
        storages[key] = FileRegion(path, start, size)
        file.seek(start + size)
    return Saved(path, root, storages, big_endian=False)


def _storage_loader(seen: dict[str, str]) -> Callable[[Any], Any]:
    def load_storage(identity: tuple[Any, ...]) -> Any:
        if identity[0] == "module":  # the old format saves a module's class with its source
            return identity[1]
        tag, key = identity[1], str(identity[2])
        if not isinstance(tag, DTypeTag):
            return _refuse(tag)
        seen[key] = tag.name
        return _Storage(key, tag.name)

    return load_storage


def _tensor(storage: Any, offset: Any, shape: Any, strides: Any, dtype: Any = None, flags: Any = None) -> Any:
    if not isinstance(storage, _Storage):
        return _refuse(storage)
    if dtype is not None and not isinstance(dtype, DTypeTag):
        return _refuse(dtype)
    if isinstance(flags, dict) and (flags.get("conj") or flags.get("neg")):
        return Refused("the tensor is a conjugated or negated view. Call resolve_conj() and resolve_neg() first.")
    return _PickledTensor(storage.key, dtype.name if dtype else storage.dtype, offset, tuple(shape), tuple(strides))


def _tensor_v2(storage: Any, offset: Any, shape: Any, strides: Any, _grad: Any, _hooks: Any, flags: Any = None) -> Any:
    return _tensor(storage, offset, shape, strides, None, flags)


def _tensor_v3(storage: Any, offset: Any, shape: Any, strides: Any, _grad: Any, _hooks: Any, *rest: Any) -> Any:
    return _tensor(storage, offset, shape, strides, *rest)


def _refuse(unknown: Any) -> Refused:
    if isinstance(unknown, Refused):
        return unknown
    return Refused(f"the tensor needs {getattr(unknown, 'origin', 'an object')}, which is not known here")


def _subclass(rebuild: Any, kind: Any, arguments: tuple[Any, ...], state: Any) -> Any:
    """A tensor subclass is read as the tensor beneath it. `rebuild` is a stand-in or inert, like all in a pickle."""
    tensor = _local_tensor(state) if getattr(kind, "origin", None) in _DTENSORS else rebuild(*arguments)
    return tensor if isinstance(tensor, _PickledTensor) else _refuse(tensor)


def _local_tensor(state: Any) -> Any:
    """Return the part of a DTensor that the saving rank held, unless it is only one term of a sum."""
    slots = state[-1] if isinstance(state, tuple) else state
    held = leaves(slots["_spec"], "a DTensor's placements", into_inert=True)
    if any(isinstance(value, Inert) and value.origin.endswith("Partial") for _, value in held):
        return Refused("the DTensor is Partial: this rank holds one term of its sum. Save its full_tensor().")
    return slots["_local_tensor"]


STAND_INS: StandIns = {
    **numpy_pickles.STAND_INS,
    **{f"torch.{name}": DTypeTag(name) for name in dtypes.NAMES},
    **{f"torch.{kind}Storage": DTypeTag(name) for kind, name in _STORAGES.items()},
    f"torch.{_FLOAT4_PAIRS}": DTypeTag(_FLOAT4_PAIRS),
    "torch.storage.UntypedStorage": DTypeTag("uint8"),
    "torch.Size": tuple,
    "torch._utils._rebuild_tensor": _tensor,
    "torch._utils._rebuild_tensor_v2": _tensor_v2,
    "torch._utils._rebuild_tensor_v3": _tensor_v3,
    "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
    "torch._utils._rebuild_parameter_with_state": lambda tensor, *_: tensor,
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": lambda tensor, *_: tensor,  # XLA
    "torch._tensor._rebuild_from_type_v2": _subclass,
    # What follows the usual arguments is the layout that the device had. The saved storage is in the plain one.
    "torch_npu.utils.storage._rebuild_npu_tensor": lambda *arguments: _tensor(*arguments[:4]),
}
