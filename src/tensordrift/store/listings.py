"""The files of a dump with their sizes and times: enough to tell, without reading it, that it is still the same."""

import hashlib
import os
from contextlib import suppress
from typing import NamedTuple

from tensordrift.formats.folders import walk


class Stamp(NamedTuple):
    size: int
    modified: int  # nanoseconds
    changed: int  # the inode's time, which no program can set back


def listing(path: str) -> dict[str, Stamp]:
    """By the path inside the dump. Hidden files are left out, as readers leave them out. Empty if it is gone."""
    files = {os.path.basename(path): path}
    if os.path.isdir(path):
        paths = (f"{folder.path}/{name}" for folder in walk(path) for name in folder.files)
        files = {file[len(path) + 1 :]: file for file in paths}
    stamps = {}
    for name, file in files.items():
        with suppress(FileNotFoundError, NotADirectoryError):
            found = os.stat(file)
            stamps[name] = Stamp(found.st_size, found.st_mtime_ns, found.st_ctime_ns)
    return stamps


def fingerprint(files: dict[str, Stamp]) -> str:
    """Of names, sizes and modification times, so that a change of owner or permissions does not count."""
    content = sorted((name, stamp.size, stamp.modified) for name, stamp in files.items())
    return hashlib.sha256(ascii(content).encode()).hexdigest()
