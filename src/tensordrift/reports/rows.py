"""Printing the rows of a query as a table, CSV or JSON."""

import csv
import json
import math
import sys
from collections.abc import Callable, Iterable, Sequence
from decimal import Decimal
from itertools import islice
from typing import Any

from tensordrift.reports.console import columns, printable

Rows = Iterable[Sequence[Any]]

_MOST_IN_TABLE = 10_000
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def as_table(header: Sequence[str], rows: Rows) -> None:
    shown = list(islice(rows, _MOST_IN_TABLE + 1))
    print("\n".join(columns(header, shown[:_MOST_IN_TABLE])))
    if len(shown) > _MOST_IN_TABLE:
        print(f"Only the first {_MOST_IN_TABLE:,} rows are shown. --format csv gives all.", file=sys.stderr)


def as_csv(header: Sequence[str], rows: Rows) -> None:
    writer = csv.writer(sys.stdout, lineterminator="\n")
    shield = printable if sys.stdout.isatty() else str
    writer.writerow(header)
    writer.writerows([shield(sheet_text(cell)) if isinstance(cell, str) else cell for cell in row] for row in rows)


def as_json(header: Sequence[str], rows: Rows) -> None:
    print("[", end="")
    for index, row in enumerate(rows):
        print(",\n" * bool(index) + strict_json(dict(zip(header, row, strict=True))), end="")
    print("]")


WRITERS: dict[str, Callable[[Sequence[str], Rows], None]] = {"table": as_table, "csv": as_csv, "json": as_json}


def strict_json(value: Any) -> str:
    return json.dumps(_strict(value), default=str)


def sheet_text(text: str) -> str:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe. A number, such as -0.5, does not."""
    if not text.startswith(_FORMULA_STARTS):
        return text
    try:
        float(text)
    except ValueError:
        return f"'{text}"
    return text


def _strict(value: Any) -> Any:
    """JSON has no NaN or Infinity, and null means "not computed", so they become the texts that parsers accept."""
    if isinstance(value, Decimal):
        return float(value)
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)
    if isinstance(value, dict):
        return {str(key): _strict(item) for key, item in value.items()}
    return [_strict(item) for item in value] if isinstance(value, list | tuple) else value
