"""A plan, as files in a run's scratch folder: its rows, and the jobs that workers will do for them."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import as_completed
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensordrift.runtime import scratch
from tensordrift.runtime.workers import Pool

PAGE = 256  # jobs a file, so that a worker loads little beside its own
_SIZES = np.dtype([("row", np.int64), ("bytes", np.int64), ("chunks", np.int64)])


@dataclass(frozen=True)
class Plan:
    folder: Path
    number: int
    place: tuple[int, int | None, str | None] | None = None  # the step, rank and model of its rows in `tensors`

    def file(self, kind: str) -> Path:
        return self.folder / f"{kind}-{self.number}"

    def page(self, number: int) -> Path:
        return self.file(f"jobs-{number}")

    def save(self, rows: Any, jobs: Sequence[Any], sizes: Sequence[tuple[int, int, int]]) -> None:
        """Write the plan. `sizes` has each job's row, bytes and chunks, in the order of the rows."""
        scratch.save(self.file("rows"), rows)
        for start in range(0, len(jobs), PAGE):
            scratch.save(self.page(start // PAGE), jobs[start : start + PAGE])
        scratch.save(self.file("sizes"), np.array(sizes, _SIZES))

    @property
    def is_saved(self) -> bool:
        return self.file("sizes").exists()

    def rows(self) -> Any:
        return scratch.load(self.file("rows"))

    def sizes(self) -> NDArray[np.void]:
        sizes: NDArray[np.void] = scratch.load(self.file("sizes"))
        return sizes

    def jobs(self, rows: Sequence[int] | None = None) -> Iterator[Any]:
        """Return all the jobs, or those of some rows."""
        own = self.sizes()["row"]
        numbers = range(len(own)) if rows is None else np.flatnonzero(np.isin(own, rows)).tolist()
        return (job_at(self.folder, self.number, number) for number in numbers)


def job_at(folder: Path, plan: int, number: int) -> Any:
    return _page(folder, plan, number // PAGE)[number % PAGE]


@lru_cache(maxsize=1)  # jobs are asked for in their order
def _page(folder: Path, plan: int, number: int) -> list[Any]:
    jobs: list[Any] = scratch.load(Plan(folder, plan).page(number))
    return jobs


def fill(workers: Pool, plans: Sequence[Plan], attempt: Callable[[Plan], None], advance: Callable[[int], None]) -> None:
    """Attempt every plan that an earlier attempt has not saved. A failure is raised only when all have had a turn."""
    with workers.threads() as start:
        attempts = [start(attempt, plan) for plan in plans if not plan.is_saved]
        advance(len(plans) - len(attempts))
        for _ in as_completed(attempts):
            advance(1)
    if failures := [error for future in attempts if (error := future.exception())]:
        raise failures[0]
