"""One pair of tensors on the terminal: its worst elements, the spread of its error, and where the error lies."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from tensordrift.diagnosis.rows import Row
from tensordrift.diagnosis.verdict.wording import percent
from tensordrift.inspection.kinds import ranges_in_brief
from tensordrift.inspection.profile import DECADES, STANDS_OUT, AxisErrors, ErrorProfile
from tensordrift.reports.console import cell, show
from tensordrift.reports.terminal import show_facts, show_table

_IN_JSON = ("run_id", "step", "rank", "name", "status", "reason", "failed_check", "allowance", "rel_l2")
_OWN = ("formula", "local_rel_l2", "local_ratio")
_FORM = ("dtype", "shape")
_OF_SIDE = ("min", "max", "mean", "norm", "checksum", "value")
_WORST = 10
_BAR = 40
_MOST_LINES = 32
_GROUPS = "head", "token", "sequence", "position"


@dataclass(frozen=True)
class Inspection:
    row: Row
    profile: ErrorProfile | None  # None where the pair has no values
    saved: list[Path]
    evidence: str | None  # of a fault
    groups: Mapping[str, AxisErrors] = field(default_factory=dict)  # by words of _GROUPS

    def as_json(self) -> dict[str, Any]:
        facts = {name: self.row[name] for name in (*_IN_JSON, *_OWN)} | {"saved": list(map(str, self.saved))}
        if self.profile is None:
            return facts
        worst = self.profile.worst[:_WORST]
        return facts | {
            "worst": [{"index": e.place, "target": e.target, "golden": e.golden, "abs_err": e.error} for e in worst],
            "histogram": dict(_histogram(self.profile)),
            "axes": [{"axis": axis, "off": off.tolist()} for axis, off, _ in _axes(self.profile)],
            **{
                f"by_{word}": self.groups[word].relative().tolist() if word in self.groups else None for word in _GROUPS
            },
        }


def print_inspection(inspection: Inspection) -> None:
    row, found = inspection.row, inspection.profile
    rank = "" if row["rank"] is None else f", rank {row['rank']}"
    show((row["name"], "bold"), f"  (step {row['step']}{rank})")
    show_facts([(label, value) for label, value in _facts(row, inspection.evidence) if value])
    if found and found.worst:
        worst = [(str(list(e.place)), e.target, e.golden, e.error) for e in found.worst[:_WORST]]
        show_table("Worst elements", ("index", "target", "golden", "abs_err"), worst)
        counts = _histogram(found)
        most = max(count for _, count in counts)
        bars = [(label, count, "#" * math.ceil(_BAR * count / most)) for label, count in counts]
        show_table("Absolute error", ("range", "elements", ""), bars)
        axes = [(axis, len(errors), *_of_axis(off, errors)) for axis, off, errors in _axes(found)]
        header = "axis", "size", "median", "worst", f"over {STANDS_OUT} times the median"
        show_table("Error along each axis", header, axes)
        for word, sums in inspection.groups.items():
            show_table(*_of_group(word, sums.relative()))
    if inspection.saved:
        show()
        show_facts([("Saved", str(path)) for path in inspection.saved])


def _of_group(word: str, errors: np.ndarray) -> tuple[str, tuple[str, ...], list[tuple[str, str, str]]]:
    """Return a table with a line for each head or token; or, of many, for each run of them, with its worst."""
    runs = np.array_split(np.arange(len(errors)), min(len(errors), _MOST_LINES))
    worst = [float(errors[run].max()) for run in runs]
    bars = ["#" * math.ceil(_BAR * each / (max(worst) or 1)) for each in worst]
    lines = list(zip((ranges_in_brief(run.tolist()) for run in runs), map(percent, worst), bars, strict=True))
    return f"Error by {word}", (word, "error" if len(runs) == len(errors) else "worst error", ""), lines


def _facts(row: Row, evidence: str | None) -> list[tuple[str, str]]:
    return [
        ("Status", ": ".join(filter(None, (row["status"], evidence or row["reason"])))),
        ("Failed check", row["failed_check"]),
        ("Allowance", row["allowance"]),
        ("Partner", row["golden_name"] if row["golden_name"] != row["name"] else ""),
        ("Error", _listed(row, "", ("rel_l2", "limit_rel_l2", "cosine", "max_abs_err"))),
        ("Own error", _listed(row, "", _OWN) if row["local_ratio"] is not None else ""),
        ("Update", _listed(row, "update_", ("rel_l2", "err"))),
        ("Target", f"{_listed(row, '', _FORM)}  {_listed(row, 'target_', _OF_SIDE)}".strip()),
        ("Golden", f"{_listed(row, 'golden_', _FORM)}  {_listed(row, 'golden_', _OF_SIDE)}".strip()),
        ("Source", row["source"]),
    ]


def _listed(row: Row, prefix: str, names: tuple[str, ...]) -> str:
    return ", ".join(f"{name} {cell(row[prefix + name])}" for name in names if row[prefix + name] is not None)


def _histogram(found: ErrorProfile) -> list[tuple[str, int]]:
    edges = [f"{found.scale * 10.0**decade:.1e}" for decade in DECADES]
    between = [f"{low} to {high}" for low, high in pairwise(edges)]
    labels = ["equal", f"under {edges[0]}", *between, f"over {edges[-1]}", "NaN or Inf"]
    return [(label, count) for label, count in zip(labels, found.histogram, strict=True) if count]


def _axes(found: ErrorProfile) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """Yield each axis, the indices that stand out along it, and the relative error at every index."""
    for axis, sums in found.axes.items():
        yield axis, sums.standing_out(), sums.relative()


def _of_axis(off: np.ndarray, errors: np.ndarray) -> tuple[str, str, str]:
    worst = f"{percent(errors.max())} at {errors.argmax()}"
    return percent(float(np.median(errors))), worst, ranges_in_brief(off.tolist()) or "none"
