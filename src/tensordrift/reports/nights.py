"""How a job's night ended, and the words for it: in the terminal, in a notification and in Prefect."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Any

from tensordrift.reports import text
from tensordrift.reports.console import printable, show
from tensordrift.reports.summary import Summary
from tensordrift.reports.terminal import show_facts
from tensordrift.store import sql, trends

_NAMED = 3  # ops, or notes
_OUTPUT_LINES = 5
_RANGE = ("last_good_commit", "first_bad_commit")
_NIGHTS_FOR_DRIFT = 6
_PLACE = """
SELECT name, placed.* FROM runs
LEFT JOIN (SELECT *, night = max(night) OVER (PARTITION BY job) AS is_latest FROM nights) placed USING (run_id)
WHERE run_id = ?
"""


class Outcome(StrEnum):
    """The gravest first."""

    BUG = "bug"
    FAIL = "fail"
    ERROR = "error"
    INCOMPLETE = "incomplete"
    NO_NEW_DUMP = "no new dump"
    PASS = "pass"


@dataclass
class Night:
    job: str  # of a run that is no night: its name, or else its id
    outcome: Outcome
    cause: str = ""  # why there is no run
    summary: Summary | None = None
    place: dict[str, Any] = field(default_factory=dict)  # its row of the view `nights`
    history: list[tuple[str, str]] = field(default_factory=list)  # what has changed, as facts
    commit: str | None = None
    output: list[str] = field(default_factory=list)  # the last lines of the job's command, if there is no run
    report: str | None = None  # these three are locations in the store
    log: str | None = None
    overview: str | None = None
    links: dict[str, str] = field(default_factory=dict)  # the same as web addresses, by their labels
    warnings: list[str] = field(default_factory=list)

    @property
    def headline(self) -> str:
        if not self.summary:
            return "this is a bug in tensordrift. Please report it." if self.outcome is Outcome.BUG else self.cause
        change = self.place.get("change")
        since = f"since {self.place['since']:%Y-%m-%d %H:%M} UTC (run {self.place['since_run_id']})" if change else ""
        words = {
            "new": "; new tonight",
            "still failing": f"; failing {since}",
            "fixed": f"; it had failed {since}",
            "accepted": f", a new baseline; it had failed {since}",
        }
        return text.headline(self.summary) + words.get(str(change), "")

    @property
    def culprit(self) -> str | None:
        """The op of the first fault; or its tensor, where no op is to blame."""
        fault = self.summary.first_fault if self.summary else None
        return (fault.op or fault.tensor) if fault else None

    @property
    def brief(self) -> str:
        """One line that says what is wrong."""
        fault = self.summary.first_fault if self.summary else None
        return printable(f"{self.culprit}: {fault.detail} ({self.headline})" if fault else self.headline)

    @property
    def findings(self) -> list[tuple[str, str]]:
        summary = self.summary
        if not summary:
            return [("Cause", line) for line in self.cause.splitlines()] if self.outcome is Outcome.BUG else []
        return [*text.findings(summary), *self.history]

    @property
    def facts(self) -> list[tuple[str, str]]:
        commits = [("Commit", self.commit)] if self.commit else []
        if self.outcome is Outcome.FAIL and (suspects := text.commit_range(*(self.place.get(key) for key in _RANGE))):
            commits.append(("Commits", suspects))
        files = {"Report": self.report, "Log": self.log, "Overview": None} | self.links
        places = [(label, place) for label, place in files.items() if place]
        if not self.summary:
            return [*self.findings, *(("Output", line) for line in self.output[-_OUTPUT_LINES:]), *commits, *places]
        notes = [("Note", note) for note in self.summary.notes[:_NAMED]]
        return [*self.findings, *commits, *notes, ("Run", self.summary.run_id), *text.paths(self.summary), *places]

    def as_json(self) -> dict[str, Any]:
        run = self.summary.as_json() if self.summary else dict.fromkeys(("run_id", "verdict", "counts", "first_fault"))
        history = {key: self.place.get(key) for key in ("change", "since_run_id", *_RANGE)}
        own = {"commit": self.commit, "report": self.report, "log": self.log}
        return {"job": self.job, "outcome": self.outcome, "message": self.headline, **run, **history, **own}


def night_of(summary: Summary) -> Night:
    """A stored run, with its place in its job's history if it is a night."""
    [place] = sql.records(summary.store, _PLACE, [summary.run_id])
    history = _changes(summary) if place["since"] else []
    if place["is_latest"] and place["night"] >= _NIGHTS_FOR_DRIFT:  # drift is of the present
        history += _drift(summary.store, place["job"])
    name = place["name"] or summary.run_id
    return Night(name, Outcome(summary.verdict), "", summary, place, history, place["commit"])


def gravest(nights: Sequence[Night]) -> Outcome:
    return min((night.outcome for night in nights), key=list(Outcome).index)


def tally(nights: Sequence[Night]) -> str:
    """Such as "fail: gpt2, llama; pass: bert"."""
    jobs = {outcome: [night.job for night in nights if night.outcome is outcome] for outcome in Outcome}
    return "; ".join(f"{outcome}: {', '.join(names)}" for outcome, names in jobs.items() if names)


def message(night: Night) -> tuple[str, str]:
    """A title and a body, in plain text."""
    verbs = {Outcome.PASS: "has recovered", Outcome.FAIL: "fails", Outcome.INCOMPLETE: "is incomplete"}
    return f"tensordrift: {night.job} {verbs.get(night.outcome, 'cannot run')}", as_text(night)


def as_text(night: Night) -> str:
    return "\n".join(map(printable, [night.headline, *(f"{label}: {value}" for label, value in night.facts)]))


def print_night(night: Night) -> None:
    colour = {Outcome.PASS: "green", Outcome.INCOMPLETE: "yellow", Outcome.NO_NEW_DUMP: "yellow"}
    verdict = night.outcome.upper(), f"bold {colour.get(night.outcome, 'red')}"
    show(verdict, " ", (night.job, "bold"), f": {night.headline}")
    show_facts(night.facts)
    show()


def _changes(summary: Summary) -> list[tuple[str, str]]:
    ops = defaultdict(list)
    for row in trends.changes(summary.store, summary.run_id):
        ops[row["change"]].append(row["op"])
    others = {change: change.title() for change in sorted(ops) if change != "still failing"}
    labels = {"new": "New", "still failing": "Still faulty"} | others
    return [(label, _some(ops[change])) for change, label in labels.items() if ops[change]]


def _drift(store: Path, job: str) -> list[tuple[str, str]]:
    rows = trends.drift(store, job)
    named = [f"{row['op']} ({row['early_rel_l2']:.2g} to {row['recent_rel_l2']:.2g})" for row in rows]
    return [("Drifting", _some(named))] if rows else []


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:_NAMED]) + (f" and {len(names) - _NAMED:,} more" if len(names) > _NAMED else "")
