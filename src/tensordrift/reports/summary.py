"""The few facts about a run that every report begins with."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import reduce
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from tensordrift.columns import among
from tensordrift.diagnosis.faults import Fault
from tensordrift.reports import coverage, distributions, grids, order
from tensordrift.reports.coverage import Coverage, Covered
from tensordrift.reports.left_out import LeftOut, left_out
from tensordrift.store import arrow, schema
from tensordrift.vocabulary import Evidence, Status, Verdict

_WORST = 5
_OF_FAULT = ["step", "rank", "op", "tensor", "kind", "detail", "source", "module", "model", "seq"]
_OF_WORST = ["step", "rank", "name", "status", "rel_l2", "cosine", "max_abs_err"]
_RARE = ["name", *distributions.COLUMNS, *grids.COLUMNS]  # few rows have these
# All that a summary looks at. A large run has gigabytes in its other columns.
COLUMNS = list(
    dict.fromkeys([*_OF_WORST, *_RARE, *coverage.COLUMNS, *order.COLUMNS, "reason", "allowance", "evidence"])
)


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


class Digest:
    """What a summary needs of a run's `tensors`, which are added a piece at a time. `tables` are the run's others."""

    def __init__(self, tables: Mapping[str, pa.Table]) -> None:
        [self._run] = tables["runs"].drop_columns("started_at").to_pylist()
        self._faults = len(tables["faults"])
        self._first = next((Fault(**row) for row in tables["faults"].slice(0, 1).select(_OF_FAULT).to_pylist()), None)
        self._tallies: dict[str, Counter[Any]] = defaultdict(Counter)
        self._rows: dict[str, list[pa.Table]] = defaultdict(list)
        self._rows["rare"].append(arrow.table({name: schema.TENSORS[name] for name in _RARE}, {}))
        self._covered = Covered()

    def add(self, tensors: pa.Table) -> None:
        statuses = tensors["status"]
        counted = {name: tensors[name] for name in ("status", "evidence")}
        counted["allowance"] = tensors["allowance"].filter(among(statuses, Status.OK))
        counted["reason"] = tensors["reason"].filter(among(statuses, Status.SKIPPED))
        for name, column in counted.items():
            self._tallies[name].update({each["values"]: each["counts"] for each in column.value_counts().to_pylist()})
        self._covered.add(tensors)
        kept = {"worst": _worst(tensors)}
        if filled := [name for name in (*distributions.COLUMNS, "sqnr_db") if tensors[name].null_count < len(tensors)]:
            kept["rare"] = tensors.select(_RARE).filter(reduce(pc.or_, (tensors[name].is_valid() for name in filled)))
        if self._first:
            kept["order"] = order.in_doubt(tensors, self._first)
        for name, rows in kept.items():
            self._rows[name].append(arrow.decoded(rows))

    def summary(self, store: Path) -> Summary:
        rows, tallies, first = (
            {name: pa.concat_tables(each) for name, each in self._rows.items()},
            self._tallies,
            self._first,
        )
        return Summary(
            **{key: self._run[key] for key in ("run_id", "target", "golden", "seconds", "problems", "notes")},
            store=store,
            verdict=Verdict(self._run["verdict"]),
            counts=_in_order(tallies["status"], Status),
            evidence=_in_order(tallies["evidence"], Evidence),
            first_fault=first,
            fault_count=self._faults,
            worst=_worst(rows["worst"]).to_pylist(),
            excused=_in_order(tallies["allowance"], sorted(filter(None, tallies["allowance"]))),
            coverage=self._covered.coverage(),
            rival=order.rival(rows["order"], first) if first else None,
            left_out=left_out(tallies["status"], tallies["reason"]),
            distributions=distributions.distributions(rows["rare"]),
            grids=grids.grids(rows["rare"]),
        )


def _in_order(counts: Mapping[str, int], words: Iterable[str]) -> dict[str, int]:
    return {str(word): counts[word] for word in words if word in counts}


def _worst(tensors: pa.Table) -> pa.Table:
    """Return the tensors with the largest error; faults come before the rest."""
    off = tensors.select(_OF_WORST).filter(pc.greater(tensors["rel_l2"], pa.scalar(0, pa.float64())))
    off = off.append_column("born", among(off["status"], Status.FAULT))
    first = pc.sort_indices(off, [("born", "descending"), ("rel_l2", "descending")])[:_WORST]
    return off.take(first).select(_OF_WORST)
