"""Objects in S3, by their URLs. Failures that may pass are tried again, and then raised as the OSError of a file."""

import errno
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from tensordrift.errors import InputError
from tensordrift.storage.clients import client
from tensordrift.storage.records import Entries, Stat, missing

if TYPE_CHECKING:
    from obstore import ObjectMeta
    from obstore.store import S3Store

SCHEME = "s3://"
REPLACED = errno.EIDRM  # no file system gives it


def stat(url: str) -> Stat:
    with _request(url) as (store, key):
        if not key:
            raise missing(url)
        return _stat(store.head(key))


def entries(url: str) -> Entries:
    """Return what lies directly in a folder. S3 has no empty folders, so a missing one has no entries."""
    with _request(url) as (store, key):
        found, start = store.list_with_delimiter(key), len(key) + bool(key)
    # Some tools mark a folder with an object of its own name.
    files: Entries = {each["path"][start:]: _stat(each) for each in found["objects"] if each["path"] != key}
    return files | dict.fromkeys(prefix[start:] for prefix in found["common_prefixes"])


def has_entries(url: str) -> bool:
    with _request(url) as (store, key):
        return any(store.list(key, chunk_size=1))


def below(url: str, after: str | None = None) -> dict[str, Stat]:
    """Return the objects at any depth in a folder, by their paths in it; or those whose paths sort after `after`."""
    with _request(url) as (store, key):
        prefix = key and f"{key}/"
        found = store.list(key, offset=after and prefix + after).collect()
    return {each["path"][len(prefix) :]: _stat(each) for each in found if each["path"] != key}


def read(url: str) -> bytes:
    with _request(url) as (store, key):
        return bytes(store.get(key).bytes())


def read_range(url: str, start: int, count: int, etag: str = "") -> bytes:
    """Return `count` bytes from `start`, which lies inside the object. With `etag`, raise if it has been replaced."""
    with _request(url) as (store, key):
        found = store.get(key, options={"range": (start, start + count)})
        if etag and found.meta["e_tag"] != etag:
            raise OSError(REPLACED, "it was replaced while it was being read", url)
        return found.bytes().to_bytes()


def put(url: str, content: bytes | Path, *, overwrite: bool = True) -> None:
    """Write an object, which appears whole or not at all. Without `overwrite`, raise FileExistsError if it is there."""
    with _request(url) as (store, key):
        store.put(key, content, mode="overwrite" if overwrite else "create")


def delete(folder: str, names: Iterable[str]) -> None:
    """Remove objects, given by their paths in a folder. One that is gone already is no error."""
    with _request(folder) as (store, key):
        store.delete([f"{key}/{name}" if key else name for name in names])


def _stat(found: "ObjectMeta") -> Stat:
    # A listing may give fractions of a second, which the object's own header does not.
    return Stat(found["size"], int(found["last_modified"].timestamp()) * 10**9, found["e_tag"] or "")


@contextmanager
def _request(url: str) -> Iterator[tuple["S3Store", str]]:
    bucket, _, key = url.removeprefix(SCHEME).partition("/")
    store = client(bucket)
    try:
        yield store, key
    except Exception as error:
        from obstore.exceptions import BaseError

        if isinstance(error, BaseError | FileNotFoundError | ValueError):
            raise _translated(error, url, bucket) from error
        raise


def _translated(error: Exception, url: str, bucket: str) -> Exception:
    from obstore.exceptions import AlreadyExistsError

    text = str(error).partition("\n\nDebug source")[0]
    status = found[1] if (found := re.search(r"status code: (\d{3} [\w ]+)", text)) else ""
    code = f"{status}, {found[1]}" if (found := re.search(r"<Code>(\w+)</Code>", text)) else status
    if "NoSuchBucket" in code:
        return InputError(f"The bucket of {url} does not exist. Check its name, {bucket}, and AWS_ENDPOINT_URL.")
    if isinstance(error, FileNotFoundError) or (isinstance(error, ValueError) and "Could not parse path" in text):
        return missing(url)
    if isinstance(error, AlreadyExistsError):
        return FileExistsError(errno.EEXIST, "it exists already", url)
    if status.startswith(("401", "403")):
        return PermissionError(errno.EACCES, f"S3 denies access ({code}). Check the credentials", url)
    if "incorrectly configured region" in text or "AuthorizationHeaderMalformed" in code:
        return InputError(f"The bucket of {url} lies in another region. Set AWS_REGION to it.")
    if "error sending request" in text:
        return OSError(errno.EIO, "S3 does not answer. Check the network, AWS_ENDPOINT_URL and AWS_CA_BUNDLE", url)
    cause = f"S3 answers {code}" if code else f"the request failed ({text.rpartition(' - ')[2].strip()})"
    return OSError(errno.EIO, cause, url)
