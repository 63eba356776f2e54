"""Files of torch.save that hold one tensor, as dumpers write by the thousand.

Parsing an archive costs several times as much as measuring a small tensor. But two files that are equally long, and
begin alike but for their own names, have the same layout.
"""

import os

from tensordrift.errors import UnreadableError
from tensordrift.files import open_descriptor
from tensordrift.formats import torch_save
from tensordrift.tensors.regions import FileRegion
from tensordrift.tensors.views import Stored, View

_HEAD = 2048
_NAME_AT = 30  # in a ZIP member's header
_END, _END_LENGTH = b"PK\x05\x06", 22
_MOST_LAYOUTS = 4096
_LAYOUTS: dict[tuple[int, bytes], tuple[Stored, FileRegion]] = {}


def open_tensor(path: str) -> View:
    likeness = _likeness(path)
    if likeness and likeness in _LAYOUTS:
        view, region = _LAYOUTS[likeness]
        own = FileRegion(path, region.start, region.size)
        return Stored(view.dtype, view.shape, own, view.offset, view.strides, view.big_endian)
    parsed = _parsed(path)
    if likeness and isinstance(parsed, Stored) and isinstance(parsed.region, FileRegion):
        # What was seen must be all that the layout rests on.
        seen = parsed.region.start <= _HEAD and b"/byteorder" in likeness[1]
        if seen and len(_LAYOUTS) < _MOST_LAYOUTS:
            _LAYOUTS[likeness] = parsed, parsed.region
    return parsed


def _likeness(path: str) -> tuple[int, bytes] | None:
    """A whole archive's size, and all that comes before its first storage, less the archive's name."""
    descriptor = open_descriptor(path)
    try:
        size = os.lseek(descriptor, 0, os.SEEK_END)
        head, end = os.pread(descriptor, _HEAD, 0), os.pread(descriptor, len(_END), max(size - _END_LENGTH, 0))
    finally:
        os.close(descriptor)
    name = head[_NAME_AT : head.find(b"/data.pkl") + 1]
    storage = head.find(name + b"data/0")
    if end != _END or not name or storage < 0:
        return None
    # A local header may give the storage's checksum, and then no two files are alike. torch.save gives none.
    return size, head[:storage].replace(name, b"/")


def _parsed(path: str) -> View:
    entries = list(torch_save.load(path).entries())
    if len(entries) == 1 and entries[0].view:
        return entries[0].view
    reasons = [entry.damage or f"{path}: refused: {entry.skip}" for entry in entries if entry.damage or entry.skip]
    raise UnreadableError(reasons[0] if reasons else f"{path}: it does not hold exactly one tensor")
