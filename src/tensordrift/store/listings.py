"""The files of a dump with their stamps."""

import hashlib
import os
from contextlib import suppress

from tensordrift.formats.folders import walk
from tensordrift.stamps import Stamp


def listing(path: str) -> dict[str, Stamp]:
    """Return the files' stamps, by their paths inside the dump. Hidden files are left out, as readers leave them."""
    files = {os.path.basename(path): path}
    if os.path.isdir(path):
        paths = (f"{folder.path}/{name}" for folder in walk(path) for name in folder.files)
        files = {file[len(path) + 1 :]: file for file in paths}
    stamps = {}
    for name, file in files.items():
        with suppress(FileNotFoundError, NotADirectoryError):
            stamps[name] = Stamp.of(file)
    return stamps


def fingerprint(files: dict[str, Stamp]) -> str:
    """Return a digest of names, sizes and modification times. A change of owner or permissions does not count."""
    content = sorted((name, stamp.size, stamp.modified) for name, stamp in files.items())
    return hashlib.sha256(ascii(content).encode()).hexdigest()
