"""Opening users' files: never blocking on a pipe, never leaving a dump's folder, and naming what went wrong."""

import errno
import json
import os
import stat
from typing import Any, BinaryIO

from tensordrift.errors import UnreadableError

StrPath = str | os.PathLike[str]

# Trying again cannot cure these. Any other OSError may pass, so it is left for the caller to retry.
_LASTING = {
    errno.ENOENT: "the file is missing",
    errno.ENOTDIR: "the file is missing",
    errno.EACCES: "no permission to read it",
    errno.EPERM: "no permission to read it",
    errno.ELOOP: "it is a link that leads in a circle",
    errno.ENAMETOOLONG: "its name is too long",
    errno.ENXIO: "it is not a regular file",
}


def open_descriptor(path: StrPath) -> int:
    """Open a regular file for reading. The caller closes it."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except OSError as error:
        if error.errno in _LASTING:
            raise UnreadableError(f"{path}: {_LASTING[error.errno]}") from error
        raise
    except ValueError as error:
        raise UnreadableError(f"{path!r} is not a valid file name") from error
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        os.close(descriptor)
        raise UnreadableError(f"{path}: it is not a regular file")
    return descriptor


def open_binary(path: StrPath) -> BinaryIO:
    return open(open_descriptor(path), "rb")


def inside(folder: str, name: object) -> str:
    """The path of a file that metadata names. Only a bare name is accepted, so it cannot lead out of the folder."""
    if not isinstance(name, str) or name in ("", ".", "..") or "/" in name or "\\" in name:
        raise UnreadableError(f"the file name {name!r} is refused: it must be a plain name inside {folder}")
    return f"{folder}/{name}"


def read_text(path: StrPath) -> str:
    """A text file in UTF-8, UTF-16 or UTF-32, with or without a byte order mark."""
    with open_binary(path) as file:
        content = file.read()
    try:
        return content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise UnreadableError(f"{path}, line {line}: the text is not UTF-8. Save the file as UTF-8.") from error


def read_json(path: StrPath) -> Any:
    """A JSON file in Python's dialect, where NaN and Infinity are numbers."""
    text = read_text(path)
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        cut = error.pos >= len(text.rstrip()) - len("-Infinity") or error.msg.startswith("Unterminated")
        cause = "the JSON is cut short" if cut else f"the JSON is damaged ({error.msg})"
        raise UnreadableError(f"{path}, line {error.lineno}: {cause}. Write or copy the file again.") from error
    except (RecursionError, ValueError) as error:
        raise UnreadableError(f"{path}: the JSON is nested too deeply or holds an oversized number") from error


def storable(text: str) -> str:
    """Text that Parquet accepts: bytes of a file name that are not UTF-8 are spelled out."""
    return text if text.isascii() else text.encode("utf-8", "backslashreplace").decode()
