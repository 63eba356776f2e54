"""Writing a report where the user asked for it."""

import os
from contextlib import suppress
from pathlib import Path

from tensordrift.errors import InputError


def save(path: Path, content: str) -> Path:
    """Whole or not at all, as a browser or a CI server may be reading it. Returns the absolute path."""
    path = Path(os.path.abspath(path.expanduser()))
    partial = path.resolve().parent / f".tensordrift-{os.getpid()}"
    try:
        if path.exists() and not path.is_file():  # such as /dev/stdout, which a rename would replace
            path.write_text(content, "utf-8")
            return path
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_text(content, "utf-8")
        partial.replace(path.resolve())
    except OSError as error:
        with suppress(OSError):
            partial.unlink()
        raise InputError(f"Cannot write {path}: {error.strerror}. Choose another file.") from error
    return path
