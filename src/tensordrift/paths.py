"""Paths that users give: made absolute, and checked before any work is done."""

import os
import re
from collections.abc import Collection, Sequence
from pathlib import Path

from tensordrift import storage
from tensordrift.errors import InputError
from tensordrift.files import StrPath

_URL = re.compile(r"([a-zA-Z][a-zA-Z0-9+.-]+):(?://?|$)(.*)", re.DOTALL)  # pathlib drops slashes
_DUMP = "a dump's folder, a step, a rank or one file"
_BUCKET = re.compile(r"[\w.-]+(/.*)?", re.ASCII | re.DOTALL)


def is_url(path: str) -> bool:
    return bool(_URL.fullmatch(path))


def location(path: StrPath) -> str:
    """Return an absolute path, or a URL in S3. Any other URL is refused."""
    if not (url := _URL.fullmatch(os.fspath(path))):
        return absolute(path)
    if url[1].lower() != "s3" or not _BUCKET.fullmatch(url[2]):
        raise InputError(f"Cannot use {url[1]}://{url[2]}. Give a local path, or a URL such as s3://bucket/folder.")
    return storage.resolved(f"s3://{url[2]}")


def absolute(path: StrPath) -> str:
    """Return an absolute path, for what can only be local. A URL is refused."""
    if url := _URL.fullmatch(os.fspath(path)):
        raise InputError(f"Cannot use the URL {url[1]}://{url[2]} here. Give a local path.")
    try:
        return os.path.abspath(os.path.expanduser(path))
    except FileNotFoundError as error:
        raise InputError(f"{path} lies in the current folder, which has been removed. Change to another.") from error


def existing(path: StrPath, what: str, wanted: str = _DUMP) -> str:
    """Return the absolute path of a local file or folder."""
    if not os.fspath(path):
        raise InputError(f"The path of the {what} is empty. Give {wanted}.")
    try:
        os.stat(found := absolute(path))
    except PermissionError as error:
        raise InputError(f"There is no permission to reach the {what} {found}. Ask its owner for that.") from error
    except (OSError, ValueError) as error:
        raise InputError(f"The {what} {found} does not exist. Give {wanted}.") from error
    return found


def existing_dump(path: StrPath, what: str, wanted: str = _DUMP) -> str:
    """Return the location of a dump, which may lie in S3 or in an archive."""
    found = location(path)
    try:
        if storage.archive_of(found) or (storage.is_remote(found) and storage.exists(found)):
            return found
    except OSError as error:
        raise InputError(f"The {what} {found} cannot be read: {error.strerror}.") from error
    if storage.is_remote(found):
        raise InputError(f"The {what} {found} does not exist. Give {wanted}.")
    return existing(path, what, wanted)


def output_file(path: StrPath, suffixes: Collection[str]) -> Path:
    file = Path(absolute(path))
    if file.suffix.lower() not in suffixes or os.path.isdir(file):
        raise InputError(f"Cannot write {file}. Give a file whose name ends in {', '.join(suffixes)}.")
    return file


def output_folder(path: StrPath, dumps: Sequence[str]) -> Path:
    folder = Path(absolute(path))
    for dump in dumps:
        if Path(os.path.realpath(folder)).is_relative_to(storage.resolved(dump)):
            raise InputError(f"The output folder {folder} lies inside the dump {dump}. Choose one outside it.")
    return folder


def make_folder(folder: StrPath) -> None:
    try:
        os.makedirs(folder, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror}. Choose another output folder.") from error
