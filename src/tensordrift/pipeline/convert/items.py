"""The files that a conversion is to write, from the parts of any dump."""

import hashlib
import json
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from tensordrift.errors import UnreadableError
from tensordrift.formats.ascend import overflow
from tensordrift.formats.ascend.container import Payload, read_container
from tensordrift.formats.ascend.reading import DeviceTrace, placed_in
from tensordrift.formats.checkpoints.keys import Checkpoint
from tensordrift.formats.records import Part, Tensor, Trace
from tensordrift.tensors import layouts
from tensordrift.tensors.regions import MemoryRegion
from tensordrift.tensors.views import View, stored
from tensordrift.vocabulary import Role

STORED = "stored"  # as a layout to convert to: the device's own, padding and all
_LONGEST = 200  # bytes of a file's name


class Item(NamedTuple):
    """One tensor. It has a view and a file to go to, or else a reason."""

    name: str
    source: str
    file: str = ""  # inside the output folder
    form: str = "bin"
    view: View | None = None
    layout: str | None = None
    skip: str | None = None
    failure: str | None = None
    step: int | None = None
    rank: int | None = None
    model: str | None = None


def items_of(part: Part, folder: str, layout: str | None, form: str) -> list[Item]:
    trace = part.read()
    placed, taken, items = placed_in(trace), set[str](), []
    for tensor in _tensors(trace):
        item = Item(tensor.name, part.path, form=form, skip=tensor.skip, failure=tensor.damage)
        if tensor.view is None or tensor.damage:
            items.append(item._replace(skip=tensor.skip or "the dump has no values of it"))
            continue
        file = f"{folder}{_file_name(tensor.name, taken)}.{form}"
        item = item._replace(source=next(tensor.view.paths(), part.path), file=file, view=tensor.view, skip=None)
        items.append(_in_layout(item, placed[tensor.name].laid, layout) if tensor.name in placed else item)
    for record in trace.overflows if isinstance(trace, DeviceTrace) else ():
        name = folder + _file_name(os.path.basename(record.path), taken)
        try:
            items += record_items(read_container(record.path).outputs, name)
        except UnreadableError as error:
            items.append(Item(name, record.path, failure=str(error)))
    return [item._replace(step=part.step, rank=part.rank, model=part.model) for item in items]


def record_items(payloads: Sequence[Payload], file: str) -> list[Item]:
    """Return an item of JSON for each overflow record."""
    items = []
    for index, payload in enumerate(payloads):
        path, text = payload.region.path, json.dumps(overflow.decode(payload), indent=4).encode()
        view = stored(MemoryRegion(path, text), "uint8", (len(text),))
        items.append(Item(f"{os.path.basename(path)}:output:{index}", path, f"{file}.output.{index}.json", view=view))
    return items


def folder_for(part: Part) -> str:
    """Return the part's folder, as in a dump of loose files, so that what is converted can be compared."""
    numbers = [f"{axis}{number}/" for axis, number in (("step", part.step), ("rank", part.rank)) if number is not None]
    return "".join(numbers) + (f"{_file_name(part.model, set())}/" if part.model else "")


def _tensors(trace: Trace) -> Iterator[Tensor]:
    if isinstance(trace, Checkpoint):
        for name, key in trace.keys.items():
            yield Tensor(name, "", Role.PARAMETER, key.dtype, key.shape, key.view, damage=key.damage)
    yield from (tensor for op in trace.ops for tensor in op.tensors if not tensor.is_none)


def _in_layout(item: Item, laid: layouts.Laid, wanted: str | None) -> Item:
    """Return the item in the wanted layout; or in its logical shape if it lacks those axes, as a matrix does."""
    if wanted in (STORED, laid.layout):
        return item._replace(view=laid.view, layout=laid.layout)
    try:
        view, order = layouts.unpack(laid, wanted)
    except ValueError as error:
        if wanted:
            return item._replace(failure=f"{item.source}: {error}. Use --layout {STORED}, or give a --plugin.")
        return item._replace(view=laid.view, layout=laid.layout)
    if wanted and (order != layouts.ND or wanted == "FRACTAL_NZ"):
        with suppress(ValueError):
            return item._replace(view=layouts.convert(laid, wanted), layout=wanted)
    return item._replace(view=view, layout=order)


def _file_name(name: str, taken: set[str]) -> str:
    """Return a path for the name that stays inside the output folder, and that no other has in any letter case."""
    digest = hashlib.sha256(name.encode(errors="backslashreplace")).hexdigest()[:12]
    parts = [re.sub(r"^\.|^$|[^\w .,+=@-]", "_", part.replace(":", ".")) for part in name.split("/")]
    file = "/".join(parts)
    if len(encoded := file.encode()) > _LONGEST:
        file = f"{encoded[-_LONGEST // 2 :].decode(errors='ignore').replace('/', '_').lstrip('.')}-{digest}"
    while file.casefold() in taken:
        file = f"{file}-{digest[:4]}"
    taken.add(file.casefold())
    return file
