"""The tensors of .npy and .npz files: plain arrays, and the dicts and lists of them that numpy.save pickles."""

import io
from collections.abc import Iterator

from tensordrift.errors import UnreadableError
from tensordrift.files import open_binary
from tensordrift.formats import archives, npy, torch_save
from tensordrift.formats.entries import Entry
from tensordrift.formats.pickle_blobs import unpickle_lazily
from tensordrift.formats.pickles import unpickle
from tensordrift.settings import RawFiles


def npy_entries(path: str, declared: RawFiles | None) -> list[Entry]:
    try:
        return [Entry("", npy.open_npy(path, declared))]
    except npy.PickledError as pickled:
        return _inside(path, unpickle_lazily(path, torch_save.STAND_INS, pickled.start))


def npz_entries(path: str, declared: RawFiles | None) -> Iterator[Entry]:
    with open_binary(path) as file:
        archive = archives.Archive(file, path, checked=True)
        for name in archive.names:
            key = name.removesuffix(".npy")
            try:
                for entry in _member(archive, name, declared):
                    yield entry._replace(key=f"{key}.{entry.key}" if entry.key else key)
            except UnreadableError as error:
                yield Entry(key, damage=str(error))


def _member(archive: archives.Archive, name: str, declared: RawFiles | None) -> list[Entry]:
    region = archive.region(name)
    try:
        return [Entry("", npy.npy_view(region, declared))]
    except npy.PickledError as pickled:
        content = io.BytesIO(archive.read(name)[pickled.start :])
        return _inside(region.path, unpickle(content, region.path, torch_save.STAND_INS))


def _inside(path: str, root: object) -> list[Entry]:
    if entries := list(torch_save.Saved(path, root, {}, big_endian=False).entries()):
        return entries
    raise UnreadableError(f"{path}: its pickle holds no values. Save an array, or a dict of arrays.")
