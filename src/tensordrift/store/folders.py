"""Where things lie in a store. docs/store.md has the layout."""

import glob
import hashlib
import os
import re
import secrets
import shutil
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from datetime import UTC, datetime, timedelta
from itertools import chain
from pathlib import Path

from tensordrift import paths, storage
from tensordrift.errors import InputError
from tensordrift.files import StrPath, storable
from tensordrift.store import documents, mirrors, owners, turns

_DEFAULT = "data/store"
ABANDONED_SECONDS = 7 * 24 * 3600  # far more than clocks disagree by
RUN_ID = re.compile(r"\d{8}-\d{6}-[0-9a-f]{6}")
TIME_IN_ID = len("20260101-000000")


def locate(store: StrPath | None) -> Path:
    """Return the folder of the store that was given, or else named by TENSORDRIFT_STORE, or else the default.

    For a store in S3 that is its mirror, so reach its files through `documents`.
    """
    found = paths.location(store or os.environ.get("TENSORDRIFT_STORE") or _DEFAULT)
    return mirrors.of(found) if storage.is_remote(found) else Path(found)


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


def after(now: datetime, earlier: datetime | None) -> datetime:
    """Return `now`; or the moment after a stored time, if that came from a host whose clock is ahead of ours."""
    return max(now, earlier.replace(tzinfo=UTC) + timedelta(microseconds=1)) if earlier else now


def run_folder(store: Path, run_id: str) -> Path:
    return store / "runs" / run_id


def run_location(store: Path, run_id: str) -> str:
    return documents.location(store, f"runs/{run_id}")


def unfinished(store: Path, target: str, golden: str) -> Path:
    return store / "unfinished" / hashlib.sha256(os.fsencode(f"{target}\0{golden}")).hexdigest()[:16]


def forget_unfinished(folder: Path) -> None:
    """Remove the kept batches of a run that was published, and those of any run that was given up long ago."""
    shutil.rmtree(folder, ignore_errors=True)
    with suppress(OSError):
        for other in folder.parent.iterdir():
            if other.stat().st_mtime < time.time() - ABANDONED_SECONDS:
                shutil.rmtree(other, ignore_errors=True)
        folder.parent.rmdir()


def turn_of_job(store: Path, job: str) -> AbstractContextManager[None]:
    """Return the job's turn, to hold so that a job that is started twice never takes one dump twice."""
    _create(store)
    return turns.turn(store, f"jobs/{job}/turn")


@contextmanager
def staging(store: Path, run_id: str) -> Iterator[Path]:
    """Yield a scratch folder in the store's folder, removed at the end. Those of killed runs are removed first."""
    folder = store / "staging" / f"{run_id}{owners.this_process()}"
    _create(store)
    try:
        with _writing(store):
            folder.mkdir(parents=True)
            _sweep(folder)
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _create(store: Path) -> None:
    """Make the store if it is new, and raise before any work is done if it cannot be written."""
    if mirrors.origin(store):
        documents.write(store, "runs/.keep", "")
    with _writing(store):
        (store / "runs").mkdir(parents=True, exist_ok=True)


@contextmanager
def _writing(store: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        remedy = "Choose another with --store."
        raise InputError(f"Cannot write to the store {store}: {error.strerror}. {remedy}") from error


def _sweep(own: Path) -> None:
    """Remove the folders whose process has ended, and those in which nothing has changed for a week."""
    long_ago = own.stat().st_mtime - ABANDONED_SECONDS  # by the clock that stamps the files
    for other in own.parent.iterdir():
        with suppress(OSError):
            is_idle = all(path.lstat().st_mtime < long_ago for path in chain([other], other.rglob("*")))
            if RUN_ID.match(other.name) and (is_idle or owners.has_ended(other.name)):
                shutil.rmtree(other, ignore_errors=True)
