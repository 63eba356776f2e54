"""The members of a tar or ZIP archive. None is ever written under its own name.

A plain tar is read where it lies. A compressed one, or a ZIP archive, is inflated into one file in the scratch folder.
"""

import errno
import gzip
import posixpath
import re
import shutil
import stat
import tarfile
import time
import zipfile
import zlib
from collections.abc import Iterator
from typing import BinaryIO

from tensordrift.errors import InputError
from tensordrift.storage.records import Place

NAME = re.compile(r"\.(?:tar|tar\.gz|tgz|zip)(?=/|\Z)", re.IGNORECASE)
_ZIP, _GZIP = b"PK", b"\x1f\x8b"
_STEP = 1 << 20
_MOST_LINKS = 40  # in a row, as Linux has it
_DAMAGE = (tarfile.TarError, zipfile.BadZipFile, gzip.BadGzipFile, zlib.error, EOFError, ValueError, OverflowError)

# Its position, size and time; the path that it links to; or None for a folder.
_Member = tuple[int, int, int] | str | None


def is_archive(file: BinaryIO) -> bool:
    """Return whether a file that is named as an archive is one. torch.save's files are often named .pth.tar."""
    head = file.read(1024)
    if head.startswith(_ZIP):
        return not head[30 : 30 + int.from_bytes(head[26:28], "little")].endswith(b"/data.pkl")
    return not head.startswith(b"\x80")  # a pickle


def members(file: BinaryIO, whole: Place, inflated: str) -> dict[str, Place | None]:
    """Return the files and folders of an archive, in its order. `inflated` names the scratch file that it may need."""
    magic, holder = file.read(2), inflated
    file.seek(0)
    try:
        if magic not in (_ZIP, _GZIP):
            found, holder = list(_of_tar(file)), whole.holder
        else:
            with open(inflated, "w+b") as copy:
                found = list(_of_zip(file, copy) if magic == _ZIP else _of_tar(_gunzipped(file, copy)))
    except _DAMAGE as error:
        if isinstance(failure := error.__context__, OSError) and failure.errno == errno.EIO:  # zipfile's disguise
            raise failure from None
        cause = f"is cut short or damaged ({error!s:.100})"
        raise InputError(f"The archive {whole.holder} {cause}. Pack or copy it again.") from error
    except RuntimeError as error:
        raise InputError(f"The archive {whole.holder} cannot be read: {error!s:.100}. Unpack it yourself.") from error
    by_path = {_inner(name, whole.holder): member for name, member in found}
    return {path: _place(member, by_path, whole._replace(holder=holder)) for path, member in by_path.items()}


def top_folder(found: dict[str, Place | None]) -> str | None:
    """Return the folder that holds every member. tar and zip list the folder that they were given first."""
    paths = [path for path in found if not posixpath.basename(path).startswith("._")]  # macOS adds those
    if not paths:
        return None
    top = paths[0] if found[paths[0]] is None else paths[0].partition("/")[0]
    return top if all(path.startswith(f"{top}/") or (path == top and not found[path]) for path in paths) else None


def _of_tar(file: BinaryIO) -> Iterator[tuple[str, _Member]]:
    with tarfile.open(fileobj=file, mode="r:") as tar:
        for member in tar:
            if member.size < 0:  # tarfile would go round for ever
                raise tarfile.ReadError(f"{member.name} has a negative size")
            if member.issparse():
                raise RuntimeError(f"{member.name} is a sparse file")
            if member.issym():
                yield member.name, posixpath.join(posixpath.dirname(member.name.lstrip("/")), member.linkname)
            elif member.islnk():
                yield member.name, member.linkname.lstrip("/")
            elif member.isreg() or member.isdir():
                yield member.name, (member.offset_data, member.size, int(member.mtime)) if member.isreg() else None
        end = file.seek(tar.offset)
    # tarfile takes a cut, or a damaged header, for the end. The true end is zeros, and nothing else follows.
    rest = iter(lambda: file.read(_STEP), b"")
    if any(block.strip(b"\0") for block in rest) or file.tell() < end + tarfile.BLOCKSIZE:
        raise tarfile.ReadError(f"at byte {end:,} there is neither a member nor the end")


def _gunzipped(file: BinaryIO, copy: BinaryIO) -> BinaryIO:
    shutil.copyfileobj(gzip.GzipFile(fileobj=file), copy, _STEP)
    copy.seek(0)
    return copy


def _of_zip(file: BinaryIO, copy: BinaryIO) -> Iterator[tuple[str, _Member]]:
    with zipfile.ZipFile(file) as archive:
        for member in archive.infolist():
            name = member.filename.replace("\\", "/")  # as some tools of Windows write it
            if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise RuntimeError(f"{name} is not compressed by deflate")
            if member.header_offset < 0:
                raise zipfile.BadZipFile(f"{name} lies before its start")
            with archive.open(member) as content:
                if name.startswith("__MACOSX/"):
                    continue
                if name.endswith("/"):
                    yield name, None
                elif stat.S_ISLNK(member.external_attr >> 16):
                    yield name, posixpath.join(posixpath.dirname(name), content.read(4096).decode(errors="replace"))
                else:
                    start = copy.tell()
                    shutil.copyfileobj(content, copy, _STEP)
                    yield name, (start, copy.tell() - start, int(time.mktime((*member.date_time, 0, 0, -1))))


def _inner(name: str, archive: str) -> str:
    if ".." in name.split("/"):
        raise InputError(f"The archive {archive} is refused: its member {name!r} has .. in its name. Pack it again.")
    return posixpath.normpath(name.lstrip("/"))


def _place(member: _Member, by_path: dict[str, _Member], whole: Place) -> Place | None:
    """Return where a member's bytes lie. A link to anything but a file in the archive is a file that is missing."""
    if member is None:
        return None
    for _ in range(_MOST_LINKS):
        if isinstance(member, str):
            member = by_path.get(posixpath.normpath(member))
    return Place(whole.holder, whole.version, *member) if isinstance(member, tuple) else Place("", whole.version, 0, 0)
