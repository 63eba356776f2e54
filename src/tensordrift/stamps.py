"""A file's stamp: enough to tell, without reading it, that it is still the same."""

import os
from typing import NamedTuple, Self

from tensordrift import storage


class Stamp(NamedTuple):
    size: int
    modified: int  # nanoseconds
    changed: int  # the inode's time, which no program can set back
    inode: int
    etag: str = ""  # of an object in S3, which has no inode

    @classmethod
    def of(cls, path: str | os.PathLike[str]) -> Self:
        if storage.is_remote(path):
            size, modified, etag = storage.stat(str(path))
            return cls(size, modified, modified, 0, etag)
        found = os.stat(path)
        return cls(found.st_size, found.st_mtime_ns, found.st_ctime_ns, found.st_ino)


def stamp(path: str | os.PathLike[str]) -> Stamp | None:
    """Return the file's stamp, or None if it is gone or out of reach."""
    try:
        return Stamp.of(path)
    except (OSError, ValueError):
        return None
