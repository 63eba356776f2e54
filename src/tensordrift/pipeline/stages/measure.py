"""Measure: workers read each batch through its views, a chunk at a time, into the kernel."""

import time
from pathlib import Path

import numpy as np

from tensordrift import storage
from tensordrift.metrics import kernel
from tensordrift.metrics.extras import Extras
from tensordrift.metrics.sums import SUMS, Sums
from tensordrift.pipeline.run import Run
from tensordrift.pipeline.stages.rows import Job
from tensordrift.plugins import Plugins
from tensordrift.runtime.batches import Batch
from tensordrift.runtime.dispatch import BatchResult, JobKey, work_through
from tensordrift.runtime.resume import Kept
from tensordrift.runtime.retries import is_last_attempt
from tensordrift.stamps import Stamp, stamp
from tensordrift.tensors.boxes import Chunks
from tensordrift.tensors.gathered import Gathered
from tensordrift.tensors.views import Stored

_LARGE = 1 << 16  # bytes
_CHANGED = "the file changed during the run. Wait for the dump to finish, and run again."


def measure(run: Run, batch: Batch) -> Path:
    """Return the file of one batch's measurements, which a worker process takes."""
    extras = Extras(run.request.kl, Plugins.of(run.request.plugins).metrics, run.settings.plugin_arguments)
    keep_in = None if extras or run.request.plugins else run.unfinished
    return run.workers.call(_measure_in_worker, batch, is_last_attempt(), extras, run.started_at.timestamp(), keep_in)


def _measure_in_worker(batch: Batch, last_attempt: bool, extras: Extras, began: float, keep_in: Path | None) -> Path:
    kept = keep_in and Kept.of(keep_in, batch)
    if kept and (earlier := kept.load()) is not None:
        return BatchResult(batch.pieces(), {}, np.frombuffer(earlier, SUMS), resumed=True).save(batch)
    sums, found, paths, known = [], [], {}, dict[object, Sums]()
    has_extras = bool(extras)

    def measure_piece(job: Job, key: JobKey, chunks: range) -> None:
        if has_extras:
            records, more = extras.measure(job.target, job.golden)
            found.append(more)
        elif (same := _content(job, chunks)) in known:
            records = known[same]
        else:
            records = kernel.measure(job.target, job.golden, Chunks.of(job.target.shape), chunks)
            known.update({same: records} if same else {})
        sums.append(records.tobytes())
        paths[key] = *job.target.paths(), *job.golden.paths()

    done = work_through(batch, last_attempt, measure_piece)
    stamps = {path: stamp(path) for path in {path for own in paths.values() for path in own}}
    if changed := {path for path in stamps if _has_changed(path, stamps[path], began)}:
        done.failures.update({key: f"{path}: {_CHANGED}" for key in paths for path in paths[key] if path in changed})
    done = done._replace(sums=np.frombuffer(b"".join(sums), SUMS), extras=found)
    if kept and not done.failures:
        kept.save(stamps, done.sums.tobytes())
    return done.save(batch)


def _content(job: Job, chunks: range) -> object:
    """Return what two pieces have in common if they hold the same bytes, as an output and the next op's input do."""
    if job.target.nbytes < _LARGE:
        return None
    views = job.target, job.golden
    keys = [each.key if isinstance(each, Gathered) else each if type(each) is Stored else None for each in views]
    return (*keys, chunks) if all(keys) else None


def _has_changed(path: str, found: Stamp | None, began: float) -> bool:
    """Return whether the file is gone or was written since the run began: it may have been read half old."""
    if storage.is_remote(path):  # only the version that was listed is ever read
        return False
    # A time in the future is a file server's fast clock. A folder stands for values that its manifest holds.
    return not found or (began < found.changed / 1e9 <= time.time() and not storage.is_folder(path))
