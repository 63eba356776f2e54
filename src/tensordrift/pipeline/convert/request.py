"""What is to be converted, and where to."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from tensordrift.errors import InputError
from tensordrift.files import StrPath
from tensordrift.formats.writing import FORMATS
from tensordrift.paths import existing_dump, output_folder
from tensordrift.pipeline.convert.items import STORED
from tensordrift.pipeline.request import Request
from tensordrift.plugins import Plugins
from tensordrift.settings import Config
from tensordrift.tensors import layouts

STATE = ".tensordrift"  # inside the output folder: the journal, and the files that are being written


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
        path = existing_dump(source, "source")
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
