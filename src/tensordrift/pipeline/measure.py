"""Stage 4: convert and compare. Workers read each batch through its views, a chunk at a time, into the kernel."""

import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, wait
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tensordrift.errors import InputError, UnreadableError, WorkerLostError
from tensordrift.metrics import kernel
from tensordrift.metrics.extras import Extras, Found
from tensordrift.metrics.sums import SUMS, Sums
from tensordrift.pipeline import resume, scratch
from tensordrift.pipeline.plans import job_at
from tensordrift.pipeline.rows import Job
from tensordrift.pipeline.run import Run
from tensordrift.pipeline.split import Batch, Pieces
from tensordrift.plugins import Plugins
from tensordrift.tensors.boxes import Chunks
from tensordrift.tensors.views import View

_MOST_KILLERS = 20  # more files than this do not kill workers: the machine does
_TICK_SECONDS = 1.0
_CHANGED = "the file changed during the run. Wait for the dump to finish, and run again."

JobKey = tuple[int, int]  # the numbers of a unit, and of a job in it


class Measured(NamedTuple):
    """What a batch found."""

    pieces: Pieces  # those that were measured
    failures: dict[JobKey, str]  # a job that is here counts as unmeasured, whatever became of its pieces
    sums: Sums = np.zeros(0, SUMS)  # a record for each chunk of the pieces
    extras: Sequence[Found] = ()  # an item a piece, if any were asked for
    resumed: bool = False  # from a run that was interrupted


def measure_all(
    run: Run, batches: Sequence[Batch], attempt: Callable[[Batch], None], advance: Callable[[int], None]
) -> list[Batch]:
    """Run every batch through `attempt`, which retries. Returns the batches that hold the results.

    When a batch still loses its worker, the piece that it died on is tried alone, and the rest goes on without it.
    """
    finished, killers = [], 0
    with run.workers.threads() as start:
        running = {start(attempt, batch): batch for batch in batches}
        while running:
            done, _ = wait(running, _TICK_SECONDS, FIRST_COMPLETED)
            size = 0
            for future in done:
                batch = running.pop(future)
                try:
                    future.result()
                except WorkerLostError as error:
                    if smaller := _isolate(batch, error):
                        running |= {start(attempt, part): part for part in smaller}
                        continue
                    if (killers := killers + 1) > _MOST_KILLERS:
                        raise _machine_trouble(error) from error
                finished.append(batch)
                size += batch.bytes
            advance(size)
    return finished


def measure(run: Run, batch: Batch, last_attempt: bool) -> None:
    extras = Extras(run.request.kl, Plugins.of(run.request.plugins).metrics, run.settings.plugin_arguments)
    keep_in = None if extras or run.request.plugins else run.unfinished
    run.workers.call(measure_batch, batch, last_attempt, extras, run.started_at.timestamp(), keep_in)


def measure_batch(batch: Batch, last_attempt: bool, extras: Extras, began: float, keep_in: Path | None) -> None:
    """In a worker. `began` is when the run did."""
    kept = keep_in and resume.Kept.of(keep_in, batch)
    if kept and (earlier := kept.load()) is not None:
        scratch.save(batch.file("measured"), Measured(batch.pieces(), {}, earlier, resumed=True))
        return
    sums, found, paths = [], [], {}
    has_extras = bool(extras)

    def measure_piece(job: Job, key: JobKey, chunks: range) -> None:
        if has_extras:
            records, more = extras.measure(job.target, job.golden)
            found.append(more)
        else:
            records = kernel.measure(job.target, job.golden, Chunks.of(job.target.shape), chunks)
        sums.append(records.tobytes())
        paths[key] = *job.target.paths(), *job.golden.paths()

    done = work_through(batch, last_attempt, measure_piece)
    stamps = {path: resume.stamp(path) for path in {path for own in paths.values() for path in own}}
    if changed := {path for path, stamp in stamps.items() if _has_changed(path, stamp, began)}:
        done.failures.update({key: f"{path}: {_CHANGED}" for key in paths for path in paths[key] if path in changed})
    done = done._replace(sums=np.frombuffer(b"".join(sums), SUMS), extras=found)
    if kept and not done.failures:
        kept.save(stamps, done.sums)
    scratch.save(batch.file("measured"), done)


def _has_changed(path: str, stamp: resume.Stamp, began: float) -> bool:
    """A file that was written during the run may have been read half old and half new. One that is gone counts too."""
    # A time in the future is a file server's fast clock. A folder stands for values that its manifest holds.
    return not stamp or (began < stamp[2] / 1e9 <= time.time() and not os.path.isdir(path))


def work_through(batch: Batch, last_attempt: bool, do: Callable[[Any, JobKey, range], None]) -> Measured:
    """Do each piece's chunks. A damaged file is a result; an I/O error is raised, unless this is the last attempt."""
    pieces, done, failures = batch.pieces(), [], {}
    with batch.file("position").open("wb", buffering=0) as position:
        for index, (unit, number, start, stop, _) in enumerate(pieces.tolist()):
            os.pwrite(position.fileno(), index.to_bytes(8), 0)  # outlives us, if this piece kills us
            job, key = job_at(batch.folder, unit, number), (unit, number)
            try:
                do(job, key, range(start, stop))
                done.append(index)
            except UnreadableError as error:
                failures[key] = str(error)
            except MemoryError:
                failures[key] = f"{_files(job)}: its shape is too large for the memory, or is damaged"
            except OSError as error:
                if not last_attempt:
                    raise
                failures[key] = f"{_files(job)}: every attempt to read it failed: {error}"
    return Measured(pieces[done], failures)


def _isolate(batch: Batch, error: WorkerLostError) -> list[Batch]:
    """The batch in two: the suspect, and the rest. If it was alone already, it is reported, and nothing is left."""
    position = batch.file("position")
    if not position.exists():
        raise _machine_trouble(error) from error
    pieces, index = batch.pieces(), int.from_bytes(position.read_bytes())
    suspect, rest = pieces[index : index + 1], np.delete(pieces, index)
    if len(rest):
        return [Batch.of(batch.folder, f"{batch.name}a", suspect), Batch.of(batch.folder, f"{batch.name}b", rest)]
    [key] = suspect[["unit", "job"]].tolist()
    reason = f"{_files(job_at(batch.folder, *key))}: on every attempt to read it, {error}"
    scratch.save(batch.file("measured"), Measured(rest, {key: reason}))
    return []


def _machine_trouble(error: WorkerLostError) -> InputError:
    return InputError(
        f"Workers keep being lost, whatever they read: {error}. If memory is short, lower resources.workers "
        "in --config; if the disk is slow, raise resources.timeout_seconds."
    )


def _files(job: Job) -> str:
    return " or ".join(list(dict.fromkeys(path for view in job if isinstance(view, View) for path in view.paths()))[:4])
