"""Where files lie: on a file system, in S3 or in an archive.

A location is a `str`: an absolute path, or `s3://bucket/key`. Within `reading`, an archive is a folder, as in
`/dumps/night.tar/step0`. Unlike those of `os.path`, these functions raise if S3 gives no answer.
"""

import os
import re
from contextlib import suppress

from tensordrift.storage import archives, s3, sources
from tensordrift.storage.prefetching import ahead, head
from tensordrift.storage.records import Stat, missing
from tensordrift.storage.runs import archive_of, as_now, carried, is_remote, reading, source_of
from tensordrift.storage.trees import Tree

__all__ = ["ahead", "archive_of", "as_now", "carried", "head", "is_remote", "reading", "source_of"]


def stat(path: str) -> Stat:
    if (source := source_of(path)) and source.tree(path):
        return (place := source.place(path)).version._replace(size=place.size)
    return sources.stat(path)


def is_file(path: str) -> bool:
    if not source_of(path):
        return os.path.isfile(path)
    with suppress(FileNotFoundError):
        return bool(stat(path))
    return False


def is_folder(path: str) -> bool:
    if tree := _tree(path):
        return path in tree
    return s3.has_entries(path) if is_remote(path) else os.path.isdir(path)


def exists(path: str) -> bool:
    """Return whether there is a file, a folder or a link, even one that leads nowhere."""
    return is_file(path) or is_folder(path) if source_of(path) else os.path.lexists(path)


def names(folder: str) -> list[str]:
    return list(entries(folder)) if source_of(folder) else os.listdir(folder)


def entries(folder: str) -> dict[str, bool]:
    """Return the names in a folder, and whether each is a folder. A link that leads nowhere counts as a file."""
    if not source_of(folder):
        with os.scandir(folder) as found:
            return {each.name: os.path.isdir(each) if each.is_symlink() else each.is_dir() for each in found}
    listed = tree.get(folder) if (tree := _tree(folder)) else s3.entries(folder)
    if listed is None:
        raise missing(folder)
    return {name: entry is None for name, entry in listed.items()}


def is_archive_name(path: str) -> bool:
    return any(found.end() == len(path) for found in archives.NAME.finditer(path))


def packed_folder(path: str) -> str:
    """Return the folder that an archive was made from, if all of it lies in one; or else the path itself."""
    return source.packed_folder(path) if (source := source_of(path)) and source.archive(path) == path else path


def _tree(path: str) -> Tree | None:
    return source.tree(path) if (source := source_of(path)) else None


def resolved(path: str) -> str:
    """Return the location with no links, `.` or `..` in it."""
    if not is_remote(path):
        return os.path.realpath(path)
    bucket, _, key = path.removeprefix(s3.SCHEME).partition("/")
    return s3.SCHEME + bucket + os.path.normpath(f"/{key.lstrip('/')}").rstrip("/")


def glob(pattern: str) -> list[str]:
    """Return the files and folders that match a location, in which only `*` is special. It matches no hidden name."""
    fixed, star, rest = pattern.partition("*")
    if not star:
        return [pattern] if exists(pattern) else []
    folder, _, start = fixed.rpartition("/")
    end, slash, inner = rest.partition("/")
    matcher = re.compile(".*".join(map(re.escape, f"{start}*{end}".split("*"))), re.DOTALL)
    listed = []
    with suppress(FileNotFoundError, NotADirectoryError):
        listed = sorted(names(folder or "/"))
    found = [f"{folder}/{name}" for name in listed if matcher.fullmatch(name) and (start or not name.startswith("."))]
    return [each for path in found for each in glob(f"{path}/{inner}")] if slash else found
