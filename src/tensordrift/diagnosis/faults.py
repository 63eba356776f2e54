"""What judging finds."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pyarrow as pa

from tensordrift.vocabulary import Kind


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
    kind_detail: str | None = None  # a few words on its kind, such as "scaled by 2.00"
    check_detail: str | None = None  # a few words on the check that it failed
    # To join the faults of a run's slices: how they sort, and which of them are one.
    when: tuple[float, ...] = field(default=(), compare=False, repr=False)
    family: str | None = field(default=None, compare=False, repr=False)

    @property
    def place(self) -> tuple[int, int | None, str | None, int | None]:
        """The key of its row in a run's `tensors`."""
        return self.step, self.rank, self.model, self.seq

    @property
    def is_vague(self) -> bool:
        """Whether a second look at the pair could say more."""
        return self.kind in (Kind.UNEXPLAINED, Kind.PARAMETER, Kind.LOCALISED)

    def record(self) -> dict[str, Any]:
        """Return its row of `faults`, whose `detail` also tells its kind and its check."""
        detail = f"{self.detail}: {self.kind_detail}" if self.kind_detail else self.detail
        return vars(self) | {"detail": f"{detail} ({self.check_detail})" if self.check_detail else detail}


class Remarks(NamedTuple):
    problems: list[str]
    notes: list[str]


@dataclass(frozen=True)
class Judgement:
    columns: dict[str, pa.Array]  # of `tensors`: status, reason, limit_rel_l2, failed_check, allowance and local_ratio
    faults: list[Fault]  # the first fault first
    problems: list[str]  # each makes the run incomplete
    notes: list[str]
    tables: dict[str, pa.Table] = field(default_factory=dict)  # what a second look at the faults adds to the run
