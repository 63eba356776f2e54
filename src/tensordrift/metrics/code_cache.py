"""Where the kernel's machine code is kept: outside the installation, which may be read-only."""

import hashlib
import os
import stat
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

from tensordrift.locks import locked

_DIGEST = hashlib.sha256().digest_size


def cached(key: str, make: Callable[[], bytes]) -> bytes:
    """Return the code, from its file or else made. A file begins with its digest, so a damaged one is never run."""
    path = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "tensordrift", f"{key}.o")
    has_home = path.is_absolute()  # if not, `~` has stayed, and would name a folder in the current one
    if has_home and (code := _read(path)):
        return code
    if not (has_home and _can_write(path.parent)):
        if not (folder := _temporary_folder()):
            return make()
        path = folder / path.name
    with ExitStack() as turn:  # workers that start together wait for the first to compile
        with suppress(OSError):
            turn.enter_context(locked(path))
        if code := _read(path):
            return code
        code = make()
        with suppress(OSError):  # with nowhere to write, every process compiles
            path.write_bytes(hashlib.sha256(code).digest() + code)
        return code


def _read(path: Path) -> bytes | None:
    with suppress(OSError):
        content = path.read_bytes()
        if hashlib.sha256(content[_DIGEST:]).digest() == content[:_DIGEST]:
            return content[_DIGEST:]
    return None


def _can_write(folder: Path) -> bool:
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True, mode=0o700)
    return os.path.isdir(folder) and os.access(folder, os.W_OK)


def _temporary_folder() -> Path | None:
    """Return a folder for a user with no home. It will hold machine code, so it must be ours alone."""
    with suppress(OSError):
        folder = Path(tempfile.gettempdir(), f"tensordrift-{os.getuid()}")
        folder.mkdir(exist_ok=True, mode=0o700)
        found = folder.lstat()
        if stat.S_ISDIR(found.st_mode) and found.st_uid == os.getuid() and not found.st_mode & 0o077:
            return folder
    return None
