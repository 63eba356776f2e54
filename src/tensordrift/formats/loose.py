"""Loose files of tensors, and folders of them. Each tensor is an op of its own, with one output."""

import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial

from tensordrift import patterns
from tensordrift.errors import UnreadableError
from tensordrift.files import open_binary
from tensordrift.formats import archives, folders, npy, safetensors, torch_save
from tensordrift.formats.entries import Entry
from tensordrift.formats.order.tracing import Held, trace
from tensordrift.formats.records import Dump, Part, Trace
from tensordrift.settings import RawFiles, Settings
from tensordrift.vocabulary import Side

_File = tuple[str, str]  # its path, and its name inside the dump


def _read_bin(path: str, declared: RawFiles | None) -> Iterable[Entry]:
    """Raw bytes, unless it is undeclared and an archive: Hugging Face keeps torch.save files under this suffix."""
    with open_binary(path) as file:
        if declared is None and file.read(len(archives.MAGIC)) == archives.MAGIC:
            return torch_save.load(path).entries()
    return [Entry("", npy.open_raw(path, declared))]


READERS: dict[str, Callable[[str, RawFiles | None], Iterable[Entry]]] = {
    ".npy": lambda path, declared: [Entry("", npy.open_npy(path, declared))],
    ".npz": npy.npz_entries,
    ".safetensors": lambda path, _: safetensors.entries(path),
    ".pt": lambda path, _: torch_save.load(path).entries(),
    ".pth": lambda path, _: torch_save.load(path).entries(),
    ".bin": _read_bin,
}
_SORTED = (".safetensors",)  # its writer sorts the keys, by dtype and then by name


def find(path: str, side: Side, settings: Settings) -> Dump | None:
    declarations = [entry for entry in settings.raw_files if entry.side in (None, side)]
    if os.path.isfile(path):
        if _suffix(path) not in READERS:
            return None
        part = Part(path, *folders.position(os.path.dirname(path)), partial(_read_file, path, declarations))
        return Dump(path, "files", [part], one_step=True, one_rank=True)
    walked = list(folders.walk(path))
    holding = [folder for folder in walked if any(_suffix(name) in READERS for name in folder.files)]
    # Files beside numbered folders join the lowest number.
    step = min((folder.step for folder in holding if folder.step is not None), default=None)
    rank = min((folder.rank for folder in holding if folder.rank is not None), default=None)
    places: dict[tuple[int | None, int | None], list[_File]] = defaultdict(list)
    for folder in holding:
        place = step if folder.step is None else folder.step, rank if folder.rank is None else folder.rank
        places[place] += [(f"{folder.path}/{n}", folder.prefix + n) for n in folder.files if _suffix(n) in READERS]
    parts = [Part(path, *place, partial(_read_files, files, declarations)) for place, files in places.items()]
    return Dump(path, "files", parts, walked[0].step is not None, walked[0].rank is not None) if parts else None


def _read_file(path: str, declarations: Sequence[RawFiles]) -> Trace:
    """A file given by itself. Its tensors go by their keys alone, so the two sides' files may be named differently."""
    name = os.path.basename(path)
    entries = list(READERS[_suffix(name)](path, _declared(path, declarations)))
    held = Held("", entries, _suffix(name) not in _SORTED, _stem(name))
    return trace([held], lone=[entry.key for entry in entries] == [""])


def _read_files(files: Sequence[_File], declarations: Sequence[RawFiles]) -> Trace:
    stems, held = Counter(_stem(name) for _, name in files), []
    for path, name in sorted(files):
        try:
            entries = list(READERS[_suffix(name)](path, _declared(path, declarations)))
        except UnreadableError as error:
            entries = [Entry("", damage=str(error))]
        held.append(Held(_stem(name) if stems[_stem(name)] == 1 else name, entries, _suffix(name) not in _SORTED))
    return trace(held)


def _declared(path: str, declarations: Sequence[RawFiles]) -> RawFiles | None:
    """A pattern stands for as many of a path's last parts as it has, so a `*` never reaches the folders above."""

    def matches(pattern: str) -> bool:
        return patterns.matches_any([pattern], "/".join(path.split("/")[-1 - pattern.count("/") :]))

    return next((each for each in declarations if matches(each.match)), None)


def _suffix(name: str) -> str:
    return name[name.rfind(".") :].lower()


def _stem(name: str) -> str:
    return name[: name.rfind(".")]
