"""The protobuf header of a dump file. The schema is built here, so that no generated code ties us to one release."""

from functools import cache
from typing import Any

# A field is its number, name and type; * marks a repeated one. Enums are read as numbers, and text as bytes.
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


def parse(content: bytes) -> Any:
    """A DumpData message. Raises ValueError if the bytes are not one."""
    from google.protobuf.message import DecodeError

    try:
        return _dump_data().FromString(content)
    except DecodeError as error:
        raise ValueError("it is not a protobuf message") from error


@cache
def _dump_data() -> Any:
    from google.protobuf import descriptor_pb2, message_factory

    file = descriptor_pb2.FileDescriptorProto(name="dump_data.proto", syntax="proto3")
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for number, field_name, kind in map(str.split, fields.split(",")):
            field = message.field.add(name=field_name, number=int(number))
            field.label = field.LABEL_REPEATED if kind.endswith("*") else field.LABEL_OPTIONAL
            if (kind := kind.rstrip("*")) in _MESSAGES:
                field.type, field.type_name = field.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = getattr(field, f"TYPE_{kind.upper()}")
    return message_factory.GetMessages([file])["DumpData"]
