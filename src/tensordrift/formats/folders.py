"""Walking a dump's folders, and reading step and rank numbers from their names."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from tensordrift import storage
from tensordrift.errors import InputError

MAX_DEPTH = 64
MAX_LINKS = 10_000  # ways to one folder: a few folders that link to each other have millions

_NUMBERED = re.compile(r"(step|rank)[_-]?(\d{1,9})", re.IGNORECASE)
_SINGLE_PROCESS = re.compile(r"rank|proc\d+")
_OF_A_PART = re.compile(r"\d|step|proc\d|.*rank", re.IGNORECASE)


@dataclass(frozen=True)
class Folder:
    path: str
    files: tuple[str, ...]
    folders: tuple[str, ...]
    step: int | None
    rank: int | None
    prefix: str  # its path inside the dump, less the folders that stand for a step or a rank


def walk(root: str, *, closed: frozenset[str] = frozenset()) -> Iterator[Folder]:
    """`root` and the folders below it, in natural order. Hidden names, and folders named in `closed`, are left out."""
    seen: set[str] = set()  # the folders that we are in
    visits: Counter[str] = Counter()

    def visit(path: str, step: int | None, rank: int | None, prefix: str) -> Iterator[Folder]:
        if (real := storage.resolved(path)) in seen:  # a link back to a folder above
            return
        seen.add(real)
        visits[real] += 1
        if len(seen) > MAX_DEPTH or visits[real] > MAX_LINKS:
            raise InputError(
                f"{path}: it lies over {MAX_DEPTH} folders deep, or over {MAX_LINKS:,} links lead to it. "
                "Give the dump's own folder."
            )
        files, folders = _listing(path)
        yield Folder(path, files, folders, step, rank, prefix)
        for name in folders:
            axis, number = numbered(name)
            if axis == "step" and step is None:
                yield from visit(f"{path}/{name}", number, rank, prefix)
            elif axis == "rank" and rank is None:
                yield from visit(f"{path}/{name}", step, number, prefix)
            elif name not in closed:
                yield from visit(f"{path}/{name}", step, rank, f"{prefix}{name}/")
        seen.remove(real)

    return visit(root, *position(root), "")


def opened(path: str, noun: str) -> str:
    """Return the folder that a path stands for. An archive stands for the folder that it was made from.

    Not so if that is named as a step or a rank: it would seem chosen, and the lack of the others would go unseen.
    """
    if not storage.source_of(path):
        return path
    if not storage.exists(path):
        raise InputError(f"The {noun} {path} does not exist. Check its name.")
    name = os.path.basename(inner := storage.packed_folder(path))
    return path if _OF_A_PART.match(name) and not os.path.basename(path).startswith(f"{name}.") else inner


def position(folder: str) -> tuple[int | None, int | None]:
    """The step and rank that a folder's own name, and its parent's, stand for."""
    parent, name = os.path.split(folder)
    own = numbered(name)
    if own[0] is None and not _SINGLE_PROCESS.fullmatch(name):
        return None, None
    numbers = dict([numbered(os.path.basename(parent)), own])
    return numbers.get("step"), numbers.get("rank")


def several_runs(root: str, first: str, second: str, shared: str) -> InputError:
    return InputError(
        f"{root} holds more than one run: {first} and {second} are the same {shared}. "
        "Give the folder of one, or remove the older."
    )


def one_process_each(root: str, processes: Iterable[tuple[int, str]]) -> set[str]:
    """The folders of processes, given with their ranks. A run that is repeated leaves new ones beside the old."""
    seen: dict[int, str] = {}
    for rank, folder in processes:
        if (other := seen.setdefault(rank, folder)) != folder:
            raise several_runs(root, other, folder, "rank")
    return set(seen.values())


def numbered(name: str) -> tuple[str | None, int | None]:
    found = _NUMBERED.fullmatch(name)
    return (found[1].lower(), int(found[2])) if found else (None, None)


def natural(name: str) -> tuple[list[str | int], str]:
    """A sort key that puts layer2 before layer10."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d{1,30})", name))], name


def _listing(path: str) -> tuple[tuple[str, ...], tuple[str, ...]]:
    try:
        visible = [entry for entry in storage.entries(path).items() if not entry[0].startswith(".")]
    except PermissionError as error:
        raise InputError(f"{path}: no permission to list this folder. Make it readable, or move it away.") from error
    folders = sorted((name for name, is_folder in visible if is_folder), key=natural)
    return tuple(name for name, is_folder in visible if not is_folder), tuple(folders)
