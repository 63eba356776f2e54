"""PyTorch's distributed checkpoint: `.metadata` says where each box of each key lies, as a torch.save archive."""

import os
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any

from tensordrift.errors import UnreadableError
from tensordrift.files import inside
from tensordrift.formats import torch_save, torch_single
from tensordrift.formats.archives import Archive
from tensordrift.formats.checkpoints.keys import Checkpoint, Key, Value, incomplete
from tensordrift.formats.checkpoints.metadata import damaged_metadata, fields_of, load_metadata, shape_of
from tensordrift.formats.region_files import as_file
from tensordrift.tensors.assembled import Corner, assemble
from tensordrift.tensors.boxes import Shape
from tensordrift.tensors.deferred import Deferred
from tensordrift.tensors.regions import FileRegion, cut_short, whole_file
from tensordrift.tensors.views import View

_Places = Mapping[Corner, Mapping[str, Any]]  # where each box of a key is stored
_FileOf = Callable[[str], FileRegion]


def read(path: str) -> Checkpoint:
    """`path` is the metadata's. No tensor's archive is opened until its values are needed."""
    metadata = load_metadata(path, torch_save.STAND_INS)
    file_of = cache(lambda name: whole_file(inside(os.path.dirname(path), name)))
    places: dict[str, dict[Corner, Mapping[str, Any]]] = defaultdict(dict)
    objects: dict[str, Mapping[str, Any]] = {}
    with damaged_metadata(path):
        for index, place in metadata["storage_data"].items():
            if (corner := fields_of(index).get("offset")) is not None:
                places[index.state["fqn"]][corner] = fields_of(place)
            else:
                objects[str(index.state["fqn"])] = fields_of(place)
        records = metadata["state_dict_metadata"].items()
        tensors = {name: fields_of(r) for name, r in records if not r.origin.endswith(".BytesStorageMetadata")}
        keys = {str(name): _key(path, name, fields, places[name], file_of) for name, fields in tensors.items()}
        values: dict[str, Value] = {}
        for name in [str(name) for name, _ in records if name not in tensors]:
            try:
                values |= _values(name, _archive(objects[name], file_of))
            except UnreadableError as error:
                keys[name] = Key.damaged(f"{error} (the object {name!r})")
        return Checkpoint.of(keys).with_values(values, path)


def _values(name: str, archive: FileRegion) -> dict[str, Value]:
    """Return what an entry of bytes holds: any object that is no tensor, such as Megatron's common state."""
    saved = torch_save.load_archive(Archive(as_file(archive), archive.path, archive.start), archive.path)
    return {f"{name}.{each.key}" if each.key else name: each.view or each.scalar for each in saved.values()}


def _key(path: str, name: str, fields: Mapping[str, Any], places: _Places, file_of: _FileOf) -> Key:
    properties = fields["properties"].state
    tag = properties["dtype"] if isinstance(properties, dict) else properties[0]
    shape = shape_of(fields["size"])
    if not isinstance(tag, torch_save.DTypeTag):
        return Key(tag.origin, shape, None, f"{path}: elements of type {tag.origin} cannot be read")
    chunks = [(shape_of(chunk.state["offsets"]), shape_of(chunk.state["sizes"])) for chunk in fields["chunks"]]
    chunks = [(corner, sizes) for corner, sizes in chunks if 0 not in sizes and corner in places]
    degree = len(chunks) or 1
    try:
        items = [(corner, _item(tag.name, sizes, _archive(places[corner], file_of))) for corner, sizes in chunks]
        return Key(tag.name, shape, assemble(tag.name, shape, items), degree=degree)
    except UnreadableError as error:
        return Key(tag.name, shape, None, str(error), degree)
    except ValueError as error:
        return Key(tag.name, shape, None, incomplete(path, name, error), degree)


def _archive(place: Mapping[str, Any], file_of: _FileOf) -> FileRegion:
    file, start, size = file_of(place["relative_path"]), place["offset"], place["length"]
    if not (type(start) is type(size) is int and min(start, size) >= 0):
        raise TypeError("a box has no place in its file")
    if place.get("transform_descriptors"):
        raise UnreadableError(f"{file.path}: refused: it is compressed or transformed. Save it with no extensions.")
    if start + size > file.size:
        raise cut_short(file.path, file.size, start + size)
    return FileRegion(file.path, start, size)


def _item(dtype: str, shape: Shape, archive: FileRegion) -> View:
    return Deferred(dtype, shape, archive.path, partial(_open_item, archive, dtype, shape))


def _open_item(archive: FileRegion, dtype: str, shape: Shape, path: str) -> View:
    stale = "The metadata may be stale: save again into an empty folder."
    try:
        view = torch_single.open_tensor(path, archive)
    except UnreadableError as error:
        raise UnreadableError(f"{error} (at byte {archive.start:,}) {stale}") from error
    if (view.dtype, view.shape) != (dtype, shape):
        raise UnreadableError(f"{path}: byte {archive.start:,} is no {dtype} {list(shape)}. {stale}")
    return view
