"""What a conversion did: its manifest, its list of failures, and its summary."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Any, NamedTuple

from tensordrift.reports.console import show
from tensordrift.reports.sheets import write_csv

MANIFEST, FAILED = "manifest.csv", "failed.csv"
_MOST_SHOWN = 3


class Outcome(StrEnum):
    CONVERTED = "converted"
    UNCHANGED = "unchanged"  # an earlier run converted it
    SKIPPED = "skipped"
    FAILED = "failed"


class Converted(NamedTuple):
    """A row of the manifest."""

    step: int | None
    rank: int | None
    model: str | None
    name: str
    source: str
    status: Outcome
    reason: str | None
    file: str | None = None
    dtype: str | None = None
    shape: list[int] | None = None
    layout: str | None = None


@dataclass(frozen=True)
class ConversionSummary:
    out: Path
    counts: dict[str, int]
    failures: list[str]  # the first few
    notes: Sequence[str] = ()

    @classmethod
    def of(cls, out: Path, rows: Sequence[Converted], notes: Sequence[str] = ()) -> "ConversionSummary":
        counts = Counter(row.status for row in rows)
        failures = list(dict.fromkeys(row.reason or "" for row in rows if row.status is Outcome.FAILED))
        return cls(out, {str(word): counts[word] for word in Outcome if counts[word]}, failures[:_MOST_SHOWN], notes)

    @property
    def is_complete(self) -> bool:
        return not self.failures and not self.counts.keys().isdisjoint((Outcome.CONVERTED, Outcome.UNCHANGED))

    @property
    def tally(self) -> str:
        return ", ".join(f"{count:,} {word}" for word, count in self.counts.items()) or "no tensors"

    def as_json(self) -> dict[str, Any]:
        return {"out": str(self.out), "counts": self.counts}

    def print(self) -> None:
        show(("DONE", "bold green") if self.is_complete else ("INCOMPLETE", "bold yellow"), f": {self.tally}")
        for label, lines in (("Failed", self.failures), ("Note", self.notes), ("Files", [str(self.out)])):
            for line in lines:
                show((f"{label:<8}", "bold"), line)


def write_manifest(out: Path, rows: Sequence[Converted], notes: Sequence[str] = ()) -> ConversionSummary:
    write_csv(out / MANIFEST, [Converted._fields, *rows])
    if failed := [(row.source, row.name, row.reason) for row in rows if row.status is Outcome.FAILED]:
        write_csv(out / FAILED, [("source", "name", "reason"), *failed])
    else:
        (out / FAILED).unlink(missing_ok=True)
    return ConversionSummary.of(out, rows, notes)
