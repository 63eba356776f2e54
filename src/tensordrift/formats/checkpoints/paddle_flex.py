"""Paddle's FlexCheckpoint: `<version>.metadata` says which box of which key lies in which rank's file."""

import math
import os
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tensordrift import storage
from tensordrift.errors import UnreadableError
from tensordrift.files import inside
from tensordrift.formats.checkpoints.keys import Checkpoint, Key, Replica, disguises, incomplete
from tensordrift.formats.checkpoints.metadata import damaged_metadata, fields_of, load_metadata, shape_of
from tensordrift.formats.checkpoints.single import read_file
from tensordrift.tensors import dtypes
from tensordrift.tensors.assembled import Corner, assemble, placed, spelled
from tensordrift.tensors.boxes import Shape
from tensordrift.tensors.casts import reinterpret
from tensordrift.tensors.transforms import crop, reshape
from tensordrift.tensors.views import View

_DATA_FILE = re.compile(r"[0-9]+_([0-9]+)\.(?:distcp|safetensors)")


class _Piece(NamedTuple):
    file: str
    corner: Corner
    shape: Shape  # of the box
    flat: tuple[int, int] | None  # the row-major positions of the box that it fills, if not all
    replica: int  # 0 is the primary copy

    @property
    def saved_shape(self) -> Shape:
        return (self.flat[1] - self.flat[0],) if self.flat else self.shape


class _Listed(NamedTuple):
    """A key, as the metadata has it."""

    dtype: str
    shape: Shape
    pieces: list[_Piece]


_Files = Mapping[str, Mapping[str, Key] | UnreadableError]


def read(path: str) -> Checkpoint:
    """`path` is the metadata's."""
    listed = _listing(path)
    by_file: dict[str, list[tuple[str, _Piece]]] = defaultdict(list)
    for name, key in listed.items():
        for piece in key.pieces:
            by_file[piece.file].append((name, piece))
    files = {file: _open(path, file, pieces, listed) for file, pieces in by_file.items()}
    return Checkpoint.of({name: _key(path, name, key, files) for name, key in listed.items()}, _unfinished(path))


def _unfinished(path: str) -> list[str]:
    """A save that stopped before its metadata leaves an older version as the highest."""
    folder, name = os.path.split(path)
    names = storage.names(folder)
    versions = {int(found[1]) for found in map(_DATA_FILE.fullmatch, names) if found}
    return [
        f"{path} was read. Version {version} has data files but no metadata: its save may not have finished."
        for version in sorted(versions)
        if version > int(name.partition(".")[0]) and f"{version}.metadata" not in names
    ]


def _listing(path: str) -> dict[str, _Listed]:
    metadata = load_metadata(path, {})
    with damaged_metadata(path):
        boxes = {name: [fields_of(box) for box in found] for name, found in metadata["state_dict_metadata"].items()}
        listed = {
            str(name): _Listed(dtypes.canonical(b[0]["dtype"]), _global_shape(b), []) for name, b in boxes.items()
        }
        for index, file in metadata["storage_metadata"].items():
            fields = fields_of(index)
            name, corner = fields["tensor_key"], shape_of(fields["global_offset"])
            shape = fields.get("local_shape")
            if shape is None:  # older releases give it only with the key's boxes
                shape = {shape_of(box["global_offset"]): box["local_shape"] for box in boxes[name]}[corner]
            start, stop = shape_of(fields["flattened_range"]) if fields.get("is_flattened") else (None, 0)
            flat = None if start is None else (start, stop)
            listed[name].pieces.append(_Piece(str(file), corner, shape_of(shape), flat, fields.get("replica_id") or 0))
    return listed


def _global_shape(boxes: Sequence[Mapping[str, Any]]) -> Shape:
    if boxes[0].get("global_shape") is not None:
        return shape_of(boxes[0]["global_shape"])
    ends = [map(sum, zip(box["global_offset"], box["local_shape"], strict=True)) for box in boxes]
    return shape_of([max(axis) for axis in zip(*ends, strict=True)])


def _open(
    path: str, file: str, pieces: Sequence[tuple[str, _Piece]], listed: Mapping[str, _Listed]
) -> Mapping[str, Key] | UnreadableError:
    """What a rank's file holds. If any of it is not as the metadata says, none of it can be placed."""
    try:
        held = read_file(inside(os.path.dirname(path), file)).keys
    except UnreadableError as error:
        return error
    unlisted = (f"it holds {name!r}, which is not listed" for name in held if name not in listed)
    changed = (_disagreement(name, held.get(name), listed[name].dtype, piece) for name, piece in pieces)
    if cause := next(filter(None, changed), None) or next(unlisted, None):
        return UnreadableError(
            f"{path}: the metadata is stale: it does not match {file}: {cause}. "
            "Paddle keeps the first metadata when it saves into a folder again: save into an empty one."
        )
    return held


def _disagreement(name: str, found: Key | None, dtype: str, piece: _Piece) -> str | None:
    if found is None:
        return f"it lacks {name!r}"
    if found.view and (found.shape != piece.saved_shape or not (found.dtype == dtype or disguises(found.dtype, dtype))):
        return f"{name!r} is {found.dtype} {list(found.view.shape)} there, not {dtype} {list(piece.saved_shape)}"
    return None


def _key(path: str, name: str, listed: _Listed, files: _Files) -> Key:
    if len(listed.pieces) == 1 and (key := _saved_whole(name, listed, files)):
        return key
    primaries = [piece for piece in listed.pieces if not piece.replica]
    degree = len({piece.corner for piece in primaries if 0 not in piece.shape}) or 1
    try:
        view = _rebuilt(listed, [(piece, _view(name, listed.dtype, piece, files)) for piece in primaries])
        replicas = [_replica(name, view, piece, files) for piece in listed.pieces if piece.replica]
    except UnreadableError as error:
        return Key(listed.dtype, listed.shape, None, str(error), degree)
    except ValueError as error:
        return Key(listed.dtype, listed.shape, None, incomplete(path, name, error), degree)
    return Key(listed.dtype, listed.shape, view, None, degree, replicas)


def _saved_whole(name: str, listed: _Listed, files: _Files) -> Key | None:
    """The key as its one file has it, if nothing is to be done to it. A model of many keys has mostly such."""
    [(file, corner, _, flat, replica)] = listed.pieces
    if flat or replica or any(corner) or isinstance(held := files[file], UnreadableError):
        return None
    key = held[name]
    return key if key.dtype == listed.dtype and key.shape == listed.shape and not key.untyped else None


def _view(name: str, dtype: str, piece: _Piece, files: _Files) -> View:
    if isinstance(held := files[piece.file], UnreadableError):
        raise UnreadableError(str(held))
    if (view := held[name].view) is None or dtype not in dtypes.NAMES:
        raise UnreadableError(held[name].damage or f"{piece.file}: elements of type {dtype} cannot be read")
    return reinterpret(view, dtype)


def _rebuilt(listed: _Listed, pieces: Sequence[tuple[_Piece, View]]) -> View:
    boxes = []
    ranges: dict[tuple[Corner, Shape], list[tuple[Corner, View]]] = defaultdict(list)
    for piece, view in pieces:
        if piece.flat:
            ranges[piece.corner, piece.shape].append(((piece.flat[0],), view))
        else:
            boxes.append((piece.corner, view))
    for (corner, shape), parts in ranges.items():
        try:
            boxes.append((corner, reshape(assemble(listed.dtype, (math.prod(shape),), parts), shape)))
        except ValueError as error:
            raise ValueError(f"in the flattened box {spelled(placed(corner, shape))}, {error}") from error
    return assemble(listed.dtype, listed.shape, boxes)


def _replica(name: str, whole: View, piece: _Piece, files: _Files) -> Replica:
    box = placed(piece.corner, piece.shape)
    primary = crop(whole, box)
    if piece.flat:
        primary = crop(reshape(primary, [math.prod(piece.shape)]), (slice(*piece.flat),))
    place = f"replica {piece.replica} of {name}{spelled(box)} in {piece.file}"
    try:
        return Replica(place, primary, _view(name, whole.dtype, piece, files))
    except UnreadableError as error:
        return Replica(place, primary, None, str(error))
