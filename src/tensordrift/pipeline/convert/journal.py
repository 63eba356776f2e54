"""What has been converted already. A file counts as done while neither it, its source nor its recipe has changed."""

import hashlib
import pickle
from pathlib import Path

from tensordrift.pipeline.convert.items import Item
from tensordrift.stamps import stamp


def recipe(item: Item) -> bytes:
    assert item.view is not None
    sources = [_stamp(path) for path in dict.fromkeys(item.view.paths())]
    return hashlib.sha256(pickle.dumps((item.name, item.form, item.view, sources))).digest()


def entry(made_by: bytes, file: Path) -> bytes:
    return hashlib.sha256(made_by + repr(_stamp(file)).encode()).hexdigest()[:32].encode()


def record(journal: Path, made_by: bytes, file: Path) -> None:
    """Note a file as done. Each line is appended whole, so workers need no lock, and a killed run loses none."""
    with journal.open("ab", buffering=0) as lines:
        lines.write(b"\n" + entry(made_by, file))


def read(journal: Path) -> set[bytes]:
    return set(journal.read_bytes().split()) if journal.exists() else set()


def _stamp(path: str | Path) -> tuple[int, int, int | str] | None:
    """Return the stamp less the inode's time, which a change of permissions moves."""
    return (found.size, found.modified, found.etag or found.inode) if (found := stamp(path)) else None
