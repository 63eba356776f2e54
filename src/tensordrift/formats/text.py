"""Tensors that were printed, as numpy.savetxt and printf do it: one value, or one row, a line."""

import io
import re
from decimal import Decimal
from functools import partial

import numpy as np

from tensordrift.errors import UnreadableError
from tensordrift.files import read_text
from tensordrift.formats.entries import Entry
from tensordrift.tensors.deferred import Deferred
from tensordrift.tensors.regions import MemoryRegion
from tensordrift.tensors.views import Array, View, stored

SUFFIXES = (".txt", ".csv")

_NUMBER = r"[-+]?(?:(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:e[-+]?[0-9]{1,4})?|nan|inf(?:inity)?)"
_ROW = re.compile(rf"{_NUMBER}(?:\s+{_NUMBER})*", re.IGNORECASE)
_SEPARATORS = str.maketrans(',;|"\r\xa0', "    \n ")
_DECIMAL_COMMA = re.compile(r"[0-9],[0-9]")
_COMMENT = re.compile(r"#(?!N/A|DIV/0!|NUM!|VALUE!|REF!|NAME\?).*")  # a spreadsheet's errors stand for values
_TITLE_LINES = 3
_HEAD = 4096  # characters
_SAMPLES = 16  # stretches of the text, whose digits stand for all
_COARSEST = 1 / 64  # a round-off at which the limits would let a quarter of a tensor be wrong
_FEW = 10  # distinct values


def is_numbers(head: str) -> bool:
    """Return whether a text begins as a tensor: with a row of numbers, or with a title above one number a line."""
    rows = [row for _, row in _rows(head[: head.rfind("\n")] if len(head) >= _HEAD // 4 and "\n" in head else head)]
    first = next((at for at, row in enumerate(rows[: _TITLE_LINES + 1]) if _is_row(row)), None)
    if first is None:
        return False
    return first == 0 or (len(rows) > first + 1 and all(_is_row(row) and len(row.split()) == 1 for row in rows[first:]))


def entry(path: str) -> Entry:
    """Return a file's tensor. It is parsed again when it is measured, so that a plan holds no values."""
    body, values = _parsed(path)
    if values.dtype.kind == "i":
        dtype, round_off = "int64", None
    else:
        dtype, round_off = _precision(path, body, values[np.isfinite(values)])
    view = Deferred(dtype, values.shape, path, partial(_open, dtype))
    return Entry("", view, round_off=round_off, is_flat=True)


def _open(dtype: str, path: str) -> View:
    values = _parsed(path)[1]
    return stored(MemoryRegion(path, values.astype(dtype).tobytes()), dtype, values.shape)


def _rows(text: str) -> list[tuple[int, str]]:
    """Return the lines that hold something, with their numbers, and with spaces for separators."""
    lines = enumerate(_COMMENT.sub("", text.replace("\r\n", "\n").translate(_SEPARATORS)).split("\n"), 1)
    return [(number, line.strip()) for number, line in lines if line.strip()]


def _is_row(row: str) -> bool:
    """A long row may have been cut in the middle of a number."""
    return bool(_ROW.fullmatch(row if len(row) < _HEAD // 8 else row[: _HEAD // 8].rpartition(" ")[0].strip()))


def _parsed(path: str) -> tuple[str, Array]:
    """Return the text from its first number on, and its values."""
    text = read_text(path)
    first = next((number for number, row in _rows(text[: 16 * _HEAD]) if _is_row(row)), None)
    if first is None:
        raise UnreadableError(f"{path}: it holds no numbers. Print one value a line.")
    printed = _COMMENT.sub("", text.replace("\r\n", "\n").replace("\r", "\n").split("\n", first - 1)[-1])
    line = printed.partition("\n")[0]
    if _DECIMAL_COMMA.search(line) and "." not in printed and (line.count(",") == 1 or re.search(r"[;\t ]\S", line)):
        raise UnreadableError(
            f"{path}, line {first}: {line.strip()!r:.40} may have decimal commas. Print numbers with a point, or "
            "whole ones with spaces between them."
        )
    body = printed.translate(_SEPARATORS)
    is_whole = not re.search(r"[.eEnN]|[0-9]{19}", body)
    try:
        values = np.loadtxt(io.StringIO(body), np.int64 if is_whole else np.float64, comments=None, ndmin=2)
    except ValueError as error:
        raise UnreadableError(_flaw(path, body, first)) from error
    return body, values.reshape(-1) if 1 in values.shape else values


def _flaw(path: str, body: str, first: int) -> str:
    rows = _rows(body)
    width = len(rows[0][1].split())
    number, row = next((each for each in rows if len(each[1].split()) != width or not _ROW.fullmatch(each[1])), rows[0])
    wanted = "one number" if width == 1 else f"a row of {width:,} numbers"
    return f"{path}, line {first + number - 1}: {row!r:.40} is not {wanted}. Correct it, or dump it again."


def _precision(path: str, body: str, finite: Array) -> tuple[str, float | None]:
    """Return the dtype that the values had, and half a unit of their last digit against their size, if that counts."""
    sizes, steps = np.abs(finite), _steps(body, finite)
    with np.errstate(all="ignore"):
        fits = np.abs(finite.astype(np.float32) - finite) <= np.maximum(steps, sizes * 2.0**-52)
        dtype = "float32" if (fits | (steps > sizes * 1e-9)).all() and sizes.max(initial=0) < 3.5e38 else "float64"
        # A mask of -1e9 is left out of a comparison, and must not set the size of the rest.
        usual = sizes <= 1e4 * np.median(sizes[sizes > 0]) if sizes.any() else sizes > 0
        round_off = float(np.linalg.norm(steps[usual]) / np.linalg.norm(sizes[usual])) / 2
    if ((finite == finite.round()) & (steps <= 1)).all() or not round_off > np.finfo(dtype).eps / 2:
        return dtype, None
    if round_off <= _COARSEST:
        return dtype, round_off
    if len(np.unique(finite)) < _FEW and not re.search(
        r"\.[0-9]*0\b(?<!\.0)", body
    ):  # such as 0.5, which needs no more
        return dtype, None
    raise UnreadableError(
        f"{path}: its values were printed with too few digits to judge: rounding moves them by {round_off:.0%}. "
        "Print them with %.9g."
    )


def _steps(body: str, values: Array) -> Array:
    """Return the unit of each value's last digit. A format keeps so many decimals, as %f, or so many digits, as %g."""
    stride = max(len(body) // _SAMPLES, _HEAD)
    stretches = [body[start : start + _HEAD].split() for start in range(0, len(body), stride)]
    words = body.split() if len(body) <= _HEAD else [word for stretch in stretches for word in stretch[1:-1]]
    printed = [number.as_tuple() for number in map(Decimal, words) if number.is_finite()]
    digits = max((len(each.digits) for each in printed), default=17)
    last = min((int(each.exponent) for each in printed), default=0)
    with np.errstate(all="ignore"):
        steps: Array = 10.0 ** np.maximum(np.floor(np.log10(np.abs(values))) - digits + 1, last)
    return steps
