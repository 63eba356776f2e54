"""Reading back the tables that we write."""

import csv

import pytest
from python_calamine import CalamineWorkbook


def read_csv(path):
    with open(path, encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def read_xlsx(path):
    """Each sheet's rows, by heading."""
    book = CalamineWorkbook.from_path(path)
    sheets = {name: book.get_sheet_by_name(name).to_python() for name in book.sheet_names}
    return {name: [dict(zip(rows[0], row, strict=True)) for row in rows[1:]] for name, rows in sheets.items()}


def near(cells, **tolerance):
    """Cells that equal these, the numbers among them within a tolerance."""
    if isinstance(cells, dict):
        return dict(zip(cells, near(cells.values(), **tolerance), strict=True))
    return [pytest.approx(cell, nan_ok=True, **tolerance) if type(cell) is float else cell for cell in cells]
