"""Writing to a terminal. Users' text is never read as markup or as control codes."""

import re
import sys
from collections.abc import Iterable, Sequence
from typing import Any

_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    return _CONTROL.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def warn(*messages: str) -> None:
    """On standard error. A message's own line breaks are kept."""
    for message in messages:
        print("tensordrift: " + "\n".join(map(printable, message.split("\n"))), file=sys.stderr)


def cell(value: Any) -> str:
    return "" if value is None else f"{value:.6g}" if isinstance(value, float) else str(value)


def columns(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> list[str]:
    """Lines of a table, numbers to the right. Nothing is cut or wrapped, so that a name can be copied."""
    from rich.cells import cell_len

    values = list(rows)
    texts = [[printable(cell(value)) for value in row] for row in (header, *values)]
    widths = [max(cell_len(row[at]) for row in texts) for at in range(len(header))]
    numeric = [all(isinstance(row[at], int | float | None) for row in values) for at in range(len(header))]

    def pad(text: str, at: int) -> str:
        gap = " " * (widths[at] - cell_len(text))
        return gap + text if numeric[at] else text + gap

    return ["  ".join(pad(text, at) for at, text in enumerate(row)).rstrip() for row in texts]


def show(*pieces: str | tuple[str, str]) -> None:
    """Print a line of pieces, each a text or a text with its style."""
    from rich.console import Console
    from rich.text import Text

    styled = [(piece, "") if isinstance(piece, str) else piece for piece in pieces]
    Console().print(Text.assemble(*[(printable(text), style) for text, style in styled]), soft_wrap=True)
