"""The boxes of a PyTorch distributed checkpoint. Each is a whole torch.save archive inside a rank's file."""

import io
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import BinaryIO, NamedTuple, cast

from tensordrift.errors import UnreadableError
from tensordrift.files import open_binary
from tensordrift.formats import torch_save
from tensordrift.formats.archives import Archive
from tensordrift.tensors.boxes import Box, Shape
from tensordrift.tensors.regions import FileRegion
from tensordrift.tensors.views import Array, Stored, View


class _Layout(NamedTuple):
    head: bytes  # all of an archive that comes before its tensor's bytes
    view: Stored


# Reading an archive's directory and pickle costs more than measuring a small tensor, and most archives begin alike.
_LAYOUTS: dict[tuple[str, Shape, int], _Layout] = {}
_MOST_LAYOUTS, _LONGEST_HEAD = 1024, 4096


@dataclass(frozen=True)
class Item(View):
    """One box, as an archive inside a rank's file."""

    archive: FileRegion

    def read(self, box: Box) -> Array:
        return self._opened.read(box)

    def paths(self) -> Iterator[str]:
        yield self.archive.path

    @cached_property
    def _opened(self) -> View:
        archive, alike = self.archive, (self.dtype, self.shape, self.archive.size)
        if (known := _LAYOUTS.get(alike)) and archive.read(0, len(known.head)).tobytes() == known.head:
            region = FileRegion(archive.path, archive.start + len(known.head), known.view.region.size)
            return replace(known.view, region=region)
        view = self._parsed()
        if isinstance(view, Stored) and isinstance(view.region, FileRegion):
            length = view.region.start - archive.start
            if length <= _LONGEST_HEAD and len(_LAYOUTS) < _MOST_LAYOUTS:
                _LAYOUTS[alike] = _Layout(archive.read(0, length).tobytes(), view)
        return view

    def _parsed(self) -> View:
        path = self.archive.path
        stale = "The metadata may be stale: save again into an empty folder."
        try:
            with open_binary(path) as file:
                archive = Archive(cast("BinaryIO", _Window(file, self.archive)), path, self.archive.start)
                views = [entry.view for entry in torch_save.load_archive(archive, path).entries()]
        except UnreadableError as error:
            raise UnreadableError(f"{error} (at byte {self.archive.start:,}) {stale}") from error
        if len(views) != 1 or not (view := views[0]) or (view.dtype, view.shape) != (self.dtype, self.shape):
            raise UnreadableError(f"{path}: byte {self.archive.start:,} is no {self.dtype} {list(self.shape)}. {stale}")
        return view


class _Window(io.RawIOBase):
    """A region of an open file, as a file of its own."""

    def __init__(self, file: BinaryIO, region: FileRegion) -> None:
        self._descriptor, self._region, self._at = file.fileno(), region, 0

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = max((0, self._at, self._region.size)[whence] + offset, 0)
        return self._at

    def read(self, size: int = -1) -> bytes:
        left = max(self._region.size - self._at, 0)
        content = os.pread(self._descriptor, left if size < 0 else min(size, left), self._region.start + self._at)
        self._at += len(content)
        return content
