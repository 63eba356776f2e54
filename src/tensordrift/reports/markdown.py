"""The summary of a run as Markdown, for Prefect's UI."""

import re
from collections.abc import Iterable
from typing import Any

from tensordrift.reports import text
from tensordrift.reports.console import cell, printable
from tensordrift.reports.summary import Summary
from tensordrift.store import folders


def as_markdown(summary: Summary) -> str:
    facts = [
        *text.findings(summary),
        *text.run_facts(summary),
        *(("Note", note) for note in summary.notes),
        *text.paths(summary),
        ("Results", folders.run_location(summary.store, summary.run_id)),
    ]
    lines = [f"# {summary.verdict.upper()}: {text.headline(summary)}", ""]
    lines += [f"- **{label}:** {_code(value)}" for label, value in facts]
    if summary.worst:
        lines += ["", f"## {text.WORST_TITLE}", "", _row(text.WORST_HEADER), "|---" * len(text.WORST_HEADER) + "|"]
        lines += [_row(row) for row in text.worst_rows(summary)]
    return "\n".join(lines) + "\n"


def _row(values: Iterable[Any]) -> str:
    cells = (_code(value).replace("|", "\u00a6") if isinstance(value, str) else cell(value) for value in values)
    return f"| {' | '.join(cells)} |"


def _code(value: str) -> str:
    """A code span, in which nothing is markup. Its fence is longer than any run of backticks inside."""
    fence = "`" * (1 + max(map(len, re.findall("`+", value)), default=0))
    return f"{fence} {printable(value)} {fence}"
