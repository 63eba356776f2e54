"""The summary of a run, on one screen."""

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tensordrift.reports import text
from tensordrift.reports.console import columns, show
from tensordrift.reports.summary import Summary
from tensordrift.store import documents, folders
from tensordrift.vocabulary import Status, Verdict

_STYLES = {Verdict.PASS: "bold green", Verdict.FAIL: "bold red", Verdict.INCOMPLETE: "bold yellow"}
_MOST_NOTES = 3


def print_summary(summary: Summary) -> None:
    show_verdict(summary, text.headline(summary))
    show_facts([*text.findings(summary), *text.run_facts(summary), *_notes(summary)])
    show_table(text.WORST_TITLE, text.WORST_HEADER, text.worst_rows(summary))
    show_results(summary, _next_commands(summary))


def print_briefly(summary: Summary, written: Path | None) -> None:
    """Beneath a table of its own."""
    show_verdict(summary, text.headline(summary))
    show_facts([*text.findings(summary), *_notes(summary), ("Run", summary.run_id)])
    show_facts([("Wrote", str(written))] if written else [])


def show_results(summary: Summary, next_commands: Sequence[str]) -> None:
    show()
    show_facts([("Results", f"{folders.run_location(summary.store, summary.run_id)}  ({summary.seconds:.1f} s)")])
    show_facts([("Next", command) for command in next_commands])


def show_verdict(summary: Summary, headline: str) -> None:
    show((summary.verdict.upper(), _STYLES[summary.verdict]), f": {headline}")


def sql_command(summary: Summary, query: str) -> str:
    return f'tensordrift sql "{query}"{_store_flag(summary)}'


def show_facts(facts: list[tuple[str, str]]) -> None:
    for label, value in facts:
        show((f"{label:<13}", "bold"), value)


def show_table(title: str, header: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
    """Nothing, if there are no rows."""
    if rows:
        first, *lines = columns(header, rows)
        show()
        show((title, "bold"))
        show((first, "dim"))
        for line in lines:
            show(line)


def _notes(summary: Summary) -> list[tuple[str, str]]:
    notes, more = summary.notes[:_MOST_NOTES], len(summary.notes) - _MOST_NOTES
    return [("Note", note) for note in (*notes, *[f"{more} more in the column runs.notes."] * (more > 0))]


def _store_flag(summary: Summary) -> str:
    return "" if summary.store == folders.locate(None) else f" --store {shlex.quote(documents.location(summary.store))}"


def _next_commands(summary: Summary) -> list[str]:
    of_run = f"run_id = '{summary.run_id}'"
    if fault := summary.first_fault:
        dashes = "-- " if fault.tensor.startswith("-") else ""
        look = f"tensordrift inspect --run {summary.run_id}{_store_flag(summary)} {dashes}{shlex.quote(fault.tensor)}"
        query = f"SELECT position, step, rank, op, kind, detail FROM faults WHERE {of_run}"
        return [look, *[sql_command(summary, query)] * (summary.fault_count > 1)]
    if summary.problems:
        wanted = ", ".join(f"'{s}'" for s in (Status.UNREADABLE, Status.ONLY_TARGET, Status.ONLY_GOLDEN))
        query = f"SELECT step, rank, name, reason FROM tensors WHERE {of_run} AND status IN ({wanted})"
    else:
        error = "rel_l2" if summary.golden else "local_ratio"
        query = f"SELECT name, {error} FROM tensors WHERE {of_run} ORDER BY {error} DESC LIMIT 20"
    return [sql_command(summary, query)]
