"""What our servers keep in Prefect's home folder, beside its database."""

import fcntl
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tensordrift.errors import InputError

_ANNOUNCEMENT, PASSWORD = "tensordrift-server.url", "tensordrift-password"


def folder() -> Path:
    return Path(os.environ.get("PREFECT_HOME") or "~/.prefect").expanduser()


def new_secret() -> str:
    """Whoever reaches a server that runs flows can run code, and loopback is open to every local user."""
    return f"tensordrift:{secrets.token_urlsafe()}"


def password() -> str:
    """That of `tensordrift serve`."""
    path = folder() / PASSWORD
    if not (path.exists() and path.read_text().strip()):
        path.touch(0o600)
        path.write_text(new_secret())
    return path.read_text().strip()


@contextmanager
def announcing(url: str) -> Iterator[None]:
    with (folder() / _ANNOUNCEMENT).open("w") as announcement:
        print(url, file=announcement, flush=True)
        fcntl.flock(announcement, fcntl.LOCK_EX)
        yield


def served_url() -> str | None:
    """The announcement of `tensordrift serve` counts only while that holds its lock."""
    with suppress(OSError), (folder() / _ANNOUNCEMENT).open() as announcement:
        try:
            fcntl.flock(announcement, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return announcement.read().strip()
    return None


@contextmanager
def migration_lock() -> Iterator[None]:
    """Two servers that create the same database at once would race."""
    try:
        folder().mkdir(parents=True, exist_ok=True, mode=0o700)
        lock = (folder() / "tensordrift.lock").open("a")
    except OSError as error:
        raise InputError(f"Prefect cannot write to {folder()}. Set PREFECT_HOME, or pass --direct.") from error
    with lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
        fcntl.flock(lock, fcntl.LOCK_UN)  # forked workers share it, so closing is not enough
