"""The tag-length-value header, which small devices write in place of protobuf."""

import io
import struct
from typing import NamedTuple

from tensordrift.tensors.boxes import Shape

MAGIC = b"ZZZZ"
_INPUTS, _OUTPUTS = 4, 5
_SHAPE, _LOGICAL = 0, 1
# dtype, layout, address, size and the length of the items; x is a field that we pass over.
_FIELDS = {_INPUTS: "<ii4xQ8xQI", _OUTPUTS: "<ii16xQ8xQI"}


class Entry(NamedTuple):
    dtype: int
    layout: int
    address: int
    size: int
    shape: Shape
    logical: Shape


def parse(header: bytes) -> tuple[list[Entry], list[Entry]]:
    """The inputs and the outputs. Raises ValueError if the bytes are not such a header."""
    stream = io.BytesIO(header)
    blocks: dict[int, list[Entry]] = {}
    _fields(stream, "<4xI")
    while stream.tell() < len(header):
        tag, _, count = _fields(stream, "<III")
        if tag not in _FIELDS or tag in blocks:
            raise ValueError(f"it has a block with the tag {tag}")
        blocks[tag] = [_entry(stream, tag) for _ in range(count)]
    return blocks.get(_INPUTS, []), blocks.get(_OUTPUTS, [])


def _entry(stream: io.BytesIO, tag: int) -> Entry:
    dtype, layout, address, size, length = _fields(stream, _FIELDS[tag])
    items, shapes = io.BytesIO(_take(stream, length)), {}
    while items.tell() < length:
        item, width = _fields(items, "<II")
        value = _take(items, width)
        if item in (_SHAPE, _LOGICAL):
            shapes[item] = _fields(io.BytesIO(value), f"<{-(-width // 8)}Q")
    return Entry(dtype, layout, address, size, shapes.get(_SHAPE, ()), shapes.get(_LOGICAL, ()))


def _fields(stream: io.BytesIO, form: str) -> tuple[int, ...]:
    return struct.unpack(form, _take(stream, struct.calcsize(form)))


def _take(stream: io.BytesIO, size: int) -> bytes:
    if len(content := stream.read(size)) < size:
        raise ValueError("a field runs past its end")
    return content
