"""Telling which format a path holds. A new format adds its `find` to FINDERS, and nothing anywhere else."""

import os
from collections.abc import Callable

from tensordrift.errors import InputError
from tensordrift.formats import capture, loose
from tensordrift.formats.ascend import finding as ascend
from tensordrift.formats.msprobe import layout as msprobe
from tensordrift.formats.records import Dump
from tensordrift.settings import Settings
from tensordrift.vocabulary import Side

# Each returns None for a path that is not of its format. Loose files come last, as other formats contain such files.
FINDERS: tuple[Callable[[str, Side, Settings], Dump | None], ...] = (
    msprobe.find,
    capture.find,
    ascend.find,
    loose.find,
)


def discover(path: str, side: Side, settings: Settings) -> Dump:
    """The parts of the dump at an absolute path. Only folders are listed; no file is opened."""
    for find in FINDERS:
        if dump := find(path, side, settings):
            return dump
    if os.path.isdir(path) and not os.listdir(path):
        raise InputError(f"The {side} {path} is an empty folder. Check that the run dumped into it.")
    raise InputError(
        f"The {side} {path} holds no dumps. Expected msprobe's dump.json or debug.json, a capture, Ascend dumps, "
        f"or files ending in {', '.join(loose.READERS)}."
    )
