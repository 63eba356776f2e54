"""What the names of dump files say, and the mapping.csv that restores those which were shortened."""

import csv
import re
from collections.abc import Iterable
from enum import Enum
from typing import NamedTuple

from tensordrift.errors import UnreadableError
from tensordrift.files import read_text

MAPPING = "mapping.csv"

_TIME = r"(?P<time>[0-9]{10,19})"
_DEVICE = re.compile(
    rf"(?P<type>[^.]+)\.(?P<op>.+?)\.(?P<task>[0-9]{{1,10}})(?:\.(?P<stream>[0-9]{{1,10}}))?\.{_TIME}"
    r"(?:\.(?P<task_type>[0-9]{1,10})\.[0-9]+\.(?P<thread>[0-9]{1,10})\.[0-9]+)?"
)
_FRAMEWORK = re.compile(rf"(?P<op>.+)\.(?P<index>[0-9]{{1,9}})\.{_TIME}\.(?i:npy|pb|quant)")
_SHORTENED = re.compile(r"[0-9]+(?:\.npy)?")
_MANUAL_SLICE = re.compile(r"_lxslice([0-9]{1,9})")
_SUBGRAPH = re.compile(r".*sgt_graph_[0-9]+_(?=.)")
_FFTS_TASK = "4"


class Kind(Enum):
    DEVICE = "device"
    FRAMEWORK = "framework"
    OVERFLOW = "overflow"


class DumpFile(NamedTuple):
    path: str
    kind: Kind
    op: str
    time: int
    type: str | None = None
    output: int = 0  # which of its op's a framework's file holds
    task: int | None = None
    stream: int | None = None
    slice: int | None = None  # its place among the files of an op that FFTS+ cut up


class Listing(NamedTuple):
    files: list[DumpFile]
    unnamed: list[str]  # shortened names that nothing restores
    others: list[str]


def list_files(folder: str, names: Iterable[str]) -> Listing:
    listing, restored = Listing([], [], []), None
    for name in names:
        if shortened := _SHORTENED.fullmatch(name):
            restored = _restored_names(folder) if restored is None else restored
        if file := parse_name(f"{folder}/{name}", restored.get(name, name) if restored else name):
            listing.files.append(file)
        elif name not in (MAPPING, "convert_failed_file_list.txt"):
            (listing.unnamed if shortened else listing.others).append(name)
    return listing


def parse_name(path: str, name: str) -> DumpFile | None:
    if found := _FRAMEWORK.fullmatch(name):
        return DumpFile(path, Kind.FRAMEWORK, found["op"], int(found["time"]), output=int(found["index"]))
    if not (found := _DEVICE.fullmatch(name)):
        return None
    manual = _MANUAL_SLICE.search(found["op"])
    place = manual[1] if manual else found["thread"] if found["task_type"] == _FFTS_TASK else None
    task, stream, position = (None if text is None else int(text) for text in (found["task"], found["stream"], place))
    kind = Kind.OVERFLOW if found["type"] == "Opdebug" else Kind.DEVICE
    return DumpFile(path, kind, whole_op(found["op"]), int(found["time"]), found["type"], 0, task, stream, position)


def whole_op(name: str) -> str:
    """The name of the op that a slice belongs to."""
    return _SUBGRAPH.sub("", _MANUAL_SLICE.sub("", name)) if "_lxslice" in name or "sgt_graph_" in name else name


def file_key(name: str) -> str:
    """What is left of an op's name in a file name, whichever characters the writer replaced."""
    return re.sub(r"[^\w-]", "_", whole_op(name))


def _restored_names(folder: str) -> dict[str, str]:
    """A mapping.csv that cannot be read restores nothing; the files that needed it are then reported."""
    try:
        rows = csv.reader(re.sub(r"[;\t]", ",", read_text(f"{folder}/{MAPPING}")).splitlines(), skipinitialspace=True)
        cells = ([cell.strip() for cell in row if cell.strip()] for row in rows)
        return {row[0]: row[1] for row in cells if len(row) >= 2}
    except (UnreadableError, csv.Error):
        return {}
