"""Printing what a command found, and giving its exit code."""

import json
from collections.abc import Callable
from typing import TYPE_CHECKING

from tensordrift.cli.exits import Exit
from tensordrift.reports.console import warn

if TYPE_CHECKING:
    from tensordrift.reports.conversion import ConversionSummary
    from tensordrift.reports.summary import Summary


def present(summary: "Summary", as_json: bool, in_words: "Callable[[Summary], None] | None" = None) -> Exit:
    """`in_words` takes the place of a comparison's summary."""
    from tensordrift.reports.terminal import print_summary

    if as_json:
        print(json.dumps(summary.as_json()), flush=True)
        warn(*summary.problems)
    else:
        (in_words or print_summary)(summary)
    return Exit.of(summary.verdict)


def present_conversion(summary: "ConversionSummary", as_json: bool) -> Exit:
    if as_json:
        print(json.dumps(summary.as_json()), flush=True)
        warn(*summary.failures)
    else:
        summary.print()
    return Exit.PASS if summary.is_complete else Exit.INCOMPLETE


def warn_idle(patterns: list[str]) -> None:
    warn(*(f"{pattern!r} selects no tensor." for pattern in patterns))
