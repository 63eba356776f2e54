"""Opening users' files: never blocking on a pipe, never leaving a dump's folder, and naming what went wrong."""

import errno
import json
import os
import re
import stat
import sys
from contextlib import suppress
from typing import Any, BinaryIO, Self

from tensordrift import storage
from tensordrift.errors import UnreadableError
from tensordrift.storage import s3
from tensordrift.storage.streams import as_file

StrPath = str | os.PathLike[str]

MAX_TEXT = 2 << 30  # bytes; a dump.json of a million tensors has a quarter of this
_BEGUN = re.compile(r"[-+.\w]{0,9}")  # what a cut leaves of a number, an escape or a word such as -Infinity

# Trying again cannot cure these. Any other OSError may pass, so it is left for the caller to retry.
_LASTING = {
    errno.ENOENT: "the file is missing",
    errno.ENOTDIR: "the file is missing",
    errno.EACCES: "no permission to read it",
    errno.EPERM: "no permission to read it",
    errno.ELOOP: "it is a link that leads in a circle",
    errno.ENAMETOOLONG: "its name is too long",
    errno.ENXIO: "it is not a regular file",
    s3.REPLACED: "it was replaced during the run. Wait for the dump to finish, and run again.",
}


def open_descriptor(path: StrPath) -> tuple[int, int]:
    """Open a local, regular file for reading. Gives its descriptor, which the caller closes, and its size."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except OSError as error:
        _raise_if_lasting(error, path)
        raise
    except ValueError as error:
        raise UnreadableError(f"{path!r} is not a valid file name") from error
    if not stat.S_ISREG((found := os.fstat(descriptor)).st_mode):
        os.close(descriptor)
        raise UnreadableError(f"{path}: it is not a regular file")
    return descriptor, found.st_size


def open_binary(path: StrPath) -> BinaryIO:
    if not storage.source_of(os.fspath(path)):
        return open(open_descriptor(path)[0], "rb")
    file = RandomAccess(os.fspath(path))
    return as_file(file.read, file.size)


class RandomAccess:
    """A file, an object or an archive's member, open for reading at any position."""

    def __init__(self, path: str) -> None:
        self._path, self._source = path, storage.source_of(path)
        if not self._source:
            self._descriptor, self.size = open_descriptor(path)
            return
        try:
            self._place = self._source.place(path)
        except OSError as error:
            _raise_if_lasting(error, path)
            raise
        self.size = self._place.size

    def read(self, start: int, count: int) -> bytes:
        """Return `count` bytes, or fewer at the end."""
        if not self._source:
            return os.pread(self._descriptor, count, start)
        try:
            return self._source.read(self._place, start, count)
        except OSError as error:
            _raise_if_lasting(error, self._path)
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if not self._source:
            os.close(self._descriptor)


def _raise_if_lasting(error: OSError, path: StrPath) -> None:
    if error.errno in _LASTING:
        raise UnreadableError(f"{path}: {_LASTING[error.errno]}") from error


def size_of(file: BinaryIO) -> int:
    at, size = file.tell(), file.seek(0, os.SEEK_END)
    file.seek(at)
    return size


def inside(folder: str, name: object) -> str:
    """The path of a file that metadata names. Only a bare name is accepted, so it cannot lead out of the folder."""
    if not isinstance(name, str) or name in ("", ".", "..") or "/" in name or "\\" in name:
        raise UnreadableError(f"the file name {name!r} is refused: it must be a plain name inside {folder}")
    return f"{folder}/{name}"


def read_text(path: StrPath, limit: int = MAX_TEXT) -> str:
    """A text file in UTF-8, UTF-16 or UTF-32, with or without a byte order mark."""
    return _decoded(read_bytes(path, limit), path)


def read_bytes(path: StrPath, limit: int = MAX_TEXT) -> bytes:
    with open_binary(path) as file:
        if (size := size_of(file)) > limit:
            raise UnreadableError(
                f"{path}: it has {size:,} bytes, and such a file may have {limit >> 20:,} MB. "
                "Check that it is the right file, or make it smaller."
            )
        return file.read()


def _decoded(content: bytes, path: StrPath) -> str:
    try:
        return content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise UnreadableError(f"{path}, line {line}: the text is not UTF-8. Save the file as UTF-8.") from error


def read_json(path: StrPath) -> Any:
    """A JSON file in Python's dialect, where NaN and Infinity are numbers."""
    from pydantic_core import from_json

    content = read_bytes(path)
    with suppress(ValueError):  # twice as fast as Python's parser, which takes more and says better what is wrong
        return from_json(content, cache_strings="keys")
    text = _decoded(content, path)
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise UnreadableError(f"{path}, line {error.lineno}: the JSON {_json_flaw(error)}") from error
    except RecursionError as error:
        raise too_deep(path) from error
    except ValueError as error:
        raise UnreadableError(f"{path}: a number may have {sys.get_int_max_str_digits():,} digits") from error


def read_json_start(path: StrPath, last: str) -> Any:
    """A JSON object's members up to the one named `last`, which may be long and is cut short."""
    from pydantic_core import from_json

    with open_binary(path) as file, suppress(ValueError, TypeError):
        if last in (start := from_json(file.read(1 << 20), allow_partial=True)):
            return start
    return read_json(path)


def too_deep(path: StrPath) -> UnreadableError:
    return UnreadableError(
        f"{path}: the JSON is nested too deeply: the limit is about {sys.getrecursionlimit():,} levels"
    )


def _json_flaw(error: json.JSONDecodeError) -> str:
    before = error.doc[max(error.pos - 200, 0) : error.pos].rstrip()
    rest = error.doc[error.pos : error.pos + 200].rstrip("\0 \t\r\n")
    if error.msg.startswith("Unterminated") or (error.msg != "Extra data" and _BEGUN.fullmatch(rest)):
        return "is cut short. Write or copy the file again."
    if "trailing comma" in error.msg or (before.endswith(",") and rest.startswith(("]", "}"))):
        return "has a comma before a closing bracket. Remove it."
    if rest.startswith(("//", "/*", "#")):
        return "has a comment, which JSON does not allow. Remove it."
    if rest.startswith(("'", "“", "‘")):
        return f'has the quotation mark {rest[0]}. Use ".'
    return f"is damaged at {rest[:20]!r} ({error.msg.removesuffix(' at')}). Correct it, or copy the file again."


def storable(text: str) -> str:
    """Text that Parquet accepts: bytes of a file name that are not UTF-8 are spelled out."""
    return text if text.isascii() else text.encode("utf-8", "backslashreplace").decode()
