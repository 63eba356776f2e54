"""The protobuf header of a dump file."""

from typing import Any

from tensordrift.formats import protobuf

# Enums are read as numbers, and text as bytes.
_MESSAGES = {
    "Shape": "1 dim uint64*",
    "Attr": "1 name bytes, 2 value bytes",
    "Extra": "3 size uint64",
    "Input": "1 data_type int32, 2 format int32, 3 shape Shape, 5 size uint64, 6 original_shape Shape, "
    "7 sub_format int32, 8 address uint64",
    "Output": "1 data_type int32, 2 format int32, 3 shape Shape, 6 size uint64, 7 original_shape Shape, "
    "8 sub_format int32, 9 address uint64",
    "DumpData": "3 output Output*, 4 input Input*, 5 buffer Extra*, 6 op_name bytes, 7 attr Attr*, 8 space Extra*",
}
_SCHEMA = tuple(_MESSAGES.items())


def parse(content: bytes) -> Any:
    """A DumpData message. Raises ValueError if the bytes are not one."""
    return protobuf.parse(_SCHEMA, content)
