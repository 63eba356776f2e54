"""One dump file: the length of a header, the header as protobuf or TLV, then the tensors' bytes."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from tensordrift.errors import UnreadableError
from tensordrift.formats.ascend import codes, protobuf, tlv
from tensordrift.tensors import decoded, dtypes
from tensordrift.tensors.boxes import Shape
from tensordrift.tensors.layouts import Laid
from tensordrift.tensors.regions import FileRegion, cut_short, whole_file
from tensordrift.tensors.views import View, is_shape, refuse_oversized, stored

MAX_HEADER = 16 << 20


class Payload(NamedTuple):
    """One tensor's bytes, with what the header says of them."""

    region: FileRegion
    dtype: str
    layout: str
    shape: Shape
    logical: Shape
    groups: int
    address: int

    def laid(self) -> Laid:
        """Raises UnreadableError for this tensor alone."""
        if not (is_shape(self.shape) and is_shape(self.logical)):
            refuse_oversized(self.logical if is_shape(self.shape) else self.shape, self.region.path)
            raise _damaged(self.region.path, f"{self.shape!r:.60} or {self.logical!r:.60} is not a shape")
        return Laid(self._view(), self.layout, self.logical or None, max(self.groups, 1))

    def raw(self) -> View:
        return stored(self.region, "uint8", (self.region.size,))

    def _view(self) -> View:
        if self.dtype == "undefined":
            return stored(self.region, "int8", (self.region.size,))
        if self.dtype not in (*dtypes.NAMES, dtypes.HIFLOAT8, "uint1"):
            raise UnreadableError(f"{self.region.path}: elements of type {self.dtype} cannot be read")
        bits = 1 if self.dtype == "uint1" else 8 * dtypes.itemsize(self.dtype)
        if math.prod(self.shape) * bits > 8 * self.region.size:
            cause = f"{self.region.size:,} bytes cannot hold {self.dtype} of shape {list(self.shape)}"
            raise _damaged(self.region.path, cause)
        if self.dtype == "uint1":
            return decoded.bits(self.raw(), self.shape)
        if self.dtype == dtypes.HIFLOAT8:
            return decoded.hifloat8(stored(self.region, "uint8", self.shape))
        return stored(self.region, self.dtype, self.shape)


class Container(NamedTuple):
    path: str
    inputs: Sequence[Payload]
    outputs: Sequence[Payload]
    buffers: Sequence[Payload] = ()
    workspaces: Sequence[Payload] = ()
    op_name: str = ""
    attributes: Sequence[bytes] = ()


def read_container(path: str) -> Container:
    """Reads the header alone."""
    file = whole_file(path)
    if file.size <= 8:
        raise UnreadableError(f"{path}: the file is cut short: it has only {file.size} bytes. Dump or copy it again.")
    length = int.from_bytes(file.read(0, 8).tobytes(), "little")
    if MAX_HEADER < length <= file.size - 8:
        raise UnreadableError(f"{path}: its header has {length:,} bytes, and may have {MAX_HEADER >> 20} MB")
    if length > MAX_HEADER:
        raise _damaged(path, "it does not begin with the length of a header")
    if 8 + length > file.size:
        raise cut_short(path, file.size, 8 + length)
    header, cursor = file.read(8, length).tobytes(), _Cursor(path, 8 + length)
    try:
        container = (_from_tlv if header.startswith(tlv.MAGIC) else _from_protobuf)(header, cursor)
    except ValueError as error:
        raise _damaged(path, str(error)) from error
    if cursor.position > file.size:
        raise cut_short(path, file.size, cursor.position)
    if cursor.position < file.size and header.startswith(tlv.MAGIC):
        raise _damaged(path, f"it accounts for {cursor.position:,} of the file's {file.size:,} bytes")
    if not (container.inputs or container.outputs or container.buffers or container.workspaces):
        raise _damaged(path, "it lists no tensors")
    return container


class _Cursor:
    """Payloads lie back to back."""

    def __init__(self, path: str, position: int) -> None:
        self.path, self.position = path, position

    def take(self, size: int) -> FileRegion:
        self.position += size
        return FileRegion(self.path, self.position - size, size)


def _from_protobuf(header: bytes, cursor: _Cursor) -> Container:
    def tensor(entry: Any) -> Payload:
        kinds = codes.DTYPES.get(entry.data_type, str(entry.data_type)), codes.layout_name(entry.format)
        shapes = tuple(entry.shape.dim), tuple(entry.original_shape.dim)
        return Payload(cursor.take(entry.size), *kinds, *shapes, entry.sub_format, entry.address)

    def blobs(entries: Iterable[Any]) -> list[Payload]:
        return [Payload(cursor.take(entry.size), "uint8", "ND", (entry.size,), (), 1, 0) for entry in entries]

    message = protobuf.parse(header)
    inputs, outputs = list(map(tensor, message.input)), list(map(tensor, message.output))
    name, attributes = message.op_name.decode(errors="replace"), [attribute.value for attribute in message.attr]
    return Container(cursor.path, inputs, outputs, blobs(message.buffer), blobs(message.space), name, attributes)


def _from_tlv(header: bytes, cursor: _Cursor) -> Container:
    def tensor(entry: tlv.Entry) -> Payload:
        kinds = codes.TLV_DTYPES.get(entry.dtype, str(entry.dtype)), codes.layout_name(entry.layout)
        return Payload(cursor.take(entry.size), *kinds, entry.shape, entry.logical, 1, entry.address)

    inputs, outputs = tlv.parse(header)
    return Container(cursor.path, list(map(tensor, inputs)), list(map(tensor, outputs)))


def _damaged(path: str, cause: str) -> UnreadableError:
    return UnreadableError(f"{path}: the header is damaged: {cause}. Dump or copy the file again.")
