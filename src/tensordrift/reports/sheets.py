"""Writing tables as csv and xlsx. Text stays text: no cell of ours is a formula or a link."""

import csv
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, count, islice
from pathlib import Path
from typing import Any

from tensordrift.errors import InputError
from tensordrift.reports.rows import sheet_text
from tensordrift.reports.saving import replacing

MOST_ROWS, _MOST_COLUMNS, _LONGEST_TITLE = (1 << 20) - 1, 1 << 14, 31  # of a worksheet


class Marked(float):
    """A number to highlight."""


@dataclass(frozen=True)
class Sheet:
    title: str
    header: Sequence[str]
    rows: Iterable[Sequence[Any]]
    frozen: int = 0  # columns that stay in view; the last of them holds names, and is wide

    def with_header(self) -> Iterable[Sequence[Any]]:
        return chain([self.header], self.rows)


def write_csv(path: Path, rows: Iterable[Iterable[Any]]) -> None:
    with replacing(path) as partial, partial.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        csv.writer(file).writerows(
            [sheet_text(cell) if isinstance(cell, str) else cell for cell in row] for row in rows
        )


def write_xlsx(path: Path, sheets: Iterable[Sheet]) -> None:
    """A table too long for a worksheet goes on in further ones."""
    import xlsxwriter

    with replacing(path) as partial, partial.open("wb") as file:
        book = xlsxwriter.Workbook(file, {"constant_memory": True, "use_zip64": True})
        bold, marked = book.add_format({"bold": True}), book.add_format({"bold": True, "bg_color": "#FFC7CE"})
        for sheet in sheets:
            if len(sheet.header) > _MOST_COLUMNS:
                raise InputError(f"A worksheet holds {_MOST_COLUMNS:,} columns. Write {path.name} as csv or Parquet.")
            for title, rows in _pages(sheet):
                page = book.add_worksheet(title)
                page.freeze_panes(1, sheet.frozen)
                page.set_column(0, len(sheet.header) - 1, 14)
                page.set_column(*[max(sheet.frozen - 1, 0)] * 2, 64 if sheet.frozen else 14)
                page.write_row(0, 0, sheet.header, bold)
                for number, row in enumerate(rows, 1):
                    _write_row(page, number, row, marked)
        try:
            book.close()
        except xlsxwriter.exceptions.FileCreateError as error:
            raise error.args[0] from error


def _pages(sheet: Sheet) -> Iterator[tuple[str, Iterable[Sequence[Any]]]]:
    rows = iter(sheet.rows)
    yield sheet.title[:_LONGEST_TITLE], islice(rows, MOST_ROWS)
    for number in count(2):
        if (first := next(rows, None)) is None:
            return
        yield f"{sheet.title[: _LONGEST_TITLE - 4]} {number}", chain([first], islice(rows, MOST_ROWS - 1))


def _write_row(page: Any, number: int, row: Sequence[Any], marked: Any) -> None:
    """A worksheet has no NaN or infinity, and rounds whole numbers beyond 2^53: those become text."""
    for at, cell in enumerate(row):
        if cell is None or cell == "":
            continue
        style = marked if type(cell) is Marked else None
        if type(cell) is bool:
            page.write_boolean(number, at, cell)
        elif math.isfinite(cell) if isinstance(cell, float) else isinstance(cell, int) and abs(cell) < 1 << 53:
            page.write_number(number, at, cell, style)
        else:
            page.write_string(number, at, _plain(str(cell)), style)


def _plain(text: str) -> str:
    """XlsxWriter takes `<r>...</r>` for markup of its own."""
    return f"{text} " if text.startswith("<r>") else text
