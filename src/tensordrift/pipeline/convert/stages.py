"""The stages of a conversion. Splitting, retries and lost workers are handled as in a comparison."""

import errno
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from tensordrift.errors import InputError, UnreadableError, WorkerLostError
from tensordrift.formats.writing import Encoding, encoding, write_chunks
from tensordrift.paths import make_folder
from tensordrift.pipeline import scratch
from tensordrift.pipeline.convert import journal
from tensordrift.pipeline.convert.conversion import Source
from tensordrift.pipeline.convert.items import Item
from tensordrift.pipeline.measure import JobKey, Measured, work_through
from tensordrift.pipeline.plans import UnitPlan, fill
from tensordrift.pipeline.run import Run
from tensordrift.pipeline.split import Batch
from tensordrift.reports import conversion as report
from tensordrift.reports.conversion import Converted, Outcome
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

    def partial(self, unit: int, job: int) -> Path:
        return self.staging / f"partial-{unit}-{job}"


class _Job(NamedTuple):
    row: int
    view: View
    encoded: Encoding
    file: str
    recipe: bytes


@contextmanager
def destination(run: Run, out: Path, state: Path, inputs: Sequence[str]) -> Iterator[Destination]:
    make_folder(state)
    with folders.staging(state, folders.new_run_id(run.started_at)) as staging:
        yield Destination(out, staging, state / "journal", tuple(map(os.path.realpath, inputs)))


def plan(run: Run, to: Destination, sources: Sequence[Source], last_attempt: bool) -> list[UnitPlan]:
    """In the workers, list each source's tensors, and find those that are done already."""
    plans = [UnitPlan(to.staging, number) for number in range(len(sources))]

    def attempt(unit: UnitPlan) -> None:
        source = sources[unit.number]
        try:
            run.workers.call(_plan_source, source, to, unit)
        except (UnreadableError, OSError, WorkerLostError) as error:
            if not (last_attempt or isinstance(error, UnreadableError)):
                raise
            cause = str(error) if isinstance(error, UnreadableError) else f"{source.path}: {error}"
            _save([Item("", source.path, failure=cause)], to, unit)

    fill(run.workers, plans, attempt)
    return plans


def convert(run: Run, to: Destination, batch: Batch, last_attempt: bool) -> None:
    run.workers.call(_convert_batch, to, batch, last_attempt)


def write_manifest(
    run: Run, to: Destination, plans: Sequence[UnitPlan], batches: Sequence[Batch]
) -> report.ConversionSummary:
    return report.write_manifest(to.out, finish(to, plans, batches), tuple(run.notes))


def finish(to: Destination, plans: Sequence[UnitPlan], batches: Sequence[Batch]) -> list[Converted]:
    """Put in place the files that several workers wrote. Gives a row for every tensor."""
    results: list[Measured] = [scratch.load(batch.file("measured")) for batch in batches]
    failures = {key: reason for found in results for key, reason in found.failures.items()}
    pieces = Counter(key for found in results for key in found.pieces[["unit", "job"]].tolist())
    rows = []
    for unit in plans:
        found: list[Converted] = unit.rows()
        for number, job in enumerate(unit.jobs()):
            failure = failures.get((unit.number, number))
            if failure is None and pieces[unit.number, number] > 1:
                try:
                    _place(to, to.partial(unit.number, number), job)
                except UnreadableError as error:
                    failure = str(error)
            if failure:
                found[job.row] = found[job.row]._replace(file=None, status=Outcome.FAILED, reason=failure)
        rows += found
    return rows


def _plan_source(source: Source, to: Destination, unit: UnitPlan) -> None:
    _save(source.items(), to, unit)


def _save(items: Sequence[Item], to: Destination, unit: UnitPlan) -> None:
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
    unit.save(rows, jobs, [(job.row, job.view.nbytes, Chunks.of(job.view.shape).count) for job in jobs])


def _job(row: int, item: Item, view: View, to: Destination) -> _Job:
    real = os.path.realpath(to.out / item.file)
    if any(f"{real}/".startswith(f"{path}/") for path in to.inputs):
        raise ValueError(f"{real} lies inside the dump. Choose another output folder")
    return _Job(row, view, encoding(item.form, view, item.name), item.file, journal.recipe(item))


def _convert_batch(to: Destination, batch: Batch, last_attempt: bool) -> None:
    def write(job: _Job, key: JobKey, chunks: range) -> None:
        try:
            write_chunks(to.partial(*key), job.view, job.encoded, chunks)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise InputError(f"{to.out} is full. Free some space, and run again: what is done is kept.") from error
            raise
        if len(chunks) == Chunks.of(job.view.shape).count:
            _place(to, to.partial(*key), job)

    scratch.save(batch.file("measured"), work_through(batch, last_attempt, write))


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
