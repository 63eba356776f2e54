"""What judging finds."""

from dataclasses import dataclass, replace
from enum import StrEnum

import pyarrow as pa


class Kind(StrEnum):
    """The words of `faults.kind`. Users' queries depend on them."""

    SCALED = "scaled"
    OFFSET = "offset"
    CONSTANT = "constant"
    TRANSPOSED = "transposed"
    REORDERED = "reordered"
    LOCALISED = "localised"
    NONFINITE = "nonfinite"
    PARAMETER = "parameter"
    ARGUMENT = "argument"
    INPUTS_DIFFER = "inputs_differ"
    SHAPE = "shape"
    REPLICA_DRIFT = "replica_drift"
    MISSING_REDUCTION = "missing_reduction"
    MISSING = "missing"
    UNEXPECTED = "unexpected"
    UNEXPLAINED = "unexplained"


@dataclass(frozen=True)
class Fault:
    """A place where error is born."""

    step: int
    rank: int | None
    op: str | None  # None when no op is to blame
    tensor: str
    kind: str
    detail: str  # the evidence, in a sentence
    source: str | None = None  # the line of the user's code
    module: str | None = None  # the enclosing module
    model: str | None = None
    seq: int | None = None  # the tensor's row

    @property
    def place(self) -> tuple[int, int | None, str | None, int | None]:
        """The key of its row in a run's `tensors`."""
        return self.step, self.rank, self.model, self.seq

    @property
    def is_vague(self) -> bool:
        """Whether a second look at the pair could say more."""
        return self.kind in (Kind.UNEXPLAINED, Kind.PARAMETER)

    def named(self, kind: str, words: str) -> "Fault":
        return replace(self, kind=kind, detail=f"{self.detail}: {words}")


@dataclass(frozen=True)
class Judgement:
    statuses: pa.Array  # an item a row of `tensors`
    reasons: pa.Array
    faults: list[Fault]  # the first fault first
    problems: list[str]  # each makes the run incomplete
    notes: list[str]
    limits: pa.Array | None = None  # the relative error up to which each row would have passed

    def columns(self) -> dict[str, pa.Array]:
        """What it puts into `tensors`."""
        limits = pa.nulls(len(self.statuses), pa.float64()) if self.limits is None else self.limits
        return {"status": self.statuses, "reason": self.reasons, "limit_rel_l2": limits}
