"""A checkpoint in one file, and a folder of such files with or without an index."""

import os
import pickle
from collections.abc import Mapping, Sequence

from tensordrift.errors import UnreadableError
from tensordrift.files import inside, open_binary, read_json
from tensordrift.formats import archives, safetensors, torch_save
from tensordrift.formats.checkpoints import paddle_save
from tensordrift.formats.checkpoints.keys import Checkpoint, Key, from_entries

_OLD_TORCH_MAGIC = pickle.dumps(torch_save.LEGACY_MAGIC, 2)[2:-1]
_THROUGH_NUMPY = ("np", "pd", "paddle")  # these writers of safetensors may store bfloat16 as uint16


def read_file(path: str) -> Checkpoint:
    """The format is told from the first bytes, as all three go by several suffixes."""
    with open_binary(path) as file:
        start = file.read(32)
    if start.startswith(b"version https://git-lfs"):
        raise UnreadableError(f"{path}: it is a Git LFS pointer, not the file itself. Run `git lfs pull`.")
    if path.lower().endswith(".safetensors") or start[4:10] == b'\0\0\0\0{"':
        return _read_safetensors(path)
    if start.startswith(archives.MAGIC) or _OLD_TORCH_MAGIC in start:
        return from_entries(path, torch_save.load(path).entries(numpy_scalars=False))
    if start.startswith(pickle.PROTO):
        return paddle_save.read(path)
    cause = "safetensors, torch.save or paddle.save did not write this file" if start else "the file is empty"
    raise UnreadableError(f"{path}: {cause}. Give a checkpoint's folder, or a file of its tensors.")


def _read_safetensors(path: str) -> Checkpoint:
    checkpoint = from_entries(path, safetensors.entries(path))
    if any(key.dtype == "uint16" for key in checkpoint.keys.values()) and safetensors.writer(path) in _THROUGH_NUMPY:
        return checkpoint.with_untyped("uint16")
    return checkpoint


def read_files(paths: Sequence[str]) -> Checkpoint:
    """Files that each hold some of the keys."""
    keys: dict[str, Key] = {}
    for path in paths:
        for name, key in read_file(path).keys.items():
            twice = f"{path}: another file of the folder holds {name!r} too. Give one file, or add an index."
            keys[name] = Key.damaged(twice) if name in keys else key
    return Checkpoint.of(keys)


def read_indexed(index: str) -> Checkpoint:
    """The files that an index names. A file that is lost damages its own keys only."""
    places = _weight_map(index)
    keys = dict.fromkeys(places, Key.damaged(""))  # in the order of the index
    notes: list[str] = []
    stale = f"the index {os.path.basename(index)} is stale. Save again into an empty folder."
    held: dict[str, Checkpoint | UnreadableError] = {}
    for file in dict.fromkeys(places.values()):
        try:
            held[file] = found = read_file(inside(os.path.dirname(index), file))
        except UnreadableError as error:
            held[file] = error
            continue
        notes += found.notes
        keys |= {
            n: Key.damaged(f"{file} holds {n!r}, which is not listed: {stale}") for n in found.keys if n not in places
        }
    for name, file in places.items():
        if isinstance(holder := held[file], UnreadableError):
            keys[name] = Key.damaged(str(holder))
        else:
            keys[name] = holder.keys.get(name) or Key.damaged(f"{file} does not hold {name!r}: {stale}")
    return Checkpoint.of(keys, notes)


def _weight_map(index: str) -> Mapping[str, str]:
    match read_json(index):
        case {"weight_map": dict(places)} if all(isinstance(file, str) for file in places.values()):
            return places
    raise UnreadableError(f'{index}: not an index: it needs a "weight_map" from each key to the name of its file')
