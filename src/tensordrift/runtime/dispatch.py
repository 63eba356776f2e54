"""Handing batches to the workers, and going on when a file is damaged or kills its worker."""

import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import FIRST_COMPLETED, wait
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tensordrift import storage
from tensordrift.errors import InputError, UnreadableError, WorkerLostError
from tensordrift.metrics.sums import SUMS, Sums
from tensordrift.runtime import scratch
from tensordrift.runtime.batches import Batch, Pieces
from tensordrift.runtime.plans import job_at
from tensordrift.runtime.workers import Pool
from tensordrift.storage.records import Extent
from tensordrift.tensors.extents import extents
from tensordrift.tensors.views import View

_MOST_KILLERS = 20  # more files than this do not kill workers: the machine does
_TICK_SECONDS = 1.0

JobKey = tuple[int, int]  # the numbers of a plan, and of a job in it


class BatchResult(NamedTuple):
    pieces: Pieces  # those that were done
    failures: dict[JobKey, str]  # a job that is here counts as not done, whatever became of its pieces
    sums: Sums = np.zeros(0, SUMS)  # a record for each chunk of the pieces, if they were measured
    extras: Sequence[Any] = ()  # whatever else the stage found
    resumed: bool = False  # from a run that was interrupted

    def save(self, batch: Batch) -> Path:
        scratch.save(path := batch.file("result"), self)
        return path


def run_batches(
    workers: Pool, batches: Sequence[Batch], work: Callable[[Batch], Path], advance: Callable[[int], None]
) -> list[Path]:
    """Return the file of each batch's result. `work` makes one, with its own retries.

    When a batch still loses its worker, the piece that it died on is tried alone, and the rest goes on without it.
    """
    results, killers = [], 0
    with workers.threads() as start:
        running = {start(work, batch): batch for batch in batches}
        while running:
            done, _ = wait(running, _TICK_SECONDS, FIRST_COMPLETED)
            size = 0
            for future in done:
                batch = running.pop(future)
                try:
                    results.append(future.result())
                except WorkerLostError as error:
                    if parts := _suspect_and_rest(batch, error):
                        running |= {start(work, part): part for part in parts}
                        continue
                    if (killers := killers + 1) > _MOST_KILLERS:
                        raise _machine_trouble(error) from error
                    results.append(_given_up(batch, error).save(batch))
                size += batch.bytes
            advance(size)
    return results


def work_through(batch: Batch, last_attempt: bool, do: Callable[[Any, JobKey, range], None]) -> BatchResult:
    """Return which pieces `do` did, in a worker. An I/O error is raised, unless this is the last attempt."""
    pieces, done, failures = batch.pieces(), [], {}
    jobs = ((job_at(batch.folder, *piece[:2]), piece[:2], range(*piece[2:4])) for piece in pieces.tolist())
    with batch.file("position").open("wb", buffering=0) as position:
        for index, (job, key, chunks) in enumerate(storage.ahead(jobs, _from_start)):
            os.pwrite(position.fileno(), index.to_bytes(8), 0)  # outlives us, if this piece kills us
            try:
                do(job, key, chunks)
                done.append(index)
            except UnreadableError as error:
                failures[key] = str(error)
            except MemoryError:
                failures[key] = f"{_files(job)}: its shape is too large for the memory, or is damaged"
            except OSError as error:
                if not last_attempt:
                    raise
                failures[key] = f"{_files(job)}: every attempt to read it failed: {error}"
    return BatchResult(pieces[done], failures)


def _from_start(piece: tuple[Any, JobKey, range]) -> Iterable[Extent]:
    """Return the bytes of a job's first piece. Its others go on through a large file, which needs no notice."""
    job, _, chunks = piece
    return () if chunks.start else extents(job)


def _suspect_and_rest(batch: Batch, error: WorkerLostError) -> list[Batch]:
    """Return a batch of the piece that the worker died on, and one of the others; or none, if it was alone."""
    position = batch.file("position")
    if not position.exists():
        raise _machine_trouble(error) from error
    pieces, index = batch.pieces(), int.from_bytes(position.read_bytes())
    parts = {"a": pieces[index : index + 1], "b": np.delete(pieces, index)} if len(pieces) > 1 else {}
    return [Batch.of(batch.folder, batch.name + suffix, part) for suffix, part in parts.items()]


def _given_up(batch: Batch, error: WorkerLostError) -> BatchResult:
    pieces = batch.pieces()
    [key] = pieces[["plan", "job"]].tolist()
    return BatchResult(pieces[:0], {key: f"{_files(job_at(batch.folder, *key))}: on every attempt to read it, {error}"})


def _machine_trouble(error: WorkerLostError) -> InputError:
    return InputError(
        f"Workers keep being lost, whatever they read: {error}. If memory is short, lower resources.workers "
        "in --config; if the disk is slow, raise resources.timeout_seconds."
    )


def _files(job: Sequence[object]) -> str:
    return " or ".join(list(dict.fromkeys(path for view in job if isinstance(view, View) for path in view.paths()))[:4])
