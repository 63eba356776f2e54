"""Writing a file where the user asked for it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tensordrift.errors import InputError


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A file to write, which then takes the place of `path`: whole, or not at all."""
    partial = path.with_name(f".tensordrift-{os.getpid()}{path.suffix}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield partial
        partial.replace(path)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror or error}. Choose another file.") from error
    finally:
        with suppress(OSError):
            partial.unlink()


def save(path: Path, content: str) -> Path:
    """Whole or not at all, as a browser or a CI server may be reading it."""
    with replacing(path) as partial:
        partial.write_text(content, "utf-8")
    return path
