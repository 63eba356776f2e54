"""The dumps of a run that are no local files: folders in S3, and archives.

Each is listed once, by the first process that needs it, and the others load that listing from the scratch folder. So
all of a run sees one version of each object, and one that is replaced meanwhile cannot be read.
"""

import hashlib
import os
import pickle
import secrets
import threading
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from tensordrift.storage import archives, s3
from tensordrift.storage.blocks import Blocks
from tensordrift.storage.records import Place, Stat, missing
from tensordrift.storage.streams import as_file
from tensordrift.storage.trees import Tree, tree_of

T = TypeVar("T")


class Sources:
    def __init__(self, scratch: Path | None = None, folders: Sequence[str] = (), packed: Sequence[str] = ()) -> None:
        self._scratch, self._folders, self._packed = scratch, tuple(folders), tuple(packed)
        self._roots = (*packed, *folders)  # an archive may lie in one of the folders
        self._known: dict[str, Any] = {}
        self._lock = threading.RLock()
        self.blocks = Blocks()

    def __reduce__(self) -> tuple[Any, ...]:
        return _in_worker, (self._scratch, self._folders, self._packed)

    def root(self, path: str) -> str | None:
        """Return the folder in S3 or the archive that a path lies in, or is."""
        for root in self._roots:
            if path.startswith(root) and path[len(root) : len(root) + 1] in "/":
                return root
        return None

    def archive(self, path: str) -> str | None:
        return root if (root := self.root(path)) in self._packed else None

    def tree(self, path: str) -> Tree | None:
        """Return the tree that has the path if it exists; None, if it lies outside the dumps or is a lone object."""
        if not (root := self.root(path)):
            return None
        if root in self._packed:
            return self._unpacked(root)[0]
        return tree if (tree := self._once(_list, root))[root] else None

    def packed_folder(self, archive: str) -> str:
        return self._unpacked(archive)[1]

    def place(self, path: str) -> Place:
        if (tree := self.tree(path)) is None:
            return self._whole(path)
        folder, _, name = path.rpartition("/")
        if not (found := tree.get(folder, {}).get(name)) or not found.holder:
            raise missing(path)
        return found

    def version(self, path: str) -> Stat:
        """Return the size, time and ETag of an object, or of the archive that holds a member."""
        return self._whole(archive).version if (archive := self.archive(path)) else self.place(path).version

    def read(self, place: Place, start: int, count: int) -> bytes:
        """Return bytes of a file; fewer at its end."""
        count = max(min(count, place.size - start), 0)
        if place.holder.startswith(s3.SCHEME):
            return self.blocks.read(place.holder, place.version, place.start + start, count)
        with open(place.holder, "rb") as file:
            file.seek(place.start + start)
            if len(content := file.read(count)) < count:
                raise OSError(f"{place.holder} has been cut short during the run")
        return content

    def open(self, place: Place) -> BinaryIO:
        return as_file(partial(self.read, place), place.size)

    def _whole(self, path: str) -> Place:
        version = self._once(stat, path)
        return Place(path, version, 0, version.size)

    def _unpacked(self, archive: str) -> tuple[Tree, str]:
        return self._once(self._unpack, archive)

    def _unpack(self, archive: str) -> tuple[Tree, str]:
        whole = self._whole(archive)
        inflated = f"{self._file(archive)}.{os.getpid()}.inflated"
        with self.open(whole) if archive.startswith(s3.SCHEME) else open(archive, "rb") as file:
            members = archives.members(file, whole, inflated)
        top = archives.top_folder(members)
        members.pop(".", None)
        return tree_of(archive, members), f"{archive}/{top}" if top else archive

    def _once(self, find: Callable[[str], T], path: str) -> T:
        """Return `find(path)`, as it was when the run first asked."""
        if (key := f"{find.__name__} {path}") not in self._known:
            with self._lock:
                if key not in self._known:
                    self._known[key] = _shared(self._file(key), partial(find, path)) if self._scratch else find(path)
        known: T = self._known[key]
        return known

    def _file(self, key: str) -> Path:
        assert self._scratch
        return self._scratch / f"source-{hashlib.sha256(os.fsencode(key)).hexdigest()[:32]}"


def stat(path: str) -> Stat:
    """Return the size, time and ETag that a file or an object has now."""
    if path.startswith(s3.SCHEME):
        return s3.stat(path)
    found = os.stat(path)
    return Stat(found.st_size, found.st_mtime_ns)


def _list(url: str) -> Tree:
    return tree_of(url, {name: Place(f"{url}/{name}", each, 0, each.size) for name, each in s3.below(url).items()})


def _shared(file: Path, find: Callable[[], T]) -> T:
    if file.exists():
        known: T = pickle.loads(file.read_bytes())
        return known
    (written := file.with_suffix(f".{secrets.token_hex(4)}")).write_bytes(pickle.dumps(found := find()))
    written.replace(file)
    return found


@lru_cache(2)  # a worker keeps its blocks from one call to the next
def _in_worker(scratch: Path, folders: tuple[str, ...], packed: tuple[str, ...]) -> Sources:
    return Sources(scratch, folders, packed)
