"""The pickled metadata of a sharded checkpoint. Its records stay inert, and only their fields are read."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

from tensordrift.errors import UnreadableError
from tensordrift.files import open_binary
from tensordrift.formats.pickles import StandIns, unpickle
from tensordrift.tensors.boxes import Shape
from tensordrift.tensors.views import is_shape, refuse_oversized


def load_metadata(path: str, stand_ins: StandIns) -> Mapping[str, Any]:
    with open_binary(path) as file, damaged_metadata(path):
        return fields_of(unpickle(file, path, stand_ins))


@contextmanager
def damaged_metadata(path: str) -> Iterator[None]:
    """For code that takes the records' layout on trust."""
    try:
        yield
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise UnreadableError(
            f"{path}: the metadata is damaged, or of an unknown release ({type(error).__name__}: {error!s:.120}). "
            "Save or copy the checkpoint again."
        ) from error


def fields_of(record: Any) -> Mapping[str, Any]:
    if not isinstance(record.state, dict):
        raise TypeError(f"a {record.origin} has no fields")
    return record.state


def shape_of(numbers: Any) -> Shape:
    return _checked(*numbers)


@lru_cache(maxsize=4096, typed=True)  # many keys have few shapes
def _checked(*numbers: int) -> Shape:
    if not is_shape(numbers):
        refuse_oversized(numbers, "its metadata")
        raise ValueError(f"{numbers!r:.60} is not a shape")
    return numbers
