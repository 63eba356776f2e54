"""What a dump says of each value, as `msprobe compare` copies it into its results."""

import zlib
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from tensordrift import storage
from tensordrift.errors import UnreadableError
from tensordrift.files import read_json
from tensordrift.formats.msprobe.result_columns import ABSENT

_SECTIONS = {"input_args": "input", "input_kwargs": "input"}
_NAMED_BY_TYPE = ("slice", "ellipsis", "torch.Size", "torch.ProcessGroup", "mindspore.ProcessGroup")


class Listing(NamedTuple):
    """By default, that of a null."""

    dtype: str = ABSENT
    shape: str = ABSENT
    requires_grad: str = ABSENT
    statistics: tuple[Any, ...] = (None,) * 4  # max, min, mean and norm; for a plain value, that value
    checksum: str = ABSENT
    file: str = "-1"


class Listings(NamedTuple):
    by_name: dict[str, Listing]
    has_files: bool = False
    is_debug: bool = False


def read_listings(path: str) -> Listings:
    """Of a JSON file, or of a rank's folder. One that cannot be read has none; the comparison has reported it."""
    paths = [path] if storage.is_file(path) else [f"{path}/dump.json", f"{path}/debug.json"]
    found = Listings({})
    for file in paths:
        with suppress(UnreadableError, RecursionError, AttributeError):
            document = read_json(file)
            for op, record in document.get("data").items():
                found.by_name.update(_leaves(record, op, "parameters_grad" in op.split(".")[-2:]))
            found = Listings(found.by_name, document.get("task") == "tensor", document.get("level") == "debug")
    return found


def _leaves(value: Any, name: str, holds_gradients: bool = False) -> Iterator[tuple[str, Listing]]:
    if isinstance(value, dict) and type(value.get("type")) is str:
        listing = _listing(value)
        yield name if listing.file == "-1" else listing.file.rpartition(".")[0], listing
    elif isinstance(value, dict) and type(value.get("class_type")) is str:
        yield from _leaves(value.get("tensor"), name)
    elif value is None:
        yield name, Listing()
    elif isinstance(value, dict | list):
        for key, child in value.items() if isinstance(value, dict) else enumerate(value):
            alone = holds_gradients and isinstance(child, list) and len(child) == 1
            yield from _leaves(child[0] if alone else child, f"{name}.{_SECTIONS.get(str(key), key)}")


def _listing(leaf: dict[str, Any]) -> Listing:
    kind = leaf["type"]
    if "dtype" in leaf and "shape" in leaf:
        statistics = tuple(map(leaf.get, ("Max", "Min", "Mean", "Norm")))
        described = leaf["dtype"], leaf["shape"], leaf.get("requires_grad", ABSENT)
        dtype, shape, requires_grad = map(str, described)
        return Listing(
            dtype, shape, requires_grad, statistics, str(leaf.get("md5") or ABSENT), str(leaf.get("data_name") or -1)
        )
    value = leaf.get("value", leaf.get("group_ranks"))
    checksum = f"{zlib.crc32(str(value).encode(errors='replace')):08x}"
    if kind in ("slice", "torch.Size"):
        return Listing(kind, "(3,)" if kind == "slice" else str(value), checksum=checksum)
    shown = str(value) if isinstance(value, list | dict) else value
    return Listing(kind if kind in _NAMED_BY_TYPE else str(type(value)), "[]", ABSENT, (shown,) * 4, checksum)
