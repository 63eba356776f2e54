"""What is to be converted, and where to."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from tensordrift.errors import InputError
from tensordrift.files import StrPath
from tensordrift.formats import discovery
from tensordrift.formats.ascend.converters import with_scripts
from tensordrift.formats.checkpoints import finding as checkpoints
from tensordrift.formats.records import Part
from tensordrift.formats.writing import FORMATS
from tensordrift.pairing.parts import Unit
from tensordrift.paths import existing, output_folder
from tensordrift.pipeline.convert.items import STORED, Item, folder_for, items_of
from tensordrift.pipeline.request import Request
from tensordrift.pipeline.run import Run
from tensordrift.plugins import Plugins
from tensordrift.settings import Config
from tensordrift.tensors import layouts
from tensordrift.vocabulary import Side

STATE = ".tensordrift"  # inside the output folder: the journal, and the files that are being written


class Source(NamedTuple):
    path: str
    items: Callable[[], list[Item]]  # runs in a worker, so it must pickle


@dataclass(frozen=True)
class ConvertRequest(Request):
    """Its target is the source, and its store the output folder's STATE."""

    kind: str = "convert"
    layout: str | None = None
    to: str = "npy"

    @classmethod
    def checked(
        cls,
        source: StrPath,
        out: StrPath,
        layout: str | None = None,
        to: str = "npy",
        plugins: Sequence[StrPath] | None = None,
        config: Config = None,
    ) -> "ConvertRequest":
        path = existing(source, "source")
        request = cls.of(path, path, store=output_folder(out, [path]) / STATE, config=config, plugins=plugins)
        known = [*layouts.KNOWN, STORED, *(to for _, to in Plugins.of(request.plugins).layouts)]
        spelled = layout and {name.lower(): name for name in known}.get(layout.lower())
        if layout and not spelled:
            raise InputError(f"--layout {layout!r} is unknown. Use one of {', '.join(known)}, or give a --plugin.")
        if to not in FORMATS:
            raise InputError(f"--to {to!r} is unknown. Use one of {', '.join(FORMATS)}.")
        return replace(request, layout=spelled, to=to)

    @property
    def out(self) -> Path:
        return self.store.parent


def discover(run: Run) -> list[Source]:
    request = run.request
    assert isinstance(request, ConvertRequest)
    try:
        dump = discovery.discover(request.target, Side.TARGET, run.settings)
        parts = list(dump.parts)
        run.notes += dump.notes
    except InputError as error:
        try:
            parts = [checkpoints.find(request.target, Side.TARGET)]
        except InputError:
            raise InputError(str(error).replace("The target ", "The source ", 1)) from error
    return _sources(run, parts, "", request.layout, request.to)


def sources_of(run: Run, units: Sequence[Unit]) -> list[Source]:
    """The steps and ranks that a comparison reads, each side in a folder of its own."""
    sources = []
    for side, path in ((Side.TARGET, run.request.target), (Side.GOLDEN, run.request.golden)):
        compared = [unit.target if side is Side.TARGET else unit.golden for unit in units if not unit.is_noise]
        places = {(part.step, part.rank) for part in compared if part}  # no rank, where shards are joined
        parts = discovery.discover(path, side, run.settings).parts
        chosen = [part for part in parts if not places.isdisjoint([(part.step, part.rank), (part.step, None)])]
        sources += _sources(run, chosen, f"{side}/", None, "npy")
    return sources


def _sources(run: Run, parts: Sequence[Part], prefix: str, layout: str | None, form: str) -> list[Source]:
    def items(part: Part) -> Callable[[], list[Item]]:
        return partial(items_of, part, prefix + (folder_for(part) if len(parts) > 1 else ""), layout, form)

    return [Source(part.path, items(part)) for part in with_scripts(parts, run.request.plugins, layout)]
