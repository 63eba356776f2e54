"""Finding Ascend dumps: a folder of them, or a tree of <time>/<device>/<model>/<model id>/<step> folders."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from tensordrift import storage
from tensordrift.errors import InputError
from tensordrift.formats import file_kinds, folders
from tensordrift.formats.ascend.names import Kind, Listing, list_files
from tensordrift.formats.ascend.reading import read_device, read_framework
from tensordrift.formats.records import Dump, Part
from tensordrift.settings import Settings
from tensordrift.vocabulary import Side

DEVICE, FRAMEWORK = "ascend", "ascend framework"

_NUMBER = "[0-9]{1,9}"
_TREES = [
    re.compile(rf".*/(?P<time>[0-9]{{14}})/(?P<device>{_NUMBER}){rest}")
    for rest in (
        rf"(?:/(?P<id>{_NUMBER})(?=/))?(?:/(?P<step>{_NUMBER}))?",
        rf"/(?P<model>[^/]+)(?:/(?P<id>{_NUMBER})(?:/(?P<step>{_NUMBER}))?)?",
    )
] + [re.compile(rf".*/(?P<device>{_NUMBER})/(?P<model>[^/]+)/(?P<id>{_NUMBER})/(?P<step>{_NUMBER})")]


class _Place(NamedTuple):
    step: int | None
    rank: int | None
    model: str | None
    model_id: str | None = None
    time: str = ""


def find(path: str, side: Side, _settings: Settings) -> Dump | None:
    if storage.is_file(path):
        return _one_file(path)
    listed = [(folder, list_files(folder.path, folder.files)) for folder in folders.walk(path)]
    kinds = Counter(file.kind is Kind.FRAMEWORK for _, listing in listed for file in listing.files)
    tensors = sum(name.lower().endswith(file_kinds.OF_TENSORS) for _, listing in listed for name in listing.others)
    if not kinds[False] and kinds[True] <= tensors:
        return None
    if kinds[True] and kinds[False]:
        raise InputError(f"{path} holds both a device's dumps and a framework's. Give a folder of one kind.")
    read = read_framework if kinds[True] else read_device
    found = [(_place(folder), folder.path, listing) for folder, listing in listed if listing.files or _is_lost(folder)]
    current = _current([place for place, _, _ in found])
    kept = [(place, folder, listing) for place, folder, listing in found if place in current]
    ids = Counter(place[:3] for place in {place for place, _, _ in kept})
    parts = [
        Part(folder, place.step, place.rank, partial(read, folder, listing), _model(place, ids[place[:3]] > 1), True)
        for place, folder, listing in kept
    ]
    notes = []
    if older := sorted({place.time or path for place, _, _ in found if place not in current}):
        notes.append(f"The {side}'s dumps of {', '.join(older)} were passed over for newer ones.")
    if len(times := sorted({place.time for place in current})) > 1:
        notes.append(f"The {side} is put together from the dumps of {len(times)} times, {times[0]} to {times[-1]}.")
    own = _place(listed[0][0])
    return Dump(path, FRAMEWORK if kinds[True] else DEVICE, parts, own.step is not None, own.rank is not None, notes)


def _current(places: Sequence[_Place]) -> set[_Place]:
    """Of a device and model, a time folder that shares a step with a newer one is an earlier run.

    It is passed over whole, so that none of its steps stands in for one that the newer run lacks.
    """
    newest = {place[:3]: place.time for place in sorted(places, key=lambda place: place.time)}
    earlier = {(place.rank, place.model, place.time) for place in places if place.time != newest[place[:3]]}
    return {place for place in places if (place.rank, place.model, place.time) not in earlier}


def _one_file(path: str) -> Dump | None:
    """A framework's file by itself is a loose file."""
    folder, name = os.path.split(path)
    files = [file for file in list_files(folder, [name]).files if file.kind is not Kind.FRAMEWORK]
    part = Part(path, None, None, partial(read_device, folder, Listing(files, [], []), lone=True))
    return Dump(path, DEVICE, [part], one_step=True, one_rank=True) if files else None


def _is_lost(folder: folders.Folder) -> bool:
    """A device made this folder, and left no dump in it."""
    return not (folder.files or folder.folders) and any(tree.fullmatch(folder.path) for tree in _TREES)


def _place(folder: folders.Folder) -> _Place:
    for tree in _TREES:
        if found := tree.fullmatch(folder.path):
            step = None if found["step"] is None else int(found["step"])
            named = found.groupdict()
            return _Place(step, int(found["device"]), named.get("model"), found["id"], named.get("time", ""))
    return _Place(folder.step, folder.rank, folder.prefix.rstrip("/") or None)


def _model(place: _Place, ambiguous: bool) -> str | None:
    """Ids change from run to run, so one is added only where a device has several models of one name."""
    return f"{place.model or ''}/{place.model_id}" if ambiguous else place.model
