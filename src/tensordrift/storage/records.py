"""What every kind of storage says of its files."""

import errno
import os
from typing import NamedTuple


class Stat(NamedTuple):
    size: int
    modified: int  # nanoseconds
    etag: str = ""  # of an object


Entries = dict[str, Stat | None]  # the names in a folder; None stands for a folder


def missing(path: str) -> FileNotFoundError:
    return FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
