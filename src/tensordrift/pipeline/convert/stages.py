"""The stages of a conversion. Splitting, retries and lost workers are handled as in a comparison."""

import errno
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from tensordrift import storage
from tensordrift.errors import InputError, UnreadableError, WorkerLostError
from tensordrift.formats.writing import Encoding, encoding, write_chunks
from tensordrift.paths import make_folder
from tensordrift.pipeline.convert import journal
from tensordrift.pipeline.convert.items import Item
from tensordrift.pipeline.convert.request import STATE
from tensordrift.pipeline.convert.sources import Source
from tensordrift.pipeline.run import Run
from tensordrift.reports import conversion as report
from tensordrift.reports.conversion import Converted, Outcome
from tensordrift.runtime import scratch
from tensordrift.runtime.batches import Batch
from tensordrift.runtime.dispatch import BatchResult, JobKey, work_through
from tensordrift.runtime.plans import Plan, fill
from tensordrift.runtime.retries import is_last_attempt
from tensordrift.store import folders
from tensordrift.tensors.boxes import Chunks
from tensordrift.tensors.views import View

_UNWRITABLE = (errno.EEXIST, errno.EISDIR, errno.ENOTDIR, errno.ENAMETOOLONG, errno.EACCES)


@dataclass(frozen=True)
class Destination:
    out: Path
    staging: Path  # on the same file system, so that a finished file arrives by a rename
    journal: Path
    inputs: tuple[str, ...]  # nothing is written inside these

    def partial(self, plan: int, job: int) -> Path:
        return self.staging / f"partial-{plan}-{job}"


class _Job(NamedTuple):
    row: int
    view: View
    encoded: Encoding
    file: str
    recipe: bytes


@contextmanager
def destination(out: Path, inputs: Sequence[str], state: Path | None = None) -> Iterator[Destination]:
    make_folder(state := state or out / STATE)
    with folders.staging(state, folders.new_run_id(datetime.now(UTC))) as staging:
        yield Destination(out, staging, state / "journal", tuple(map(storage.resolved, inputs)))


def plan_conversion(run: Run, sources: Sequence[Source], to: Destination) -> list[Plan]:
    """Return a plan for each source, made in the workers. Tensors that are done already get no job."""
    plans = [Plan(to.staging, number) for number in range(len(sources))]

    def attempt(plan: Plan) -> None:
        source = sources[plan.number]
        try:
            run.workers.call(_plan_source, source, to, plan)
        except (UnreadableError, OSError, WorkerLostError) as error:
            if not (is_last_attempt() or isinstance(error, UnreadableError)):
                raise
            cause = str(error) if isinstance(error, UnreadableError) else f"{source.path}: {error}"
            _save([Item("", source.path, failure=cause)], to, plan)

    with run.progress("Listing tensors", len(plans)) as advance:
        fill(run.workers, plans, attempt, advance)
    return plans


def convert(run: Run, batch: Batch, to: Destination) -> Path:
    """Return the file of the batch's result."""
    return run.workers.call(_convert_batch, to, batch, is_last_attempt())


def write_manifest(
    run: Run, plans: Sequence[Plan], written: Sequence[Path], to: Destination
) -> report.ConversionSummary:
    return report.write_manifest(to.out, finish(plans, written, to), tuple(run.notes))


def finish(plans: Sequence[Plan], written: Sequence[Path], to: Destination) -> list[Converted]:
    """Return a row for every tensor, once the files that several workers wrote are in place."""
    results: list[BatchResult] = list(map(scratch.load, written))
    failures = {key: reason for found in results for key, reason in found.failures.items()}
    pieces = Counter(key for found in results for key in found.pieces[["plan", "job"]].tolist())
    rows = []
    for plan in plans:
        found: list[Converted] = plan.rows()
        for number, job in enumerate(plan.jobs()):
            failure = failures.get((plan.number, number))
            if failure is None and pieces[plan.number, number] > 1:
                try:
                    _place(to, to.partial(plan.number, number), job)
                except UnreadableError as error:
                    failure = str(error)
            if failure:
                found[job.row] = found[job.row]._replace(file=None, status=Outcome.FAILED, reason=failure)
        rows += found
    return rows


def _plan_source(source: Source, to: Destination, plan: Plan) -> None:
    _save(source.items(), to, plan)


def _save(items: Sequence[Item], to: Destination, plan: Plan) -> None:
    done, rows, jobs = journal.read(to.journal), list[Converted](), []
    for item in items:
        row = Converted(item.step, item.rank, item.model, item.name, item.source, Outcome.FAILED, item.failure)
        if item.failure or item.view is None:
            rows.append(row if item.failure else row._replace(status=Outcome.SKIPPED, reason=item.skip))
            continue
        try:
            job = _job(len(rows), item, item.view, to)
        except ValueError as error:
            rows.append(row._replace(reason=f"{item.source}: {error}."))
            continue
        is_done = journal.entry(job.recipe, to.out / job.file) in done
        jobs += [] if is_done else [job]
        status, shape = Outcome.UNCHANGED if is_done else Outcome.CONVERTED, list(job.view.shape)
        rows.append(
            row._replace(status=status, file=job.file, dtype=job.encoded.dtype, shape=shape, layout=item.layout)
        )
    plan.save(rows, jobs, [(job.row, job.view.nbytes, Chunks.of(job.view.shape).count) for job in jobs])


def _job(row: int, item: Item, view: View, to: Destination) -> _Job:
    real = os.path.realpath(to.out / item.file)
    if any(f"{real}/".startswith(f"{path}/") for path in to.inputs):
        raise ValueError(f"{real} lies inside the dump. Choose another output folder")
    return _Job(row, view, encoding(item.form, view, item.name), item.file, journal.recipe(item))


def _convert_batch(to: Destination, batch: Batch, last_attempt: bool) -> Path:
    def write(job: _Job, key: JobKey, chunks: range) -> None:
        try:
            write_chunks(to.partial(*key), job.view, job.encoded, chunks)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise InputError(f"{to.out} is full. Free some space, and run again: what is done is kept.") from error
            raise
        if len(chunks) == Chunks.of(job.view.shape).count:
            _place(to, to.partial(*key), job)

    return work_through(batch, last_attempt, write).save(batch)


def _place(to: Destination, written: Path, job: _Job) -> None:
    file = to.out / job.file
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        written.replace(file)
    except OSError as error:
        if error.errno in _UNWRITABLE:
            raise UnreadableError(f"{file} cannot be written: {error.strerror}") from error
        raise
    journal.record(to.journal, job.recipe, file)
