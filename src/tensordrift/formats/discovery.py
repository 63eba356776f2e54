"""Telling which format a path holds. A new format adds its `find` to FINDERS, and nothing anywhere else."""

from collections.abc import Callable

from tensordrift import storage
from tensordrift.errors import InputError
from tensordrift.formats import capture, folders, loose, transformers_debugger
from tensordrift.formats.ascend import finding as ascend
from tensordrift.formats.atb import finding as atb
from tensordrift.formats.msprobe import layout as msprobe
from tensordrift.formats.polygraphy import results as polygraphy
from tensordrift.formats.records import Dump, Part
from tensordrift.formats.sglang import finding as sglang
from tensordrift.settings import Settings
from tensordrift.vocabulary import Side

# Each returns None for a path that is not of its format. Loose files come last, as other formats contain such files.
FINDERS: tuple[Callable[[str, Side, Settings], Dump | None], ...] = (
    transformers_debugger.find_file,  # msprobe would take its name for that of a debug.json
    polygraphy.find,
    atb.find,
    msprobe.find,
    capture.find,
    ascend.find,
    sglang.find,
    transformers_debugger.find,
    loose.find,
)


def discover(path: str, side: Side, settings: Settings, noun: str | None = None) -> Dump:
    """Return the parts of the dump at an absolute path. No tensor is read. Messages call it `noun`, or by its side."""
    path = folders.opened(path, noun or side)
    for find in FINDERS:
        if dump := find(path, side, settings):
            _refuse_rivals(dump)
            return dump
    if storage.is_folder(path) and not storage.names(path):
        raise InputError(f"The {noun or side} {path} is an empty folder. Check that the run dumped into it.")
    raise InputError(
        f"The {noun or side} {path} holds no dumps. Expected msprobe's dump.json or debug.json, a capture, "
        "Ascend dumps, those of ATB, SGLang, Polygraphy or transformers' debugger, or tensors in files ending in "
        f"{', '.join(loose.READERS)}. Raw bytes under another suffix need raw_files in --config."
    )


def _refuse_rivals(dump: Dump) -> None:
    """No number stands for 0, so a folder without one can be the rival of a numbered folder too."""
    seen: dict[object, Part] = {}
    for part in dump.parts:
        if (other := seen.setdefault((part.step or 0, part.rank or 0, part.model), part)) is not part:
            raise folders.several_runs(dump.path, other.path, part.path, "step and rank")
