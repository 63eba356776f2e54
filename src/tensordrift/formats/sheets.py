"""Tables in csv and spreadsheet files, as a program wrote them or as Excel or LibreOffice saved them again."""

import csv
import io
import re
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any, BinaryIO, NamedTuple

from tensordrift.errors import UnreadableError
from tensordrift.files import MAX_TEXT, open_binary, read_text

SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods", ".csv")
HEADER_WITHIN = 50  # rows
MAX_CELLS = 100_000_000  # a result of a million rows has a third of this
_LAST_CELL = re.compile(rb'<dimension ref="[A-Z0-9]+:([A-Z]{1,3})([0-9]{1,7})"')
_LONGEST_CELL = 1 << 24
_DECIMAL_COMMA = re.compile(r"-?\d+,\d+([eE][-+]?\d+)?\s?%?")


class Sheet(NamedTuple):
    """Its cells are text, less the blanks around it. Blank rows are left out."""

    header: list[str]
    rows: list[list[str]]


def plain(heading: str) -> str:
    """Its letters and digits, in lower case: MaxAbsErr, max_abs_err and `Max Abs Err` are one heading."""
    return re.sub(r"[\W_]", "", heading).lower()


def read_sheets(path: str, heading: str) -> list[Sheet]:
    """Each sheet of a file that has a column with this heading, however spelled. Rows above the header are left out."""
    tables = [_csv_rows(path, heading)] if path.lower().endswith(".csv") else _workbook_rows(path)
    sheets = []
    for rows in tables:
        header = next((row for row in islice(rows, HEADER_WITHIN) if plain(heading) in map(plain, row)), None)
        if header:
            sheets.append(Sheet(header, [row for row in rows if any(row) and row != header]))
    if not sheets:
        raise UnreadableError(f"{path}: there is no column {heading!r} in its first {HEADER_WITHIN} rows")
    return sheets


def _csv_rows(path: str, heading: str) -> Iterator[list[str]]:
    text = read_text(path)
    spelled = "[ _]?".join(map(re.escape, heading.split()))
    beside = re.search(rf'{spelled}[ "]*([,;\t|])|([,;\t|])[ "]*{spelled}', text, re.IGNORECASE)
    separator = beside[1] or beside[2] if beside else ","
    csv.field_size_limit(_LONGEST_CELL)
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True, strict=True)
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            yield cells if separator == "," else list(map(_with_point, cells))
    except csv.Error as error:
        if "field limit" in str(error):
            raise UnreadableError(
                f"{path}, line {reader.line_num}: a cell may have {_LONGEST_CELL >> 20} MB. Look for an unclosed quote."
            ) from error
        raise UnreadableError(f"{path}, line {reader.line_num}: the csv is cut short or damaged ({error})") from error


def _with_point(cell: str) -> str:
    return cell.replace(",", ".") if _DECIMAL_COMMA.fullmatch(cell) else cell


def _workbook_rows(path: str) -> list[Iterator[list[str]]]:
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        with open_binary(path) as file:
            _refuse_oversized(file, path)
            book = CalamineWorkbook.from_filelike(file)
        return [map(_texts, book.get_sheet_by_name(name).to_python()) for name in book.sheet_names]
    except BaseException as error:
        # A panic in the library's Rust code is no Exception, and has no class to import.
        if isinstance(error, CalamineError) or type(error).__name__ == "PanicException":
            raise UnreadableError(f"{path}: not a workbook, or a damaged one ({error}). Copy it again.") from error
        raise


def _refuse_oversized(file: BinaryIO, path: str) -> None:
    """A sheet is read as one block, from its first cell to its last, however few lie between."""
    with suppress(zipfile.BadZipFile, zlib.error, ValueError, RuntimeError, EOFError, OSError):  # reading names it
        book = zipfile.ZipFile(file)
        if sum(member.file_size for member in book.infolist()) > MAX_TEXT:
            raise UnreadableError(f"{path}: the workbook inflates to over {MAX_TEXT >> 20:,} MB. Compare fewer ops.")
        for name in (name for name in book.namelist() if name.startswith("xl/worksheets/")):
            if (last := _LAST_CELL.search(book.open(name).read(4096))) and _column(last[1]) * int(last[2]) > MAX_CELLS:
                cell = (last[1] + last[2]).decode()
                raise UnreadableError(
                    f"{path}: a sheet reaches as far as {cell}, and may span {MAX_CELLS:,} cells. "
                    "Delete those beyond its table."
                )
    file.seek(0)


def _column(letters: bytes) -> int:
    return sum((letter - ord("A") + 1) * 26**place for place, letter in enumerate(reversed(letters)))


def _texts(row: Sequence[Any]) -> list[str]:
    """A workbook holds every number as a float."""
    return [cell.strip() if type(cell) is str else str(cell).removesuffix(".0") for cell in row]
