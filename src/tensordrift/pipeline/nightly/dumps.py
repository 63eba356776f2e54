"""Finding a job's newest finished dump."""

import os
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import UTC, datetime
from typing import NamedTuple

from tensordrift import storage
from tensordrift.errors import InputError, NoNewDumpError
from tensordrift.formats.folders import natural
from tensordrift.paths import location
from tensordrift.store import listings

_REQUESTS = 16  # under way at a time, for the markers of dumps in S3


class Found(NamedTuple):
    path: str  # with links resolved, so that it means the same dump tomorrow
    finished_at: datetime  # UTC, as the store holds times
    fingerprint: str
    notes: list[str]


def newest(pattern: str, marker: str | None, goldens: Collection[str]) -> Found:
    """Return the match that was finished last, by its marker's time or else its own. A golden is no candidate."""
    markers = {path: _marker(path, marker) for path in storage.glob(pattern)}
    excluded = {*map(storage.resolved, goldens), *(storage.resolved(file) for file in markers.values() if marker)}
    matches = [path for path in markers if storage.resolved(path) not in excluded]
    with ThreadPoolExecutor(_REQUESTS) as pool:
        marked = pool.map(_modified, [markers[path] for path in matches])
        times = {path: time for path, time in zip(matches, marked, strict=True) if time}
    latest = max(times.values(), default=0)
    waiting = [path for path in matches if path not in times and (_modified(path) or -1) >= latest]
    notes = [f"{path} is not finished: {_missing(markers[path], path)}" for path in sorted(waiting, key=natural)[-1:]]
    if not times:
        raise NoNewDumpError("".join(notes) or _no_match(pattern, bool(markers)))
    path = storage.resolved(max(times, key=lambda path: (times[path], natural(path))))
    files = listings.listing(path)
    if not marker:  # a folder's own time misses what is written deeper inside it
        latest = max((stamp.modified for stamp in files.values()), default=latest)
    return Found(path, as_time(latest), listings.fingerprint(files), notes)


def made(dump: str, marker: str | None) -> Found:
    """Return the dump that a job's command has made. Raises InputError if it is empty, or lacks its marker."""
    files = listings.listing(path := storage.resolved(dump))
    if not files:
        raise InputError(f"There is nothing in {dump}. The job's command must write its dump to $TENSORDRIFT_DUMP.")
    if marker and not _modified(_marker(dump, marker)):
        raise InputError(f"The job's command has ended, but {_missing(_marker(dump, marker), dump)}")
    return Found(path, as_time(max(stamp.modified for stamp in files.values())), listings.fingerprint(files), [])


def as_time(nanoseconds: int) -> datetime:
    return datetime.fromtimestamp(nanoseconds / 1e9, UTC).replace(tzinfo=None)


def _no_match(pattern: str, has_excluded: bool) -> str:
    if has_excluded:
        return f"No dump matches {pattern}, other than the golden or the baseline."
    folder = os.path.dirname(pattern.partition("*")[0])
    missing = "" if storage.is_folder(folder) else f" There is no folder {folder}."
    return f"No dump matches {pattern}.{missing}" + " Variables are not filled in in a path." * ("$" in pattern)


def _missing(marker: str, dump: str) -> str:
    if marker.startswith(f"{dump}/") and storage.is_archive_name(dump) and storage.is_file(dump):
        return "an archive's marker must lie beside it. Set `done` to ../{name}.ok, or leave it out."
    return f"{marker}, which `done` names, is missing."


def _marker(dump: str, marker: str | None) -> str:
    return location(os.path.join(dump, (marker or ".").replace("{name}", os.path.basename(dump))))


def _modified(path: str) -> int | None:
    """Return the time of a file or a folder, if it is there. A folder in S3 has that of its latest object."""
    with suppress(FileNotFoundError, NotADirectoryError):
        return max(storage.stat(path).modified, 1)  # some archives set every time to 0
    files = listings.listing(path) if storage.is_remote(path) else {}
    return max((stamp.modified for stamp in files.values()), default=None)
