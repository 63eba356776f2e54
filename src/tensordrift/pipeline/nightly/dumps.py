"""Finding a job's newest finished dump."""

import glob
import os
from collections.abc import Collection
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from tensordrift.formats.folders import natural
from tensordrift.stamps import Stamp
from tensordrift.store import listings


class NoNewDumpError(Exception):
    """A job has nothing to compare. The message says what was found instead."""


class Found(NamedTuple):
    path: str  # with links resolved, so that it means the same dump tomorrow
    finished_at: datetime  # UTC, as the store holds times
    fingerprint: str
    notes: list[str]


def newest(folder: Path, pattern: str, marker: str | None, goldens: Collection[str]) -> Found:
    """Return the match that was finished last, by its marker's time or else its own. A golden is no candidate."""
    pattern = os.path.expanduser(pattern)
    only_stars = "*".join(map(glob.escape, pattern.split("*")))
    matches = [os.path.normpath(folder / match) for match in glob.glob(only_stars, root_dir=folder)]
    markers = {path: _marker(path, marker) for path in matches}
    excluded = {*map(os.path.realpath, goldens), *(os.path.realpath(file) for file in markers.values() if marker)}
    matches = [path for path in matches if os.path.realpath(path) not in excluded]
    times = {path: time for path in matches if (time := _modified(markers[path]))}
    latest = max(times.values(), default=0)
    waiting = [path for path in matches if path not in times and (_modified(path) or -1) >= latest]
    notes = [f"{path} is not finished: {markers[path]} is missing." for path in sorted(waiting, key=natural)[-1:]]
    if not times:
        raise NoNewDumpError("".join(notes) or f"No dump matches {os.path.normpath(folder / pattern)}.")
    path = os.path.realpath(max(times, key=lambda path: (times[path], natural(path))))
    files = listings.listing(path)
    if not marker:  # a folder's own time misses what is written deeper inside it
        latest = max((stamp.modified for stamp in files.values()), default=latest)
    finished_at = datetime.fromtimestamp(latest / 1e9, UTC).replace(tzinfo=None)
    return Found(path, finished_at, listings.fingerprint(files), notes)


def _marker(dump: str, marker: str | None) -> str:
    return os.path.normpath(os.path.join(dump, (marker or ".").replace("{name}", os.path.basename(dump))))


def _modified(path: str) -> int | None:
    with suppress(FileNotFoundError, NotADirectoryError):
        return max(Stamp.of(path).modified, 1)  # some archives set every time to 0
    return None
