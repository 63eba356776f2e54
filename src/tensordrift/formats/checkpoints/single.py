"""A checkpoint in one file, and a folder of such files with or without an index."""

import os
import pickle
from collections.abc import Mapping, Sequence

from tensordrift import storage
from tensordrift.errors import UnreadableError
from tensordrift.files import inside, open_binary, read_json
from tensordrift.formats import archives, gguf, safetensors, torch_save
from tensordrift.formats.checkpoints import gguf_files, paddle_save
from tensordrift.formats.checkpoints.keys import Checkpoint, Key, Replica, from_entries

_OLD_TORCH_MAGIC = pickle.dumps(torch_save.LEGACY_MAGIC, 2)[2:-1]
_THROUGH_NUMPY = ("np", "pd", "paddle")  # these writers of safetensors may store bfloat16 as uint16


def read_file(path: str) -> Checkpoint:
    """The format is told from the first bytes, as most go by several suffixes."""
    with open_binary(path) as file:
        start = file.read(32)
    if start.startswith(b"version https://git-lfs"):
        raise UnreadableError(f"{path}: it is a Git LFS pointer, not the file itself. Run `git lfs pull`.")
    if start.startswith(gguf.MAGIC):
        return gguf_files.read(path)
    if path.lower().endswith(".safetensors") or start[4:10] == b'\0\0\0\0{"':
        return _read_safetensors(path)
    if start.startswith(archives.MAGIC) or _OLD_TORCH_MAGIC in start:
        return from_entries(path, torch_save.load(path).entries(numpy_scalars=False))
    if start.startswith(pickle.PROTO):
        return paddle_save.read(path)
    unknown = "safetensors, torch.save or paddle.save did not write this file, and it is no GGUF"
    cause = unknown if start else "the file is empty"
    raise UnreadableError(f"{path}: {cause}. Give a checkpoint's folder, or a file of its tensors.")


def _read_safetensors(path: str) -> Checkpoint:
    checkpoint = from_entries(path, safetensors.entries(path))
    if any(key.dtype == "uint16" for key in checkpoint.keys.values()) and safetensors.writer(path) in _THROUGH_NUMPY:
        return checkpoint.with_untyped("uint16")
    return checkpoint


def read_files(paths: Sequence[str]) -> Checkpoint:
    """Files that each hold some of the keys."""
    keys: dict[str, Key] = {}
    for path in storage.ahead(paths, storage.head):
        found = read_file(path).keys
        twice = {
            name: Key.damaged(f"{path}: another file of the folder holds {name!r} too. Give one file, or add an index.")
            for name in found.keys() & keys.keys()
        }
        keys |= {**found, **twice}
    return Checkpoint.of(keys)


def read_indexed(index: str) -> Checkpoint:
    """The files that an index names. A file that is lost damages its own keys only."""
    places, folder = _weight_map(index), os.path.dirname(index)
    stale = f"the index {os.path.basename(index)} is stale. Save again into an empty folder."
    files, lost = dict[str, Checkpoint](), dict[str, str]()
    for file in storage.ahead(dict.fromkeys(places.values()), lambda file: storage.head(f"{folder}/{file}")):
        try:
            files[file] = read_file(inside(folder, file))
        except UnreadableError as error:
            files[file], lost[file] = Checkpoint.of({}), str(error)
    keys = {
        name: files[file].keys.get(name) or Key.damaged(lost.get(file) or f"{file} does not hold {name!r}: {stale}")
        for name, file in places.items()
    }
    for file, held in files.items():
        for name in [name for name in held.keys if places.get(name) != file]:
            keys[name] = _with_copy(keys.get(name), held.keys[name], f"{name} in {file}", stale)
    notes = [note for held in files.values() for note in held.notes]
    if unlisted := sorted(
        name for name in storage.names(folder) if name.endswith(".safetensors") and name not in files
    ):
        notes.append(f"{folder}/{unlisted[0]} was left unread, as the index does not name it.")
    return Checkpoint.of(keys, notes)


def _with_copy(key: Key | None, copy: Key, place: str, stale: str) -> Key:
    """A loader takes all of each file, whatever the index says, so a second copy must equal the first."""
    if key and key.view and (key.dtype, key.shape) == (copy.dtype, copy.shape):
        return key._replace(replicas=[*key.replicas, Replica(f"copy of {place}", key.view, copy.view)])
    return key if key and key.damage else Key.damaged(f"{place} is not listed: {stale}")


def _weight_map(index: str) -> Mapping[str, str]:
    match read_json(index):
        case {"weight_map": dict(places)} if all(isinstance(file, str) for file in places.values()):
            return places
    raise UnreadableError(f'{index}: not an index: it needs a "weight_map" from each key to the name of its file')
