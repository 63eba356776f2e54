"""Paths that users give: made absolute, and checked before any work is done."""

import os
from collections.abc import Collection, Sequence
from pathlib import Path

from tensordrift.errors import InputError
from tensordrift.files import StrPath


def absolute(path: StrPath) -> str:
    try:
        return os.path.abspath(os.path.expanduser(path))
    except FileNotFoundError as error:
        raise InputError(f"{path} lies in the current folder, which has been removed. Change to another.") from error


def existing(path: StrPath, what: str, wanted: str = "a dump's folder, a step, a rank or one file") -> str:
    if not os.fspath(path):
        raise InputError(f"The path of the {what} is empty. Give {wanted}.")
    try:
        os.stat(found := absolute(path))
    except PermissionError as error:
        raise InputError(f"There is no permission to reach the {what} {found}. Ask its owner for that.") from error
    except (OSError, ValueError) as error:
        raise InputError(f"The {what} {found} does not exist. Give {wanted}.") from error
    return found


def output_file(path: StrPath, suffixes: Collection[str]) -> Path:
    file = Path(absolute(path))
    if file.suffix.lower() not in suffixes or os.path.isdir(file):
        raise InputError(f"Cannot write {file}. Give a file whose name ends in {', '.join(suffixes)}.")
    return file


def output_folder(path: StrPath, dumps: Sequence[str]) -> Path:
    folder = Path(absolute(path))
    for dump in dumps:
        if Path(os.path.realpath(folder)).is_relative_to(os.path.realpath(dump)):
            raise InputError(f"The output folder {folder} lies inside the dump {dump}. Choose one outside it.")
    return folder


def make_folder(folder: StrPath) -> None:
    try:
        os.makedirs(folder, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror}. Choose another output folder.") from error
