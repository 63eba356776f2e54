"""What every kind of storage says of its files."""

import errno
import os
from typing import NamedTuple


class Stat(NamedTuple):
    size: int
    modified: int  # nanoseconds
    etag: str = ""  # of an object


class Place(NamedTuple):
    """Where the bytes of an object, or of an archive's member, lie."""

    holder: str  # an object's URL, or a local file; empty for a link that leads nowhere
    version: Stat  # of the holder
    start: int
    size: int
    written: int = 0  # of a member: its own time, in seconds


Entries = dict[str, Stat | None]  # the names in a folder; None stands for a folder
Extent = tuple[str, int, int]  # a file, a position in it, and a number of bytes


def missing(path: str) -> FileNotFoundError:
    return FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
