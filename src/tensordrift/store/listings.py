"""The files of a dump with their stamps."""

import hashlib
import os
from contextlib import suppress

from tensordrift import storage
from tensordrift.formats.folders import walk
from tensordrift.stamps import Stamp
from tensordrift.storage import s3


def listing(path: str) -> dict[str, Stamp]:
    """Return the files' stamps, by their paths inside the dump. Hidden files are left out, as readers leave them.

    A dump in an archive has one file, the archive.
    """
    with storage.as_now():
        path = storage.archive_of(path) or path
        if storage.is_remote(path) and (objects := s3.below(path)):
            return {name: Stamp.of_object(each) for name, each in objects.items() if "/." not in f"/{name}"}
        files = {os.path.basename(path): path}
        if os.path.isdir(path):
            paths = (f"{folder.path}/{name}" for folder in walk(path) for name in folder.files)
            files = {file[len(path) + 1 :]: file for file in paths}
        stamps = {}
        for name, file in files.items():
            with suppress(FileNotFoundError, NotADirectoryError):
                stamps[name] = Stamp.of(file)
    return stamps


def file_in(path: str, name: str) -> str:
    """Return the location of a file in the listing of `path`."""
    return storage.archive_of(path) or (path if storage.is_file(path) else f"{path}/{name}")


def fingerprint(files: dict[str, Stamp]) -> str:
    """Return a digest of names, sizes, modification times and ETags. A change of owner or mode does not count."""
    content = sorted((name, stamp.size, stamp.modified, *filter(None, [stamp.etag])) for name, stamp in files.items())
    return hashlib.sha256(ascii(content).encode()).hexdigest()
