"""msaccucmp's `convert`: a file for each tensor of each dump file, as it lies there. Slices are not joined."""

import math
import os
import re
import tempfile
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from tensordrift.errors import InputError, UnreadableError
from tensordrift.formats.ascend.container import Container, Payload, read_container
from tensordrift.formats.ascend.converters import scripted
from tensordrift.formats.ascend.names import MAPPING, list_files
from tensordrift.formats.folders import natural
from tensordrift.paths import existing, make_folder
from tensordrift.pipeline.convert.command import write
from tensordrift.pipeline.convert.items import Item, record_items
from tensordrift.pipeline.convert.sources import Source
from tensordrift.pipeline.convert.stages import destination, finish
from tensordrift.pipeline.request import Request
from tensordrift.pipeline.run import open_run
from tensordrift.plugins import Plugins
from tensordrift.reports.conversion import ConversionSummary, Converted, Outcome
from tensordrift.reports.sheets import write_csv
from tensordrift.settings import Config
from tensordrift.tensors import dtypes, layouts
from tensordrift.tensors.boxes import Shape
from tensordrift.tensors.transforms import reshape

FAILED = "convert_failed_file_list.txt"
_FILES_A_SOURCE = 256
_LONGEST = 254  # bytes of a file's name
_SLOT = re.compile(r"\.(input|output)\.([0-9]+)(?=\.)")


@dataclass(frozen=True)
class Recipe:
    to: str  # npy, bin or msnpy
    layout: str | None
    logical: Shape | None
    only: str | None  # such as "output.0"
    scripts: Sequence[str]

    def items(self, paths: Sequence[str]) -> list[Item]:
        found: list[Item] = []
        for path in paths:
            try:
                found += list(self._of_file(read_container(path)))
            except UnreadableError as error:
                found.append(Item("", path, failure=str(error)))
        return [item._replace(file=_shortened(item.file), name=item.name or item.file) for item in found]

    def _of_file(self, file: Container) -> Iterator[Item]:
        name = os.path.basename(file.path)
        if name.startswith("Opdebug."):
            yield from record_items(file.outputs, name)
            return
        if self.to == "msnpy" and file.op_name and len(fields := name.split(".")) == 5:
            name = ".".join([fields[0], file.op_name.rpartition("/")[2].replace("\0", "_"), *fields[2:]])
        roles = {"input": file.inputs, "output": file.outputs}
        slots = {f"{role}.{index}": payload for role in roles for index, payload in enumerate(roles[role])}
        if self.only and self.only not in slots:
            raise InputError(f"{file.path} has no {self.only.replace('.', ' ')}. It has: {', '.join(slots)}.")
        for slot in [self.only] if self.only else slots:
            try:
                yield self._of_tensor(f"{name}.{slot}", slots[slot])
            except (UnreadableError, ValueError) as error:
                cause = str(error) if isinstance(error, UnreadableError) else f"{file.path}, {slot}: {error}"
                yield Item(f"{name}.{slot}.", file.path, failure=cause)
        for kind, blobs in {} if self.layout else {"l1buffer": file.buffers, "space": file.workspaces}.items():
            yield from (Item("", file.path, f"{name}.{kind}.{n}.bin", view=blob.raw()) for n, blob in enumerate(blobs))

    def _of_tensor(self, stem: str, payload: Payload) -> Item:
        laid = payload._replace(logical=self.logical or payload.logical).laid()
        if self.layout:
            laid = scripted(laid, Plugins.of(self.scripts).layouts, self.layout)
        view = layouts.convert(laid, self.layout or laid.layout, block=16 if self.layout == "FRACTAL_Z" else None)
        view, layout = reshape(view, view.shape or (1,)), self.layout or laid.layout
        if self.to == "bin":
            shape = "_".join(map(str, view.shape if self.layout else [math.prod(view.shape)]))
            file = f"{stem}.{shape}.{dtypes.to_numpy(view.dtype).name}.{layout}.bin"
        elif self.to == "msnpy":
            file = f"{stem}.{layout}.npy"
        else:
            file = f"{stem}.{'x'.join(map(str, view.shape))}.npy" if self.layout else f"{stem}.npy"
        return Item("", payload.region.path, file, "bin" if self.to == "bin" else "npy", view)


def dump_files(given: str) -> tuple[list[str], list[str]]:
    """Return the files of -d, and notes on those passed over."""
    paths = [
        existing(path, "dump", "a file or a folder")
        for path in ([given] if os.path.exists(given) else given.split(","))
    ]
    if len(paths) > 1 or not os.path.isdir(folder := paths[0]):
        return paths, []
    names = sorted((entry.name for entry in os.scandir(folder) if entry.is_file()), key=natural)
    listing = list_files(folder, names)
    files = [*(file.path for file in listing.files), *(f"{folder}/{name}" for name in listing.unnamed)]
    if not (files := [path for path in files if not path.endswith(".npy")]):
        raise InputError(
            f"{folder} holds no dump files of a device. Give the folder of one step, or use `tensordrift convert`."
        )
    return files, [f"{folder}/{name} is not named as a dump, and was passed over." for name in listing.others[:3]]


def convert(files: Sequence[str], out: Path, recipe: Recipe, config: Config = None) -> ConversionSummary:
    batches = [files[start : start + _FILES_A_SOURCE] for start in range(0, len(files), _FILES_A_SOURCE)]
    sources = [Source(batch[0], partial(recipe.items, batch)) for batch in batches]
    make_folder(out)
    with (
        tempfile.TemporaryDirectory(prefix=".", dir=out) as state,
        open_run(Request.of(files[0], files[0], store=state, config=config)) as run,
        destination(out, [], Path(state)) as to,
    ):
        rows = finish(*write(run, sources, to), to)
    _list_failures(out / FAILED, [row for row in rows if row.status is Outcome.FAILED])
    if long := [(row.file, row.name) for row in rows if row.file and row.file == _shortened(row.name) != row.name]:
        earlier = (out / MAPPING).read_text("utf-8").splitlines() if (out / MAPPING).exists() else []
        write_csv(out / MAPPING, dict.fromkeys([*(tuple(line.split(",", 1)) for line in earlier), *long]))
    return ConversionSummary.of(out, rows)


def _shortened(name: str) -> str:
    encoded = name.encode(errors="backslashreplace")
    return (
        name if len(encoded) <= _LONGEST else uuid.uuid3(uuid.NAMESPACE_DNS, encoded.decode()).hex + Path(name).suffix
    )


def _list_failures(path: Path, rows: Sequence[Converted]) -> None:
    """A file's path, then those of its tensors that failed, unless it failed whole."""
    lines = {row.source: row.source for row in rows}
    for row in rows:
        if found := _SLOT.findall(row.name):
            lines[row.source] += ",{}:{}".format(*found[-1])
    if lines:
        with path.open("a", encoding="utf-8", errors="surrogateescape") as file:
            file.writelines(f"{line}\n" for line in lines.values())
