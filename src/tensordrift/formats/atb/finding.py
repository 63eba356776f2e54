"""Finding ATB dumps: `atb_dump_data/data/<device>_<pid>/<round>/<id>_<op>/...`. A device is a rank, a round a step."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

from tensordrift import storage
from tensordrift.errors import UnreadableError
from tensordrift.files import open_binary
from tensordrift.formats import folders
from tensordrift.formats.atb import statistics
from tensordrift.formats.atb.places import OP_FOLDER, SIDES
from tensordrift.formats.atb.rounds import place_of, read_lone, read_round
from tensordrift.formats.records import Dump, Part, Trace
from tensordrift.settings import Settings
from tensordrift.vocabulary import Side

_FORMAT = "atb"
_ROUND = re.compile(r"(.*/([0-9]{1,5})_[0-9]+)/([0-9]{1,9})", re.DOTALL)
_ON_THE_WAY = re.compile(r"atb_dump_data|data|[0-9]+(_[0-9]+)?")
_DEEPEST = 4


def find(path: str, _side: Side, _settings: Settings) -> Dump | None:
    if part := _in_one_round(path):
        return Dump(path, _FORMAT, [part], one_step=True, one_rank=True)
    rounds = [found for folder in _below(path, _DEEPEST) if (found := _ROUND.fullmatch(folder))]
    if not any(_is_round(found[0]) for found in rounds):
        return None
    processes = folders.one_process_each(path, ((int(found[2]), found[1]) for found in rounds))
    parts = [Part(found[0], *_numbers(found[0]), partial(read_round, found[0]), is_device=True) for found in rounds]
    return Dump(path, _FORMAT, parts, one_rank=path in processes)


def _in_one_round(path: str) -> Part | None:
    """For the path of a round, of its statistics, of an op or of a tensor."""
    folder, name = os.path.split(path)
    read: Callable[[], Trace]
    if not storage.is_file(path):
        root = _round_around(path)
        read = partial(read_round, root, tuple(path[len(root) :].split("/")[1:]))
    elif name == statistics.NAME:
        root, read = folder, partial(read_round, folder)
    else:
        root = _round_around(os.path.dirname(folder))
        if not (place := place_of(path[len(root) + 1 :])):
            return None
        read = partial(read_lone, root, place)
    return Part(path, *_numbers(root), read) if _is_round(root) else None


def _round_around(folder: str) -> str:
    """The folder itself, unless it is an op's. A copy of a round may be named like one."""
    root = folder
    while OP_FOLDER.fullmatch(os.path.basename(root)):
        root = os.path.dirname(root)
    return root if _ROUND.fullmatch(root) or _has_sides(folder) else folder


def _numbers(folder: str) -> tuple[int | None, int | None]:
    found = _ROUND.fullmatch(folder)
    return (int(found[3]), int(found[2])) if found else folders.position(folder)


def _below(path: str, depth: int) -> Iterator[str]:
    """The folders on the way to the rounds. The trees inside those are large, and are left to the workers."""
    for folder in _inner(path, _ON_THE_WAY) if depth else ():
        yield folder
        yield from () if _ROUND.fullmatch(folder) else _below(folder, depth - 1)


def _is_round(folder: str) -> bool:
    with suppress(UnreadableError), open_binary(f"{folder}/{statistics.NAME}") as file:
        start = file.read(4096).replace(b"\0", b"").lower()  # in any encoding
        if _ROUND.fullmatch(folder) or statistics.HEADING.lower().encode() in start:
            return True
    return any(_holds_tensors(op, _DEEPEST) for op in _inner(folder, OP_FOLDER))


def _holds_tensors(op: str, depth: int) -> bool:
    return _has_sides(op) or (depth > 0 and any(_holds_tensors(inner, depth - 1) for inner in _inner(op, OP_FOLDER)))


def _has_sides(op: str) -> bool:
    return any(storage.exists(f"{op}/{side}/{role.removesuffix('put')}tensor0.bin") for role, side in SIDES.items())


def _inner(path: str, pattern: re.Pattern[str]) -> list[str]:
    if not storage.is_folder(path):
        return []
    return [f"{path}/{name}" for name in next(folders.walk(path)).folders if pattern.fullmatch(name)]
