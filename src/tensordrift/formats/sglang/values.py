"""One file of the dumper: the tags in its name, and its value."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from tensordrift.errors import UnreadableError
from tensordrift.formats import torch_save
from tensordrift.formats.entries import Entry
from tensordrift.formats.sglang.dims import AXES

_SEPARATOR = "___"
# A name may hold slashes, which make folders, and runs of underscores.
_PATH = re.compile(r"(.*)/step=([0-9]{1,9})___rank=([0-9]{1,5})___dump_index=([0-9]{1,12})___(name=.*)\.pt", re.DOTALL)
_BETWEEN_TAGS = re.compile(r"___(?=[A-Za-z](?:(?!___)\w){0,200}=)")
_RECOMPUTE = "recompute_status"
_NO_IDENTITY = {"name", _RECOMPUTE, "pp_rank", *(f"{axis}_rank" for axis in AXES)}


class File(NamedTuple):
    step: int
    rank: int
    order: int
    path: str
    run: str  # the experiment's folder
    tags: str


class Value(NamedTuple):
    path: str
    name: str
    tags: str  # those that tell it from others of its name, spelled as in a file's name
    recomputed: bool
    entries: Sequence[Entry]
    meta: Mapping[str, Any]


def file_at(path: str) -> File | None:
    found = _PATH.fullmatch(path)
    return File(int(found[2]), int(found[3]), int(found[4]), path, found[1], found[5]) if found else None


def read_value(file: File) -> Value:
    """A file that cannot be read still has its name."""
    try:
        entries, meta = _content(file.path)
    except UnreadableError as error:
        entries, meta = [Entry("", damage=str(error))], {}
    named = (tag.partition("=") for tag in _BETWEEN_TAGS.split(file.tags))
    tags = {key: meta[key] if isinstance(meta.get(key), str) else text for key, _, text in named}
    spelled = "".join(f"{_SEPARATOR}{key}={tags[key]}" for key in sorted(tags.keys() - _NO_IDENTITY))
    return Value(file.path, tags["name"], spelled, tags.get(_RECOMPUTE) == "recompute", entries, meta)


def repeated(identity: str, count: int) -> str:
    """The name of a value, or of a call, that has come `count` times before in its step."""
    return f"{identity}{_SEPARATOR}repeat={count}" if count else identity


def _content(path: str) -> tuple[list[Entry], Mapping[str, Any]]:
    saved = torch_save.load(path)
    match saved.root:
        case {"value": value, "meta": dict(meta)}:
            return list(replace(saved, root=value).entries()), meta
    return list(saved.entries()), {}
