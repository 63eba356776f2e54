"""Reading dumps that are no local files: what holds for the length of a run, in it and in its workers."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

from tensordrift.storage import archives, s3
from tensordrift.storage.sources import Sources

T = TypeVar("T")

_SOURCES: ContextVar[Sources | None] = ContextVar("sources", default=None)


@contextmanager
def reading(dumps: Iterable[str], scratch: Path | None = None) -> Iterator[None]:
    """Hold the dumps as they are now, and open those that are archives. Local folders need none of this."""
    archive = {path: archive_of(path) for path in dumps}
    folders = [path for path in archive if is_remote(path) and not archive[path]]
    packed = list(filter(None, archive.values()))
    with nullcontext(scratch) if scratch or not packed else TemporaryDirectory(prefix="tensordrift-") as folder:
        held = Sources(Path(folder) if folder else None, folders, packed)
        with closing(held.blocks), _using(held if folders or packed else None):
            yield


def as_now() -> AbstractContextManager[None]:
    """Return a context in which files are seen as they are now, and an archive is a file."""
    return _using(None)


def carried(function: Callable[..., T]) -> Callable[..., T]:
    """Return the function, made to see the same dumps in a worker as it would here."""
    return partial(_call, held, function) if (held := _SOURCES.get()) else function


def _call(held: Sources, function: Callable[..., T], *arguments: Any) -> T:
    with _using(held):
        return function(*arguments)


@contextmanager
def _using(held: Sources | None) -> Iterator[None]:
    token = _SOURCES.set(held)
    try:
        yield
    finally:
        _SOURCES.reset(token)


def is_remote(path: object) -> bool:
    return isinstance(path, str) and path.startswith(s3.SCHEME)


def archive_of(path: str) -> str | None:
    """Return the archive that a path is, or leads into."""
    for candidate in (path[: found.end()] for found in archives.NAME.finditer(path)):
        with suppress(FileNotFoundError, PermissionError):
            if is_remote(candidate) or os.path.isfile(candidate):
                with closing((lone := Sources()).blocks), lone.open(lone.place(candidate)) as file:
                    return candidate if archives.is_archive(file) else None
    return None


def source_of(path: str) -> Sources | None:
    """Return what reads a path; None, if it is a local file."""
    held = _SOURCES.get()
    if path.startswith(s3.SCHEME):
        return held or Sources()
    return held if held and held.root(path) else None


def held_sources() -> Sources | None:
    """Return what reads the run's dumps; None, if they are all local folders."""
    return _SOURCES.get()
