"""Stepping through a pickle's opcodes without loading it."""

import io
import pickle
import pickletools
import re
from collections import defaultdict
from functools import cache, lru_cache
from typing import IO

# The opcodes whose argument can be long, with the width of its length.
OF_TEXT = {pickle.BINUNICODE: 4, pickle.BINUNICODE8: 8}
OF_BYTES = {pickle.BINBYTES: 4, pickle.BINBYTES8: 8, pickle.BYTEARRAY8: 8, pickle.BINSTRING: 4}
WIDTHS = {**OF_TEXT, **OF_BYTES, pickle.LONG4: 4, pickle.FRAME: 8}
_MEMO_NUMBERS = {pickle.LONG_BINPUT: rb"...\x00", pickle.PUT: rb"\d{1,7}\n"}  # below 2**24, or of seven digits
_SMALL = 1024
_STEP = 1 << 13
_TAKE_LINES = {
    each.code.encode("latin1") for each in pickletools.opcodes if each.arg and each.arg.n == pickletools.UP_TO_NEWLINE
}


def skip_short(content: bytes, start: int, stop: int) -> int:
    """Where a run of whole opcodes with short arguments ends. A loop in Python would take ten times as long."""
    return found.end() if (found := _short_run().match(content, start, stop)) else start


def length_after(content: bytes, at: int) -> int:
    """Of the argument of an opcode in WIDTHS. A frame only groups the opcodes that follow it."""
    opcode = content[at : at + 1]
    return 0 if opcode == pickle.FRAME else int.from_bytes(content[at + 1 : at + 1 + WIDTHS[opcode]], "little")


def has_sane_memo(file: IO[bytes]) -> bool:
    """Of the next pickle in a file. Other damage is left for the unpickler to name.

    Python sets 16 bytes aside for each number up to a memo's highest, so one damaged byte can ask for 60 GB.
    """
    if isinstance(file, io.BytesIO):
        content = file.getvalue()
        return (_is_sane_again if len(content) < _SMALL else _is_sane)(content, file.tell())
    start, content, end = file.tell(), b"", 0
    # Tensors may follow it, so the file is read in growing steps, and only as far as the pickle goes.
    while _may_go_on(content, end) and (more := file.read(len(content) + _STEP)):
        end = _end(content := content + more, 0)
    file.seek(start)
    return _is_sane(content, end)


def _end(content: bytes, at: int) -> int:
    """Return where the opcodes end that can be passed over: at the last one, at damage, or at a cut."""
    while at < len(content):
        at = skip_short(content, at, len(content))
        if (opcode := content[at : at + 1]) not in WIDTHS:
            break
        at += 1 + WIDTHS[opcode] + length_after(content, at)
    return at


def _may_go_on(content: bytes, end: int) -> bool:
    is_line = content[end : end + 1] in _TAKE_LINES and content.count(b"\n", end) < 2
    return content[end : end + 1] != pickle.STOP and (is_line or end + _SMALL > len(content))


def _is_sane(content: bytes, at: int) -> bool:
    end = _end(content, at)
    return content[end : end + 1] not in _MEMO_NUMBERS or end + 5 > len(content)


_is_sane_again = lru_cache(maxsize=1024)(_is_sane)  # tensors of one dtype and shape have the same pickle


@cache
def _short_run() -> re.Pattern[bytes]:
    def counted(width: int, below: int) -> bytes:
        return b"(?:%s)" % b"|".join(b"%s.{%d}" % (re.escape(n.to_bytes(width, "little")), n) for n in range(below))

    special = {pickle.BINUNICODE: counted(4, 100), **dict.fromkeys((pickle.GLOBAL, pickle.INST), rb"[^\n]*\n" * 2)}
    of_size = {pickletools.UP_TO_NEWLINE: rb"[^\n]*\n", pickletools.TAKEN_FROM_ARGUMENT1: counted(1, 256)}
    by_argument = defaultdict(list)
    for opcode in pickletools.opcodes:
        code, size = opcode.code.encode("latin1"), opcode.arg.n if opcode.arg else 0
        if code in special or code not in (*WIDTHS, pickle.STOP):
            argument = special.get(code) or _MEMO_NUMBERS.get(code) or of_size.get(size, b"." * size)
            by_argument[argument].append(rb"\x%02x" % code[0])
    shortest_first = sorted(by_argument.items(), key=lambda item: len(item[0]))  # as they are the most common
    choices = b"|".join(b"[%s]%s" % (b"".join(codes), argument) for argument, codes in shortest_first)
    # Before Python 3.11.5, `++` ends wherever its last try gave up. A last choice that fails at once keeps it in step.
    return re.compile(b"(?:%s|(?!))++" % choices, re.DOTALL)
