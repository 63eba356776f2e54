"""What judging finds."""

from dataclasses import dataclass

import pyarrow as pa


@dataclass(frozen=True)
class Fault:
    """A place where error is born."""

    step: int
    rank: int | None
    op: str
    tensor: str
    kind: str
    detail: str  # the evidence, in a sentence
    source: str | None = None  # the line of the user's code
    module: str | None = None  # the enclosing module
    model: str | None = None
    seq: int | None = None  # the tensor's row


@dataclass(frozen=True)
class Judgement:
    statuses: pa.Array  # an item a row of `tensors`
    reasons: pa.Array
    faults: list[Fault]  # the first fault first
    problems: list[str]  # each makes the run incomplete
    notes: list[str]
