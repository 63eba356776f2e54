"""A store's files, on a file system or in S3. A name is a path inside the store, with slashes."""

import errno
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import IO, TypeVar

from tensordrift import storage
from tensordrift.errors import InputError
from tensordrift.storage import s3
from tensordrift.storage.records import Stat
from tensordrift.store import mirrors
from tensordrift.store.atomic import replacing_file

T = TypeVar("T")
R = TypeVar("R")

# On NFS, a file that another host has removed or replaced is stale.
_ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.ESTALE)
_REQUESTS = 16


def location(store: Path, name: str = "") -> str:
    """Return the path or URL to show to users: of a file, or with no name, of the store."""
    where = mirrors.origin(store) or str(store)
    return os.path.join(where, name) if name else where


def write(store: Path, name: str, content: str | bytes | Path) -> str:
    """Return the file's location, once it is there whole. A Path is a local file to copy."""
    path, content = _inside(store, name), content.encode() if isinstance(content, str) else content
    try:
        if storage.is_remote(path):
            s3.put(path, content)
        else:
            with replacing_file(Path(path)) as partial:
                shutil.copyfile(content, partial) if isinstance(content, Path) else partial.write_bytes(content)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror or error}. Choose another --store.") from error
    return path


@contextmanager
def growing(store: Path, name: str) -> Iterator[IO[bytes]]:
    """Yield a new file to write and read. Others can follow it while it grows; in S3 they get it at the end."""
    write(store, name, b"")
    (path := store / name).parent.mkdir(parents=True, exist_ok=True)
    try:
        with path.open("w+b") as file:
            yield file
    finally:
        if mirrors.origin(store):
            write(store, name, path)
            path.unlink()


def read(store: Path, name: str) -> bytes | None:
    """Return the file's content, or None if there is no such file."""
    path = _inside(store, name)
    with if_present():
        return s3.read(path) if storage.is_remote(path) else Path(path).read_bytes()
    return None


def remove(store: Path, *names: str) -> None:
    """Remove files. One that is gone already is no error."""
    paths = [_inside(store, name) for name in names]
    if url := mirrors.origin(store):
        s3.delete(url, names)
        return
    for path in paths:
        with if_present():
            os.unlink(path)


def names(store: Path, folder: str) -> list[str]:
    """Return the names of the files in one of the store's folders, sorted, each with the folder before it."""
    with if_present():
        return sorted(f"{folder}/{name}" for name in storage.names(_inside(store, folder)) if name[0] != ".")
    return []


def stats(store: Path, folder: str) -> dict[str, Stat]:
    """Return the size and time of each file in a folder, by the names that `names` gives."""
    if storage.is_remote(path := _inside(store, folder)):
        return {f"{folder}/{name}": stat for name, stat in s3.entries(path).items() if stat and name[0] != "."}
    found = {}
    with if_present():
        for name in sorted(name for name in os.listdir(path) if name[0] != "."):
            with if_present():
                status = os.stat(f"{path}/{name}")
                found[f"{folder}/{name}"] = Stat(status.st_size, status.st_mtime_ns)
    return found


def fetch(store: Path, files: Mapping[str, Stat]) -> None:
    """Have these files lie at `store / name`: download those of S3 that are not cached. One that is gone is passed."""

    def download(name: str) -> None:
        path, stat = store / name, files[name]
        with if_present():
            if not path.exists() or storage.stat(str(path))[:2] != stat[:2]:
                content = s3.read(_inside(store, name))
                with replacing_file(path) as partial:
                    partial.write_bytes(content)
                    os.utime(partial, ns=(stat.modified, stat.modified))
            os.utime(path.parent)  # it stays in the cache

    if mirrors.origin(store):
        at_once(store, download, files)


def at_once(store: Path, work: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """Return `work` of each item. In S3, where a request takes long, many are under way together."""
    if not mirrors.origin(store):
        return list(map(work, items))
    with ThreadPoolExecutor(_REQUESTS) as pool:
        return list(pool.map(work, items))


@contextmanager
def if_present() -> Iterator[None]:
    """Skip the rest of the block if a file is not there."""
    try:
        yield
    except OSError as error:
        if error.errno not in _ABSENT:
            raise


def _inside(store: Path, name: str) -> str:
    if "\0" in name or {"", ".", ".."} & set(name.split("/")):
        raise InputError(f"{name!r} is not the name of a file inside the store {location(store)}.")
    return location(store, name)
