"""A large run in slices of ranks, each with all its steps, so that no process ever holds all its rows."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from tensordrift.columns import numbers
from tensordrift.errors import InputError, WorkerLostError
from tensordrift.pairing.parts import number_ranges
from tensordrift.pipeline.run import Run, Workplace
from tensordrift.runtime import scratch
from tensordrift.runtime.plans import Plan
from tensordrift.runtime.retries import with_retries
from tensordrift.store import arrow

T = TypeVar("T")

MOST_AT_ONCE = 500_000  # rows: a larger run is cut into slices
SLICE_ROWS = 250_000


class Extent(NamedTuple):
    """What slicing needs to know of a plan, without loading its rows."""

    rows: int
    golden_rank: int | None


@dataclass(frozen=True)
class RankSlice:
    """Its rows lie in a file for each step."""

    folder: Path
    plans: tuple[Plan, ...]  # the noise run's come last

    @property
    def ranks(self) -> str:
        return number_ranges({plan.place[1] or 0 for plan in self.plans if plan.place})

    @property
    def steps(self) -> list[int]:
        return sorted({plan.place[0] for plan in self.plans if plan.place})

    def save(self, kind: str, table: pa.Table, steps: pa.ChunkedArray) -> None:
        """Write the table, whose rows have these steps."""
        own, of_rows = self.steps, numbers(steps)
        for step in own:
            self.save_step(kind, step, table.filter(of_rows == step) if len(own) > 1 else table)

    def save_step(self, kind: str, step: int, table: pa.Table) -> None:
        self.folder.mkdir(exist_ok=True)
        scratch.save(self.folder / f"{kind}-{step}", table)

    def load(self, kind: str, steps: Iterable[int] | None = None) -> pa.Table:
        return pa.concat_tables([scratch.load(self.folder / f"{kind}-{step}") for step in steps or self.steps])

    def judged(self, step: int) -> pa.Table:
        """Return a step's rows, with the columns that judging has filled."""
        judged = self.load("judged", [step])
        return arrow.with_columns(
            self.load("rows", [step]), dict(zip(judged.column_names, judged.columns, strict=True))
        )


class Sliced(NamedTuple):
    slices: list[RankSlice]
    tables: dict[str, pa.Table]  # all but `tensors`

    def judged(self) -> Iterator[pa.Table]:
        """Yield the table `tensors` in pieces, in the order of its steps and ranks."""
        for step in sorted({step for each in self.slices for step in each.steps}):
            yield from (each.judged(step) for each in self.slices if step in each.steps)


Measured = Sliced | dict[str, pa.Table]  # a run's tables, to be judged


def cut(run: Run, plans: Sequence[Plan]) -> list[RankSlice]:
    """Return the run's slices; none if it is judged at once, as a small run is, and one whose ranks were joined."""
    compared = [plan for plan in plans if plan.place]
    ranks = np.array([plan.place[1] for plan in compared if plan.place])
    if run.request.kind not in ("compare", "nightly") or ranks.dtype == object or len(set(ranks.tolist())) < 2:
        return []
    extents: dict[Plan, Extent] = {plan: scratch.load(plan.file("extent")) for plan in plans}
    sizes = Counter[int]()
    for plan, rank in zip(compared, ranks.tolist(), strict=True):
        sizes[rank] += extents[plan].rows
    if not (number_of := slice_numbers(sizes)):
        return []
    members = defaultdict(list)
    for plan, rank in zip(compared, ranks.tolist(), strict=True):
        members[number_of[rank]].append(plan)
    slices = []
    for number, own in sorted(members.items()):
        goldens = {extents[plan].golden_rank for plan in own}
        noise = [plan for plan in plans[len(compared) :] if extents[plan].golden_rank in goldens]
        slices.append(RankSlice(run.scratch / f"slice-{number}", (*own, *noise)))
    return slices


def slice_numbers(sizes: Counter[int]) -> dict[int, int]:
    """Return the slice of each rank, given its rows; or nothing, if all are judged at once."""
    number_of, number, filled = {}, 0, 0
    for rank in sorted(sizes):
        if filled and sizes[rank] and filled + sizes[rank] > SLICE_ROWS:
            number, filled = number + 1, 0
        number_of[rank], filled = number, filled + sizes[rank]
    return number_of if number and sizes.total() > MOST_AT_ONCE else {}


def in_workers(run: Workplace, what: str, function: Callable[..., T], arguments: Sequence[tuple[Any, ...]]) -> list[T]:
    """Return the function of each tuple of arguments. It is tried again after an I/O error, or if its worker dies."""
    delays = run.settings.resources.retry_delays_seconds
    with run.progress(what, len(arguments)) as advance, run.workers.threads() as start:
        calls = [start(with_retries, partial(run.workers.call, function, *each), delays) for each in arguments]
        try:
            for call in calls:
                call.result()
                advance(1)
            return [call.result() for call in calls]
        except WorkerLostError as error:
            raise InputError(
                f"On every attempt to judge some ranks, {error}. If memory is short, lower resources.workers in "
                "--config, or choose fewer steps with --step."
            ) from error
