"""Where things lie in a store, and how a run appears in it: whole, by one rename, or not at all.

<store>/runs/<run id>/{runs,tensors,faults}.parquet     published runs
<store>/staging/<run id>/                               runs under way, each locked by its process
<store>/unfinished/<digest of the two paths>/           the finished batches of runs that were interrupted
<store>/baselines/<decision id>.{parquet,json}          a decision on a job's baseline, and the files that it accepted
<store>/reports/<run id>.html                           reports
<store>/jobs/<job>/                                     locked while the job runs; holds what was notified
"""

import glob
import hashlib
import os
import re
import secrets
import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import datetime
from pathlib import Path

from tensordrift.errors import InputError
from tensordrift.files import StrPath, storable
from tensordrift.locks import is_locked, locked
from tensordrift.paths import absolute

_DEFAULT = "data/store"
_UNFINISHED_SECONDS = 7 * 24 * 3600
_RUN_ID = re.compile(r"\d{8}-\d{6}-[0-9a-f]{6}")


def locate(store: StrPath | None) -> Path:
    """Return the absolute path of the store that was given, or else named by TENSORDRIFT_STORE, or else the default."""
    return Path(absolute(store or os.environ.get("TENSORDRIFT_STORE") or _DEFAULT))


def require_queryable(store: Path) -> None:
    """Raise if the store has a path under which DuckDB opens no file."""
    path = str(store)
    if storable(path) != path or ("\\" in path and glob.escape(path) != path):
        raise InputError(
            f"The path of the store {path} is not UTF-8, or has both a backslash and one of * ? [. "
            "Choose another with --store."
        )


def new_run_id(started_at: datetime) -> str:
    return f"{started_at:%Y%m%d-%H%M%S}-{secrets.token_hex(3)}"


def run_folder(store: Path, run_id: str) -> Path:
    return store / "runs" / run_id


def run_ids(store: Path) -> list[str]:
    """Return the ids of the runs. One that we may not read is an error, or an older one would seem the latest."""
    found = []
    try:
        for name in sorted(os.listdir(store / "runs")):
            with suppress(FileNotFoundError, NotADirectoryError):
                os.stat(run_folder(store, name) / "runs.parquet")
                found.append(name)
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}. Check its permissions.") from error
    return found


def unfinished(store: Path, target: str, golden: str) -> Path:
    return store / "unfinished" / hashlib.sha256(os.fsencode(f"{target}\0{golden}")).hexdigest()[:16]


def forget_unfinished(folder: Path) -> None:
    """Remove the kept batches of a run that was published, and those of any run that was given up long ago."""
    shutil.rmtree(folder, ignore_errors=True)
    with suppress(OSError):
        for other in folder.parent.iterdir():
            if other.stat().st_mtime < time.time() - _UNFINISHED_SECONDS:
                shutil.rmtree(other, ignore_errors=True)
        folder.parent.rmdir()


def decision_file(store: Path, decision_id: str, suffix: str) -> Path:
    return store / "baselines" / f"{decision_id}.{suffix}"


def decision_files(store: Path) -> Iterator[Path]:
    yield from (store / "baselines").glob("*.parquet")


def report_file(store: Path, run_id: str) -> Path:
    return store / "reports" / f"{run_id}.html"


def job_folder(store: Path, job: str) -> Path:
    return store / "jobs" / job


@contextmanager
def turn_of_job(store: Path, job: str) -> Iterator[None]:
    """Hold the job's lock, so that a job that is started twice never takes one dump twice."""
    with _writing(store):
        for made in (store / "runs", job_folder(store, job)):
            made.mkdir(parents=True, exist_ok=True)
    with locked(job_folder(store, job)):
        yield


@contextmanager
def staging(store: Path, run_id: str) -> Iterator[Path]:
    """Yield a scratch folder on the store's file system, removed at the end. Those of killed runs are removed first."""
    folder = store / "staging" / run_id
    with ExitStack() as stack:
        with _writing(store):
            for made in (store / "runs", folder.parent):
                made.mkdir(parents=True, exist_ok=True)
            # Held while the folder is made and locked, so that another run cannot take it for abandoned in between.
            with locked(folder.parent):
                _sweep(folder.parent)
                folder.mkdir()
                stack.enter_context(locked(folder))
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        yield folder


@contextmanager
def _writing(store: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        remedy = "Choose another with --store."
        raise InputError(f"Cannot write to the store {store}: {error.strerror}. {remedy}") from error


def _sweep(folder: Path) -> None:
    for other in folder.iterdir():
        if _RUN_ID.fullmatch(other.name) and is_locked(other) is False:
            shutil.rmtree(other, ignore_errors=True)
