"""A store's files other than its runs, such as reports and logs. A name is a path inside the store, with slashes."""

import secrets
import shutil
from contextlib import suppress
from pathlib import Path

from tensordrift.errors import InputError


def location(store: Path, name: str = "") -> str:
    """Return the path or URL to show to users: of a file, or with no name, of the store."""
    return str(store / name)


def write(store: Path, name: str, content: str | bytes | Path) -> str:
    """Return the file's location, once it is there whole. A Path is a local file to copy."""
    path = _inside(store, name)
    partial = path.with_name(f".tensordrift-{secrets.token_hex(6)}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, Path):
            shutil.copyfile(content, partial)
        else:
            partial.write_bytes(content.encode() if isinstance(content, str) else content)
        partial.replace(path)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror or error}. Choose another --store.") from error
    finally:
        with suppress(OSError):
            partial.unlink()
    return location(store, name)


def read(store: Path, name: str) -> bytes | None:
    """Return the file's content, or None if there is no such file."""
    with suppress(FileNotFoundError, NotADirectoryError, IsADirectoryError):
        return _inside(store, name).read_bytes()
    return None


def remove(store: Path, name: str) -> None:
    _inside(store, name).unlink(missing_ok=True)


def names(store: Path, folder: str) -> list[str]:
    """Return the names of the files in one of the store's folders, sorted, each with the folder before it."""
    with suppress(FileNotFoundError):
        return sorted(f"{folder}/{path.name}" for path in _inside(store, folder).iterdir() if path.name[0] != ".")
    return []


def _inside(store: Path, name: str) -> Path:
    if "\0" in name or {"", ".", ".."} & set(name.split("/")):
        raise InputError(f"{name!r} is not the name of a file inside the store {location(store)}.")
    return store / name
