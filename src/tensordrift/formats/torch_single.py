"""Archives of torch.save that hold one tensor, as dumpers and distributed checkpoints write by the thousand.

Parsing an archive costs several times as much as measuring a small tensor. But two that are equally long, and
begin alike but for their own names, have the same layout.
"""

import numpy as np

from tensordrift.errors import UnreadableError
from tensordrift.files import RandomAccess
from tensordrift.formats import torch_save
from tensordrift.formats.archives import Archive
from tensordrift.formats.region_files import as_file
from tensordrift.tensors import dtypes
from tensordrift.tensors.deferred import SMALL_BYTES
from tensordrift.tensors.regions import FileRegion, MemoryRegion
from tensordrift.tensors.taken import Held
from tensordrift.tensors.views import Stored, View

_HEAD = 2048
_NAME_AT = 30  # in a ZIP member's header
_END, _END_LENGTH = b"PK\x05\x06", 22
_MOST_LAYOUTS = 4096

_Likeness = tuple[int, bytes]
_LAYOUTS: dict[_Likeness | None, tuple[Stored, int]] = {}  # a view of one such file, and where its storage begins


def open_tensor(path: str, inner: FileRegion | None = None) -> View:
    """Of a file, or of an archive inside it. A small one is read whole, here and now, which saves opening it again."""
    size, head, end = _ends(path, inner)
    likeness = _likeness(size, head) if end.startswith(_END) else None
    if known := _LAYOUTS.get(likeness):
        view, start = known
        if len(head) == size and not (inner or view.big_endian or 0 in view.shape):
            dtype = dtypes.to_numpy(view.dtype)
            strides = [stride * dtype.itemsize for stride in view.strides]
            return Held(view.dtype, view.shape, np.ndarray(view.shape, dtype, head, start + view.offset, strides))
        region = MemoryRegion(path, head) if len(head) == size else inner or FileRegion(path, 0, size)
        return Stored(view.dtype, view.shape, region, start + view.offset, view.strides, view.big_endian)
    parsed = _parsed(path, inner)
    if likeness and isinstance(parsed, Stored) and isinstance(parsed.region, FileRegion):
        # What was seen must be all that the layout rests on.
        start = parsed.region.start - (inner.start if inner else 0)
        if start <= _HEAD and b"/byteorder" in likeness[1] and len(_LAYOUTS) < _MOST_LAYOUTS:
            _LAYOUTS[likeness] = parsed, start
    return parsed


def _ends(path: str, inner: FileRegion | None) -> tuple[int, bytes, bytes]:
    """An archive's size, its first bytes, which are all of a small one, and its last."""
    with RandomAccess(path) as file:
        start, size = (inner.start, inner.size) if inner else (0, file.size)
        if size <= SMALL_BYTES + _HEAD:
            content = file.read(start, size)
            return len(content), content, content[-_END_LENGTH:]
        return size, file.read(start, _HEAD), file.read(start + size - _END_LENGTH, _END_LENGTH)


def _likeness(size: int, head: bytes) -> _Likeness | None:
    """An archive's size, and all that comes before its first storage, less the archive's name."""
    name = head[_NAME_AT : head.find(b"/data.pkl", 0, _HEAD) + 1]
    storage = head.find(name + b"data/0", 0, _HEAD)
    # A local header may give the storage's checksum, and then no two files are alike. torch.save gives none.
    return (size, head[:storage].replace(name, b"/")) if name and storage >= 0 else None


def _parsed(path: str, inner: FileRegion | None) -> View:
    archive = inner and Archive(as_file(inner), path, inner.start)
    entries = list((torch_save.load_archive(archive, path) if archive else torch_save.load(path)).entries())
    if len(entries) == 1 and entries[0].view:
        return entries[0].view
    reasons = [entry.damage or f"{path}: refused: {entry.skip}" for entry in entries if entry.damage or entry.skip]
    raise UnreadableError(reasons[0] if reasons else f"{path}: it does not hold exactly one tensor")
