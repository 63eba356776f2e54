"""A file's stamp: enough to tell, without reading it, that it is still the same."""

import os
from typing import NamedTuple, Self

from tensordrift import storage
from tensordrift.storage.records import Stat


class Stamp(NamedTuple):
    size: int
    modified: int  # nanoseconds
    changed: int  # the inode's time, which no program can set back
    inode: int
    etag: str = ""  # of an object in S3, which has no inode

    @classmethod
    def of(cls, path: str | os.PathLike[str]) -> Self:
        """Return the stamp of a file or an object. A member of an archive has the archive's."""
        if source := storage.source_of(path := os.fspath(path)):
            if storage.is_remote(path):
                return cls.of_object(source.version(path))
            path = source.root(path) or path
        found = os.stat(path)
        return cls(found.st_size, found.st_mtime_ns, found.st_ctime_ns, found.st_ino)

    @classmethod
    def of_object(cls, found: Stat) -> Self:
        return cls(found.size, found.modified, found.modified, 0, found.etag)


def stamp(path: str | os.PathLike[str]) -> Stamp | None:
    """Return the file's stamp, or None if it is gone or out of reach."""
    try:
        return Stamp.of(path)
    except (OSError, ValueError):
        return None
