"""Telling which kind of checkpoint a path holds. Only the folder is listed; no file is opened."""

import os
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from tensordrift import storage
from tensordrift.errors import InputError, UnreadableError
from tensordrift.formats.checkpoints import gguf_files, paddle_flex, single, torch_dcp
from tensordrift.formats.checkpoints.keys import Checkpoint
from tensordrift.formats.folders import natural, opened
from tensordrift.formats.records import Part
from tensordrift.vocabulary import Side

_Reader = Callable[[], Checkpoint]

_VERSIONED = re.compile(r"([0-9]+)\.metadata")
_OF_RANK = re.compile(r"(?:__)?([0-9]+)_[0-9]+\.(?:distcp|safetensors)")
_ONE_OF = re.compile(r"[0-9]-of-([0-9]{1,9})\.")
_PICKLED = (".pdparams", ".pdopt", ".pt", ".pth", ".bin", ".ckpt")
_USUAL_NAMES = ("model.safetensors", "pytorch_model.bin", "model_state.pdparams")  # beside a trainer's own files


def find(path: str, side: Side) -> Part:
    path = storage.packed_folder(opened(path, side))
    reader = _of_folder(path, side) if storage.is_folder(path) else _of_file(path)
    return Part(path, None, None, partial(_read, reader, path, side))


def is_sharded(path: str) -> bool:
    """Whether several ranks saved the checkpoint that `find` found."""
    if not (storage.is_folder(path) or path.endswith(".metadata")):
        return False
    names = storage.names(path if storage.is_folder(path) else os.path.dirname(path))
    return len({found[1] for found in map(_OF_RANK.fullmatch, names) if found}) > 1


def _read(reader: _Reader, path: str, side: Side) -> Checkpoint:
    """Without its list of keys nothing of a checkpoint can be checked, so that ends the run."""
    try:
        checkpoint = reader()
    except UnreadableError as error:
        raise InputError(f"The {side} cannot be read: {error}") from error
    if not checkpoint.keys:
        raise InputError(" ".join([f"The {side} {path} holds no tensors. Give a saved state dict.", *checkpoint.notes]))
    return replace(checkpoint, folder=path if storage.is_folder(path) else os.path.dirname(path))


def _of_file(path: str) -> _Reader:
    name = os.path.basename(path).lower()
    if name == ".metadata":
        return partial(torch_dcp.read, path)
    if _VERSIONED.fullmatch(name):
        return partial(paddle_flex.read, path)
    if name.endswith(".distcp"):
        raise InputError(f"{path} is one rank's part of a checkpoint. Give its folder, {os.path.dirname(path)}.")
    return partial(single.read_indexed if name.endswith(".json") else single.read_file, path)


def _of_folder(folder: str, side: Side) -> _Reader:
    try:
        names = sorted(storage.names(folder), key=natural)
    except PermissionError as error:
        raise InputError(f"{folder}: no permission to list this folder. Make it readable.") from error

    def ending(*suffixes: str) -> list[str]:
        return [name for name in names if name.lower().endswith(suffixes) and not name.startswith(".")]

    versions = [name for name in names if _VERSIONED.fullmatch(name)]
    if ".metadata" in names or versions:
        return _of_file(f"{folder}/{'.metadata' if '.metadata' in names else versions[-1]}")
    if ending(".distcp"):
        raise InputError(
            f"The {side} {folder} has .distcp files but no .metadata or <version>.metadata. "
            "The save did not finish, or a copy left out hidden files."
        )
    usual = [name for name in _USUAL_NAMES if name in names][:1]
    if chosen := ending(".safetensors.index.json") or usual:
        return _of_file(_only(chosen, folder, side, names))
    if shards := _all_there(ending(".safetensors"), folder, side):
        return partial(single.read_files, [f"{folder}/{name}" for name in shards])
    indexes = ending(*(f"{suffix}.index.json" for suffix in _PICKLED))
    ggufs = list(dict.fromkeys(gguf_files.parts(name)[0] for name in ending(".gguf")))
    return _of_file(_only(indexes or _all_there(ending(*_PICKLED), folder, side) or ggufs, folder, side, names))


def _all_there(names: list[str], folder: str, side: Side) -> list[str]:
    """With no index, only names such as model-00001-of-00003 tell that a file is lost."""
    for total, count in Counter(int(found[1]) for found in map(_ONE_OF.search, names) if found).items():
        if count < total:
            raise InputError(f"The {side} {folder} has {count} of the {total} files of its checkpoint. Copy it again.")
    return names


def _only(candidates: Sequence[str], folder: str, side: Side, names: Sequence[str]) -> str:
    if len(candidates) == 1:
        return f"{folder}/{candidates[0]}"
    if candidates:
        raise InputError(f"The {side} {folder} holds several checkpoints. Give one of: {_some(candidates)}.")
    inner = [name for name in names if storage.is_folder(f"{folder}/{name}") and not name.startswith(".")]
    raise InputError(
        f"The {side} {folder} holds no checkpoint. Expected .metadata, <version>.metadata, an index, or a file ending "
        f"in .safetensors, .gguf, {', '.join(_PICKLED)}."
        + (f" Try a folder inside it: {_some(inner)}." if inner else "")
    )


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5:,} more" if len(names) > 5 else "")
