"""Writing a file where the user asked for it."""

import os
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from tensordrift import storage
from tensordrift.errors import InputError
from tensordrift.files import StrPath
from tensordrift.paths import location, output_file
from tensordrift.storage import s3
from tensordrift.store.atomic import replacing_file


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A file to write, which then takes the place of `path`: whole, or not at all."""
    try:
        with replacing_file(path) as partial:
            yield partial
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror or error}. Choose another file.") from error


@contextmanager
def output(given: StrPath, suffixes: Collection[str]) -> Iterator[Path]:
    """Yield the file to write for an --out. If that is in S3, the file is a temporary one, uploaded at the end."""
    if not storage.is_remote(url := location(given)):
        yield output_file(given, suffixes)
        return
    if (suffix := os.path.splitext(url)[1].lower()) not in suffixes or url.count("/") < 3:
        raise InputError(f"Cannot write {url}. Give a file whose name ends in {', '.join(suffixes)}.")
    with tempfile.TemporaryDirectory() as folder:
        yield (path := Path(folder, f"out{suffix}"))
        try:
            s3.put(url, path)
        except OSError as error:
            raise InputError(f"Cannot write {url}: {error.strerror}. Choose another file.") from error


def save(path: Path, content: str) -> Path:
    """Whole or not at all, as a browser or a CI server may be reading it."""
    with replacing(path) as partial:
        partial.write_text(content, "utf-8")
    return path
