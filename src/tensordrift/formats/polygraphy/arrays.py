"""The arrays in a Polygraphy file: whole .npy, .npz or torch.save files, as base64 or, long ago, as Latin-1 text."""

import binascii
import json
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from tensordrift.errors import UnreadableError
from tensordrift.formats import archives, npy, torch_save
from tensordrift.formats.entries import Entry
from tensordrift.formats.polygraphy.skimming import Text
from tensordrift.formats.region_files import as_file
from tensordrift.tensors.boxes import squeezed
from tensordrift.tensors.regions import Bytes, FileRegion, Region
from tensordrift.tensors.views import View, is_shape


def view_of(value: Any, path: str) -> View:
    """Objects are told by their keys, as releases differ in what they call each type, and in how they say it."""
    match value:
        case {"values": inner}:
            return view_of(inner, path)
        case {"array": Text() as text}:
            return _array(_decoded(text))
        case {"tensor": Text() as text}:
            return _tensor(_decoded(text))
        case {"array": inner, "shape": shape} if is_shape(shape):
            view = view_of(inner, path)
            if squeezed(view.shape) == squeezed(tuple(shape)):
                return view
            raise UnreadableError(
                f"{path}: an array of shape {shape} was saved as a buffer of shape {list(view.shape)}, in a vectorised "
                "format that the file does not name. Give that output a linear format."
            )
    raise UnreadableError(f"{path}: an output is not an array: Polygraphy saves one as `array` or `tensor`")


def _array(content: Region) -> View:
    if content.read(0, min(content.size, len(archives.MAGIC))).tobytes() != archives.MAGIC:
        return npy.npy_view(content)
    archive = _Archive(content)
    return npy.npy_view(archive.region(next(iter(archive.names), "arr_0.npy")))


def _tensor(content: Region) -> View:
    match list(torch_save.load_archive(_Archive(content), content.path).entries()):
        case [Entry(view=View() as view)]:
            return view
        case [Entry(damage=str(damage))]:
            raise UnreadableError(damage)
    raise UnreadableError(f"{content.path}: an output of it holds something other than one tensor")


def _decoded(text: Text) -> Region:
    spelling = text.spelling
    if text.escaped:
        return _Escaped(spelling)
    if spelling.size % 4 or not spelling.size:
        raise _damaged(spelling, "its base64 is cut short")
    return _Base64(spelling, spelling.size // 4 * 3 - spelling.read(spelling.size - 2, 2).tobytes().count(b"="))


def _damaged(spelling: FileRegion, cause: object) -> UnreadableError:
    return UnreadableError(f"{spelling.path}: the array at byte {spelling.start:,} is damaged: {cause}")


@dataclass(frozen=True)
class _Base64:
    """Four characters spell three bytes, so any run of them is decoded by itself."""

    spelling: FileRegion
    size: int

    @property
    def path(self) -> str:
        return self.spelling.path

    def read(self, offset: int, count: int, *, sparse: bool = False) -> Bytes:
        first, stop = offset // 3, -(-(offset + count) // 3)
        try:
            content = binascii.a2b_base64(self.spelling.read(4 * first, 4 * (stop - first)).data, strict_mode=True)
            return np.frombuffer(content, np.uint8, count, offset % 3)
        except ValueError as error:
            raise _damaged(self.spelling, f"it is not base64 ({error})") from error


@dataclass(frozen=True, eq=False)
class _Escaped:
    """Characters of unequal widths, so all are decoded at once."""

    spelling: FileRegion

    @property
    def path(self) -> str:
        return self.spelling.path

    @property
    def size(self) -> int:
        return len(_unescaped(self))

    def read(self, offset: int, count: int, *, sparse: bool = False) -> Bytes:
        return np.frombuffer(_unescaped(self), np.uint8, count, offset)


@lru_cache(maxsize=2)  # a target and its golden
def _unescaped(region: _Escaped) -> bytes:
    try:
        text: str = json.loads(b'"%s"' % region.spelling.read(0, region.spelling.size).tobytes())
        is_latin = text.startswith(("\x93NUMPY", archives.MAGIC.decode()))
        return text.encode("latin-1") if is_latin else binascii.a2b_base64(text, strict_mode=True)
    except ValueError as error:
        raise _damaged(region.spelling, f"{error!s:.80}") from error


@dataclass(frozen=True)
class _Member:
    archive: Region
    start: int
    size: int

    @property
    def path(self) -> str:
        return self.archive.path

    def read(self, offset: int, count: int, *, sparse: bool = False) -> Bytes:
        return self.archive.read(self.start + offset, count)


class _Archive(archives.Archive):
    """An archive that is a region, and no file."""

    def __init__(self, content: Region) -> None:
        super().__init__(as_file(content), content.path)
        self._content = content

    def region(self, name: str) -> Region:
        found = super().region(name)
        if not isinstance(found, FileRegion):
            raise UnreadableError(f"{found.path}: an array in it is compressed, which Polygraphy never does")
        return _Member(self._content, found.start, found.size)
