"""A look through a pickle before it is loaded: Python sets 16 bytes aside for each number up to a memo's highest.

One damaged byte can so ask for 60 GB.
"""

import io
import mmap
import pickle
import pickletools
import re
from functools import lru_cache
from typing import IO

_SMALL = 1024
_ARGUMENTS = {ord(opcode.code): opcode.arg.n if opcode.arg else 0 for opcode in pickletools.opcodes}
_LENGTHS = {
    pickletools.TAKEN_FROM_ARGUMENT1: 1,
    pickletools.TAKEN_FROM_ARGUMENT4: 4,
    pickletools.TAKEN_FROM_ARGUMENT4U: 4,
    pickletools.TAKEN_FROM_ARGUMENT8U: 8,
}
_PUTS = pickle.PUT + pickle.LONG_BINPUT


def _opcodes(size: int) -> bytes:
    codes = bytes(code for code, own in _ARGUMENTS.items() if own == size and code not in _PUTS + pickle.STOP + b"ci")
    return b"[%s]" % re.escape(codes)


# A run of opcodes whose argument has no length before it. A memo's number is below 2**24, or of seven digits.
_RUN = re.compile(
    rb"(?:%s|r...\x00|p\d{1,7}\n|[ci][^\n]*\n[^\n]*\n|%s[^\n]*\n)*+"
    % (b"|".join(b"%s.{%d}" % (_opcodes(size), size) for size in (0, 1, 2, 4, 8)), _opcodes(pickletools.UP_TO_NEWLINE)),
    re.DOTALL,
)


def has_sane_memo(file: IO[bytes]) -> bool:
    """Of the next pickle in a file. Other damage is left for the unpickler to name."""
    if isinstance(file, io.BytesIO):
        content = file.getvalue()
        return (_is_sane_again if len(content) < _SMALL else _is_sane)(content, file.tell())
    if not file.read(1):
        return True
    with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped:
        return _is_sane(mapped, file.seek(-1, io.SEEK_CUR))


def _is_sane(content: bytes | mmap.mmap, at: int) -> bool:
    while at < len(content) and (run := _RUN.match(content, at)) and (at := run.end()) < len(content):
        width = _LENGTHS.get(_ARGUMENTS.get(content[at], 0))
        if width is None:
            return content[at] not in _PUTS or at + 5 > len(content)
        at += 1 + width + int.from_bytes(content[at + 1 : at + 1 + width], "little")
    return True


_is_sane_again = lru_cache(maxsize=1024)(_is_sane)  # tensors of one dtype and shape have the same pickle
