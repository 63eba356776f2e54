"""Dumps in which each process writes a folder with a JSON manifest: `step<N>/rank<N>/<manifest>`."""

import os
from collections.abc import Callable, Sequence
from functools import partial

from tensordrift import storage
from tensordrift.formats import folders
from tensordrift.formats.folders import Folder
from tensordrift.formats.records import Dump, Part, Trace


def find_manifests(
    path: str, format_name: str, manifests: Sequence[str], read: Callable[[Sequence[str]], Trace], data: str = ""
) -> Dump | None:
    """The dump at `path`, if it is or holds one of the `manifests`. `data` names the folder or file of its tensors.

    A rank's folder that lacks its manifest is a part too, which reading then reports as missing.
    """
    if storage.is_file(path):
        stems = tuple(name.removesuffix(".json") for name in manifests)
        name = os.path.basename(path).lower()
        if not (name.endswith(".json") and any(stem in name for stem in stems)):
            return None
        return Dump(
            path, format_name, [Part(path, *folders.position(os.path.dirname(path)), partial(read, [path]))], True, True
        )

    def present(folder: Folder) -> list[str]:
        return [name for name in manifests if name in folder.files]

    walked = list(folders.walk(path, closed=frozenset([data])))
    written = [folder for folder in walked if present(folder) or data in folder.folders or data in folder.files]
    if not written:
        return None
    ranked = {folder.step for folder in written if folder.rank is not None}
    strays = [folder for folder in written if folder.rank is None and folder.step in ranked]
    chosen = [folder for folder in written if folder not in strays]
    notes = [f"{folder.path} was left out: its step has numbered ranks, and it has no number." for folder in strays]
    parts = [
        Part(folder.path, folder.step, folder.rank, partial(read, [f"{folder.path}/{name}" for name in names]))
        for folder in [*chosen, *_unwritten(walked, chosen)]
        for names in [present(folder) or manifests[:1]]
    ]
    one_rank = walked[0].rank is not None or written[0] is walked[0]
    return Dump(path, format_name, parts, walked[0].step is not None, one_rank, notes)


def _unwritten(walked: Sequence[Folder], chosen: Sequence[Folder]) -> list[Folder]:
    """Folders of ranks that began and left no manifest."""
    taken = {(folder.step, folder.rank) for folder in chosen}
    beside = {folder.prefix for folder in chosen if folder.rank is not None}
    return [
        folder
        for folder in walked
        if folder.prefix in beside
        and folders.numbered(os.path.basename(folder.path))[0] == "rank"
        and (folder.step, folder.rank) not in taken
    ]
