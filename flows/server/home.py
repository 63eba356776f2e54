"""What our servers keep in Prefect's home folder, beside its database."""

import hashlib
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from tensordrift import startup
from tensordrift.errors import InputError
from tensordrift.locks import is_locked, locked

PASSWORD = "tensordrift-password"
_LOCK = "tensordrift.lock"


def folder() -> Path:
    return Path(os.environ.get("PREFECT_HOME") or "~/.prefect").expanduser()


def new_secret() -> str:
    """Return a new password. Whoever reaches a server can run code, and loopback is open to every local user."""
    return f"tensordrift:{secrets.token_urlsafe()}"


def password() -> str:
    """Return the password of `tensordrift serve`, which is made on first use."""
    path = folder() / PASSWORD
    if not (path.exists() and path.read_text().strip()):
        path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        path.touch(0o600)
        path.write_text(new_secret())
    return path.read_text().strip()


@contextmanager
def announcing(url: str, store: str | None = None) -> Iterator[None]:
    """Tell this user's other commands the address of the server, or that of a store's reports."""
    (path := _announcement(store)).write_text(url)
    with locked(path):
        yield


def served_url(store: str | None = None) -> str | None:
    """Return the address that `tensordrift serve` announced, if that still runs and so holds its lock."""
    path = _announcement(store)
    return path.read_text().strip() if is_locked(path) else None


def last_good_suite(suite: str) -> Path:
    """Return where a scheduled suite's copy is kept, for when the suite breaks. It may hold secrets."""
    return folder() / f"tensordrift-suite-{_digest(suite)}.yaml"


def keep_suite(suite: str) -> None:
    with suppress(OSError):
        (copy := last_good_suite(suite)).touch(0o600)
        shutil.copyfile(suite, copy)


def _announcement(store: str | None) -> Path:
    return folder() / (f"tensordrift-reports-{_digest(store)}.url" if store else "tensordrift-server.url")


def _digest(path: str) -> str:
    return hashlib.sha256(os.fsencode(path)).hexdigest()[:16]


@contextmanager
def migration_lock() -> Iterator[None]:
    """Hold a lock, as two servers that create the same database at once would race."""
    with ExitStack() as stack:
        try:
            folder().mkdir(parents=True, exist_ok=True, mode=0o700)
            is_first = not any((folder() / name).exists() for name in (_LOCK, "prefect.db"))
            stack.enter_context(locked(folder() / _LOCK))
        except OSError as error:
            raise InputError(f"Prefect cannot write to {folder()}. Set PREFECT_HOME, or pass --direct.") from error
        if is_first:
            startup.explain_wait("Creating Prefect's database")
        yield
