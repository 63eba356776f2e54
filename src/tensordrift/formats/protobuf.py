"""Protobuf messages whose schemas are built here, so that no generated code ties us to one release."""

from functools import cache
from typing import Any

# Each message's name and fields. A field is its number, name and type; * marks a repeated one.
Schema = tuple[tuple[str, str], ...]


def parse(schema: Schema, content: bytes) -> Any:
    """Return the schema's last message. Raises ValueError if the bytes are not one."""
    from google.protobuf.message import DecodeError

    try:
        return _message_class(schema).FromString(content)
    except DecodeError as error:
        raise ValueError("it is not a protobuf message") from error


@cache
def _message_class(schema: Schema) -> Any:
    from google.protobuf import descriptor_pb2, message_factory

    file, messages = descriptor_pb2.FileDescriptorProto(name="schema.proto", syntax="proto3"), dict(schema)
    for name, fields in schema:
        message = file.message_type.add(name=name)
        for number, field_name, kind in map(str.split, fields.split(",")):
            field = message.field.add(name=field_name, number=int(number))
            field.label = field.LABEL_REPEATED if kind.endswith("*") else field.LABEL_OPTIONAL
            if (kind := kind.rstrip("*")) in messages:
                field.type, field.type_name = field.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = getattr(field, f"TYPE_{kind.upper()}")
    return message_factory.GetMessages([file])[schema[-1][0]]
