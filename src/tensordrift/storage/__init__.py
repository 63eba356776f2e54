"""Where files lie: on a file system, or in S3. A location is a `str`: an absolute path, or `s3://bucket/key`.

These functions take either. Unlike those of `os.path`, they raise if S3 gives no answer.
"""

import os
import re
from contextlib import suppress

from tensordrift.storage import s3
from tensordrift.storage.records import Stat


def is_remote(path: object) -> bool:
    return isinstance(path, str) and path.startswith(s3.SCHEME)


def stat(path: str) -> Stat:
    if is_remote(path):
        return s3.stat(path)
    found = os.stat(path)
    return Stat(found.st_size, found.st_mtime_ns)


def is_file(path: str) -> bool:
    if not is_remote(path):
        return os.path.isfile(path)
    with suppress(FileNotFoundError):
        return bool(stat(path))
    return False


def is_folder(path: str) -> bool:
    return bool(s3.entries(path)) if is_remote(path) else os.path.isdir(path)


def exists(path: str) -> bool:
    """Return whether there is a file, a folder or a link, even one that leads nowhere."""
    return is_file(path) or is_folder(path) if is_remote(path) else os.path.lexists(path)


def names(folder: str) -> list[str]:
    return list(s3.entries(folder)) if is_remote(folder) else os.listdir(folder)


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
