"""Unpickling a file without reading its long runs of bytes, which stay in the file as blobs."""

import io
import pickle
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from tensordrift.errors import UnreadableError
from tensordrift.files import RandomAccess
from tensordrift.formats.pickle_opcodes import OF_BYTES, OF_TEXT, WIDTHS, length_after, skip_short
from tensordrift.formats.pickles import Sealed, StandIns, encode, unpickle
from tensordrift.tensors.regions import Bytes, FileRegion, cut_short

_WINDOW = 4096
_LONG = 1024  # a shorter text may be a key
_BLOCK = 1 << 18


@dataclass(slots=True, eq=False)
class Blob(Sealed):
    start: int
    size: int
    as_text: bool  # protocol 2 has no bytes: it writes each as a Latin-1 character, in UTF-8


@dataclass(frozen=True)
class TextRegion:
    """Bytes that were written as text, so that each takes one or two bytes of the file."""

    text: FileRegion
    size: int

    @property
    def path(self) -> str:
        return self.text.path

    def read(self, offset: int, count: int, *, sparse: bool = False) -> Bytes:
        first = int(np.searchsorted(self._before, offset, "right")) - 1
        stop = int(np.searchsorted(self._before, offset + count))
        start = first * _BLOCK
        text = self.text.read(start, min(stop * _BLOCK + 1, self.text.size) - start)
        leads = np.flatnonzero(_leading(text))[offset - self._before[first] :][:count]
        lead, follower = text[leads], text[np.minimum(leads + 1, len(text) - 1)]
        return np.where(lead < 0x80, lead, (lead << 6) | (follower & 0x3F))

    @cached_property
    def _before(self) -> Any:
        """How many characters begin before each block of the text. One pass finds out."""
        blocks = (self.text.read(at, min(_BLOCK, self.text.size - at)) for at in range(0, self.text.size, _BLOCK))
        before = np.cumsum([0, *(np.count_nonzero(_leading(block)) for block in blocks)])
        if before[-1] != self.size:
            raise UnreadableError(f"{self.path}: an array is damaged: it has {before[-1]:,} bytes of {self.size:,}")
        return before


def unpickle_lazily(path: str, stand_ins: StandIns, start: int = 0) -> Any:
    """The pickle in a file, with a Blob in place of each long bytes or text."""
    with RandomAccess(path) as file:
        skeleton, blobs = _skim(file, path, start)
    passing = {"_codecs.encode": lambda text, encoding: text if isinstance(text, Blob) else encode(text, encoding)}
    return unpickle(skeleton, path, {**stand_ins, **passing}, blobs.__getitem__)


def _skim(file: RandomAccess, path: str, at: int) -> tuple[io.BytesIO, list[Blob]]:
    """A copy of the pickle with no frames, in which each blob is a persistent id."""
    skeleton, end = io.BytesIO(), file.size
    blobs: list[Blob] = []
    while True:
        window = file.read(at, _WINDOW + 9)  # with room for a last opcode and its length
        plain = skip_short(window, 0, _WINDOW)
        skeleton.write(window[:plain])
        opcode, at = window[plain : plain + 1], at + plain
        if opcode not in WIDTHS:
            if plain and opcode != pickle.STOP:  # the window may end inside an opcode
                continue
            skeleton.write(window[plain:])  # the end; or damage, which the unpickler will name
            skeleton.seek(0)
            return skeleton, blobs
        start, size = at + 1 + WIDTHS[opcode], length_after(window, plain)
        if start + size > end:
            raise cut_short(path, end, start + size)
        if opcode in OF_BYTES or (opcode in OF_TEXT and size >= _LONG):
            skeleton.write(pickle.BININT + len(blobs).to_bytes(4, "little") + pickle.BINPERSID)
            blobs.append(Blob(start, size, opcode in OF_TEXT))
        elif opcode != pickle.FRAME:
            skeleton.write(file.read(at, start + size - at))
        at = start + size


def _leading(text: Bytes) -> Any:
    return text & 0xC0 != 0x80
