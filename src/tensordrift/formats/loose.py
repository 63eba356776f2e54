"""Loose files of tensors, and folders of them. Each tensor is an op of its own, with one output."""

import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from tensordrift import patterns, storage
from tensordrift.errors import UnreadableError
from tensordrift.files import open_binary
from tensordrift.formats import archives, folders, numpy_files, onnx, safetensors, text, torch_save
from tensordrift.formats.entries import Entry
from tensordrift.formats.file_kinds import Kind, kind_by_content, kind_by_name, suffix
from tensordrift.formats.npy import open_raw
from tensordrift.formats.order.tracing import Held, trace
from tensordrift.formats.records import Dump, Part, Trace
from tensordrift.settings import RawFiles, Settings
from tensordrift.vocabulary import Side

UNKNOWN = "a file of this kind is not read"
_NAMED = 5  # files, in a note


class File(NamedTuple):
    path: str
    name: str  # inside the dump
    kind: Kind


def _read_torch(path: str, _declared: RawFiles | None) -> Iterable[Entry]:
    return torch_save.load(path, checked=True).entries()


def _read_raw(path: str, declared: RawFiles | None) -> Iterable[Entry]:
    """Raw bytes, unless it is undeclared and an archive: Hugging Face keeps torch.save files as .bin."""
    with open_binary(path) as file:
        if declared is None and file.read(len(archives.MAGIC)) == archives.MAGIC:
            return _read_torch(path, declared)
    return [Entry("", open_raw(path, declared), is_flat=declared is not None and declared.shape is None)]


READERS: dict[str, Callable[[str, RawFiles | None], Iterable[Entry]]] = {
    ".npy": numpy_files.npy_entries,
    ".npz": numpy_files.npz_entries,
    ".safetensors": lambda path, _: safetensors.entries(path),
    ".pt": _read_torch,
    ".pth": _read_torch,
    ".bin": _read_raw,
    ".pb": lambda path, _: [Entry("", onnx.open_tensor(path))],
    **dict.fromkeys(text.SUFFIXES, lambda path, _: [text.entry(path)]),
}
_SORTED = (".safetensors",)  # its writer sorts the keys, by dtype and then by name


def find(path: str, side: Side, settings: Settings) -> Dump | None:
    declarations = declared_for(side, settings)
    if storage.is_file(path):
        if suffix(path) not in READERS and _kind(path, declarations) is not Kind.TENSORS:
            return None
        if suffix(path) in text.SUFFIXES and kind_by_content(path) is Kind.OTHER:
            return None
        part = Part(path, *folders.position(os.path.dirname(path)), partial(_read_file, path, declarations))
        return Dump(path, "files", [part], one_step=True, one_rank=True)
    walked = [(folder, files_of(folder, declarations)) for folder in folders.walk(path)]
    everything = [file for _, files in walked for file in files]
    if not any(file.kind is Kind.TENSORS for file in everything):
        return None
    holding = [(folder, files) for folder, files in walked if any(file.kind is not Kind.OTHER for file in files)]
    # Files beside numbered folders join the lowest number.
    step = min((folder.step for folder, _ in holding if folder.step is not None), default=None)
    rank = min((folder.rank for folder, _ in holding if folder.rank is not None), default=None)
    places: dict[tuple[int | None, int | None], list[File]] = defaultdict(list)
    for folder, files in holding:
        places[step if folder.step is None else folder.step, rank if folder.rank is None else folder.rank] += files
    parts = [Part(path, *place, partial(read_files, files, declarations)) for place, files in places.items()]
    root = walked[0][0]
    return Dump(path, "files", parts, root.step is not None, root.rank is not None, unread_note(everything, side))


def declared_for(side: Side, settings: Settings) -> list[RawFiles]:
    return [entry for entry in settings.raw_files if entry.side in (None, side)]


def files_of(folder: folders.Folder, declarations: Sequence[RawFiles]) -> list[File]:
    """Return a folder's own files. Text with the name of a binary file beside it only describes that file."""
    named = [(name, f"{folder.path}/{name}") for name in folder.files]
    paths = storage.ahead(named, lambda each: () if kind_by_name(each[1]) else storage.head(each[1]))
    files = [File(path, folder.prefix + name, _kind(path, declarations)) for name, path in paths]
    texts = {file for file in files if file.kind is Kind.TENSORS and suffix(file.name) in text.SUFFIXES}
    binary = {_stem(file.name) for file in files if file.kind is Kind.TENSORS and file not in texts} if texts else ()
    return [file._replace(kind=Kind.OTHER) if file in texts and _stem(file.name) in binary else file for file in files]


def unread_note(files: Iterable[File], side: Side) -> list[str]:
    """Return a note that names the files that are not read, those that may hold tensors first; if there are any."""
    unread = sorted((file.kind is Kind.OTHER, file.name) for file in files if file.kind is not Kind.TENSORS)
    names = list(dict.fromkeys(name for _, name in unread))
    more = f" and {len(names) - _NAMED:,} more" if len(names) > _NAMED else ""
    return [f"These files of the {side} were not read as tensors: {', '.join(names[:_NAMED])}{more}."] if names else []


def read_files(files: Sequence[File], declarations: Sequence[RawFiles]) -> Trace:
    """Return the trace of some files. One that may hold tensors, and that no reader knows, is a skipped row."""
    known = Counter(_stem(file.name) for file in files if file.kind is Kind.TENSORS)
    every = Counter(_stem(file.name) for file in files if file.kind is not Kind.OTHER)
    held, unread = [], {}
    for path, name, kind in storage.ahead(
        sorted(file for file in files if file.kind is not Kind.OTHER), lambda file: storage.head(file.path)
    ):
        stem = _stem(name) if (known if kind is Kind.TENSORS else every)[_stem(name)] == 1 else name
        try:
            entries = _entries(path, declarations) if kind is Kind.TENSORS else [Entry("", skip=f"{path}: {UNKNOWN}")]
        except UnreadableError as error:
            entries = [Entry("", damage=str(error))]
        if kind is not Kind.TENSORS:
            unread[stem] = storage.stat(path).size
        held.append(Held(stem, entries, suffix(name) not in _SORTED))
    return replace(trace(held), unread=unread)


def _read_file(path: str, declarations: Sequence[RawFiles]) -> Trace:
    """A file given by itself. Its tensors go by their keys alone, so the two sides' files may be named differently."""
    entries = _entries(path, declarations)
    held = Held("", entries, suffix(path) not in _SORTED, _stem(os.path.basename(path)))
    return trace([held], lone=[entry.key for entry in entries] == [""])


def _entries(path: str, declarations: Sequence[RawFiles]) -> list[Entry]:
    return list(READERS.get(suffix(path), _read_raw)(path, _declared(path, declarations)))


def _kind(path: str, declarations: Sequence[RawFiles]) -> Kind:
    kind = kind_by_name(path) or kind_by_content(path)
    return Kind.TENSORS if kind is Kind.RAW and _declared(path, declarations) else kind


def _declared(path: str, declarations: Sequence[RawFiles]) -> RawFiles | None:
    """A pattern stands for as many of a path's last parts as it has, so a `*` never reaches the folders above."""

    def matches(pattern: str) -> bool:
        return patterns.matches_any([pattern], "/".join(path.split("/")[-1 - pattern.count("/") :]))

    return next((each for each in declarations if matches(each.match)), None)


def _stem(name: str) -> str:
    """Return the name less its suffix. The last part of `layers.3` is none."""
    stem, ending = os.path.splitext(name)
    return stem if ending[1:2].isalpha() else name
