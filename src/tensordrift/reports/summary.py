"""The few facts about a run that every report begins with."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from tensordrift.columns import among
from tensordrift.diagnosis.faults import Fault
from tensordrift.reports.coverage import Coverage, coverage
from tensordrift.reports.distributions import distributions
from tensordrift.reports.grids import grids
from tensordrift.reports.left_out import LeftOut, left_out
from tensordrift.reports.order import rival
from tensordrift.vocabulary import Evidence, Status, Verdict

_WORST = 5
_OF_FAULT = ["step", "rank", "op", "tensor", "kind", "detail", "source", "module", "model", "seq"]
_OF_WORST = ["step", "rank", "name", "status", "rel_l2", "cosine", "max_abs_err"]


@dataclass(frozen=True)
class Summary:
    run_id: str
    store: Path
    target: str
    golden: str | None  # None for a check of one dump
    seconds: float
    verdict: Verdict
    counts: dict[str, int]  # rows by status
    evidence: dict[str, int]  # rows by what they rest on
    first_fault: Fault | None
    fault_count: int
    worst: list[dict[str, Any]]
    problems: list[str]  # why it cannot pass, fault or no fault
    notes: list[str]
    excused: dict[str, int] = field(default_factory=dict)  # rows that pass by an allowance, by its name
    coverage: Coverage | None = None
    rival: str | None = None  # a tensor that is off too, and may have been computed before the first fault
    left_out: LeftOut | None = None
    distributions: str | None = None
    grids: list[tuple[str, str]] = field(default_factory=list)

    def as_json(self) -> dict[str, Any]:
        keys = ("step", "rank", "op", "tensor", "kind", "detail")
        fault = {key: getattr(self.first_fault, key) for key in keys} if self.first_fault else None
        fault = fault and fault | {"known_first": self.rival is None}
        return {"run_id": self.run_id, "verdict": self.verdict, "counts": self.counts, "first_fault": fault}


def summarise(store: Path, tables: Mapping[str, pa.Table]) -> Summary:
    """Return a run's summary. Where `tensors` lacks the columns of order, a table called `order` has them."""
    [run] = tables["runs"].drop_columns("started_at").to_pylist()
    tensors, faults = tables["tensors"], tables["faults"]
    first = next((Fault(**row) for row in faults.slice(0, 1).select(_OF_FAULT).to_pylist()), None)
    return Summary(
        **{key: run[key] for key in ("run_id", "target", "golden", "seconds", "problems", "notes")},
        store=store,
        verdict=Verdict(run["verdict"]),
        counts=_tally(tensors["status"], list(Status)),
        evidence=_tally(tensors["evidence"], list(Evidence)),
        first_fault=first,
        fault_count=len(faults),
        worst=_worst(tensors),
        excused=_tally(tensors["allowance"].filter(among(tensors["status"], Status.OK))),
        coverage=coverage(tensors),
        rival=rival(tables.get("order", tensors), first) if first else None,
        left_out=left_out(tensors),
        distributions=distributions(tensors),
        grids=grids(tensors),
    )


def _tally(column: pa.ChunkedArray, order: list[str] | None = None) -> dict[str, int]:
    counts = {entry["values"]: entry["counts"] for entry in column.value_counts().to_pylist()}
    return {str(word): counts[word] for word in order or sorted(filter(None, counts)) if word in counts}


def _worst(tensors: pa.Table) -> list[dict[str, Any]]:
    """Return the tensors with the largest error; faults come before the rest."""
    off = tensors.select(_OF_WORST).filter(pc.greater(tensors["rel_l2"], pa.scalar(0, pa.float64())))
    off = off.append_column("born", among(off["status"], Status.FAULT))
    order = pc.sort_indices(off, [("born", "descending"), ("rel_l2", "descending")])
    worst: list[dict[str, Any]] = off.take(order[:_WORST]).select(_OF_WORST).to_pylist()
    return worst
