"""A store in S3 has a folder on this machine, which stands for it: runs are staged and files are cached there."""

import hashlib
import os
import shutil
import time
from contextlib import suppress
from pathlib import Path

from tensordrift.errors import InputError
from tensordrift.store.atomic import replacing_file

_FOLDER = "tensordrift-s3-stores"
_CACHED_SECONDS = 7 * 24 * 3600


def cache_path(kind: str, key: str) -> Path:
    """Return the place in the user's cache for something of one store."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    if not os.path.isabs(home):
        raise InputError("There is no home folder to keep a cache in. Set XDG_CACHE_HOME to an absolute path.")
    return Path(home, kind, hashlib.sha256(os.fsencode(key)).hexdigest()[:16])


def of(url: str) -> Path:
    """Return the folder for a store in S3. The runs that have not been read for a week leave it."""
    mirror = cache_path(_FOLDER, url)
    try:
        with replacing_file(mirror / "url") as partial:
            partial.write_bytes(os.fsencode(url))
    except OSError as error:
        raise InputError(f"Cannot cache {url} in {mirror}: {error.strerror}. Set XDG_CACHE_HOME.") from error
    for run in mirror.glob("runs/*"):
        with suppress(OSError):
            if run.stat().st_mtime < time.time() - _CACHED_SECONDS:
                shutil.rmtree(run)
    return mirror


def origin(store: Path) -> str | None:
    """Return the URL that a store's folder stands for, or None if the folder is the store itself."""
    return os.fsdecode((store / "url").read_bytes()) if store.parent.name == _FOLDER else None
