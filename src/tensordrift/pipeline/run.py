"""A run under way: its id, its scratch folder and its workers."""

import errno
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

from tensordrift import storage
from tensordrift.errors import InputError
from tensordrift.formats.records import Setup
from tensordrift.pipeline.request import Request
from tensordrift.reports.progress import READING, Progress, no_progress, terminal_progress
from tensordrift.runtime.batches import Batch, in_step
from tensordrift.runtime.budget import Budget, budget_for
from tensordrift.runtime.cluster import Cluster
from tensordrift.runtime.dispatch import run_batches
from tensordrift.runtime.retries import with_retries
from tensordrift.runtime.workers import Pool, Workers
from tensordrift.settings import Settings
from tensordrift.store import folders
from tensordrift.vocabulary import Side

P = ParamSpec("P")
T = TypeVar("T")

WORKERS_IMPORT = "tensordrift.pipeline.stages.measure"


class Workplace:
    """What a step of a run needs if it may also be taken inside a worker. There, it does all its work itself."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.workers: Pool = Workers(0, settings.resources.timeout_seconds, WORKERS_IMPORT)
        self.progress: Progress = no_progress
        self.notes: list[str] = []  # for the user; they do not bear on the verdict
        self.problems: list[str] = []  # each makes the run incomplete


class Run(Workplace):
    """What every stage is given. Not a dataclass, so that Prefect does not walk through it for futures."""

    def __init__(self, request: Request, run_id: str, started_at: datetime, scratch: Path) -> None:
        self.request, self.id, self.started_at, self.scratch = request, run_id, started_at, scratch
        super().__init__(request.settings)
        self.unfinished = folders.unfinished(request.store, request.target, request.golden)
        self.workers, self.budget = _workers(request, scratch)
        self.flow_run_id: str | None = None
        self.setups: dict[Side, Setup] = {}
        self._began = time.monotonic()

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._began

    def map(self, stage: Callable[..., Path], batches: Sequence[Batch], *arguments: Any) -> list[Path]:
        """Return `stage(run, batch, *arguments)` of each batch, as many at a time as there are workers."""
        with self.progress(READING, sum(batch.bytes for batch in batches)) as advance:
            return run_batches(self.workers, batches, lambda batch: stage(self, batch, *arguments), advance)

    def map_in_step(self, *stages: tuple[Callable[..., Path], Sequence[Batch]]) -> list[list[Path]]:
        """Return what `map` would for each stage. They go through the dumps together, just behind the first.

        So the others find their files in the page cache, and compute while the first waits for the disk.
        """
        by_folder = {batch.folder: stage for stage, batches in stages for batch in batches}
        batches = in_step([batches for _, batches in stages])
        results = self.map(lambda run, batch: by_folder[batch.folder](run, batch), batches)
        return [[path for path in results if by_folder[path.parent] is stage] for stage, _ in stages]


def retried(stage: Callable[Concatenate[Run, P], T]) -> Callable[Concatenate[Run, P], T]:
    """Return the stage with the retries that Prefect would give its task."""

    def attempts(run: Run, /, *arguments: P.args, **keywords: P.kwargs) -> T:
        return with_retries(partial(stage, run, *arguments, **keywords), run.settings.resources.retry_delays_seconds)

    return attempts


@contextmanager
def open_run(request: Request, flow_run_id: str | None = None, progress: Progress = terminal_progress) -> Iterator[Run]:
    """Yield a new run. At its end, however that comes, the workers are stopped and the scratch folder is gone."""
    started_at = datetime.now(UTC)
    run_id = folders.new_run_id(started_at)
    with folders.staging(request.store, run_id) as scratch:
        run = Run(request, run_id, started_at, scratch)
        run.flow_run_id, run.progress = flow_run_id, progress
        with closing(run.workers):
            try:
                with storage.reading(request.dumps, scratch):
                    yield run
                folders.forget_unfinished(run.unfinished)
            except OSError as error:
                full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
                remedy = f"Free some space for the store {request.store}" if full else "Check the storage"
                raise InputError(f"The run stopped on an I/O error: {error}. {remedy}, and run again.") from error


def _workers(request: Request, scratch: Path) -> tuple[Pool, Budget]:
    resources = request.settings.resources
    if resources.dask:
        cluster = Cluster(resources.dask, resources.timeout_seconds, scratch, request.dumps)
        return cluster, cluster.budget
    budget = budget_for(resources)
    workers = Workers(budget.workers, resources.timeout_seconds, WORKERS_IMPORT)
    workers.warm_up()
    return workers, budget
