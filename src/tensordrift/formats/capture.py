"""The folders that `tensordrift.capture` writes: a manifest of ops, and safetensors files."""

import os
from collections.abc import Sequence
from typing import Any

from tensordrift.errors import UnreadableError
from tensordrift.files import inside, read_json
from tensordrift.formats import safetensors
from tensordrift.formats.entries import Entry
from tensordrift.formats.manifests import find_manifests
from tensordrift.formats.msprobe.names import parse_name
from tensordrift.formats.records import Dump, Op, Tensor, Trace
from tensordrift.settings import Settings
from tensordrift.vocabulary import Phase, Role, Side

_VERSION = 1


def find(path: str, _side: Side, _settings: Settings) -> Dump | None:
    return find_manifests(path, "capture", ["capture.json"], _read)


class _Files:
    """The safetensors files of one rank, each opened once."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._entries: dict[str, dict[str, Entry]] = {}

    def entry(self, file: str, key: str) -> Entry:
        try:
            if file not in self._entries:
                self._entries[file] = {entry.key: entry for entry in safetensors.entries(inside(self._folder, file))}
        except UnreadableError as error:
            return Entry(key, damage=str(error))
        return self._entries[file].get(key) or Entry(key, damage=f"{self._folder}/{file}: it lacks the tensor {key!r}")


def _read(paths: Sequence[str]) -> Trace:
    [path] = paths
    manifest, files = read_json(path), _Files(os.path.dirname(path))
    try:
        if manifest["version"] > _VERSION:
            raise UnreadableError(f"{path}: capture format {manifest['version']} is too new. Upgrade tensordrift.")
        return Trace([_op(record, files) for record in manifest["ops"]], ordered=True)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise UnreadableError(f"{path}: not a capture's manifest, or a damaged one ({error!r:.120})") from error


def _op(record: dict[str, Any], files: _Files) -> Op:
    name = record["name"]
    tensors = [_tensor(name, fields, files) for fields in record["tensors"]]
    parent, source = (None if record.get(key) is None else str(record[key]) for key in ("parent", "source"))
    parsed, phase = parse_name(name), Phase(record["phase"])
    forward = parsed.forward if phase is Phase.BACKWARD else None
    attributes = dict(record["attributes"]) if "attributes" in record else None
    kind = str(record["type"])
    return Op(name, parsed.signature, tensors, kind, phase, parent, source, forward, attributes=attributes)


def _tensor(op: str, fields: dict[str, Any], files: _Files) -> Tensor:
    name = fields["name"]
    entry = files.entry(fields["file"], fields["key"]) if "file" in fields else Entry(name, scalar=fields.get("value"))
    return entry.as_tensor(name, name.removeprefix(f"{op}."), Role(fields["role"]))
