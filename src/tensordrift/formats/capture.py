"""The folders that `tensordrift.capture` and `tensordrift.record` write: a manifest, and safetensors files."""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from tensordrift import storage
from tensordrift.errors import UnreadableError
from tensordrift.files import inside, read_json, read_json_start
from tensordrift.formats import safetensors
from tensordrift.formats.entries import Entry
from tensordrift.formats.manifests import find_manifests
from tensordrift.formats.msprobe.names import parse_name
from tensordrift.formats.order import tracing
from tensordrift.formats.records import Dump, Op, Setup, Tensor, Trace
from tensordrift.ops.lookup import is_api
from tensordrift.settings import Settings
from tensordrift.tensors.dtypes import canonical, round_off
from tensordrift.tensors.placements import Cut, parse_placement
from tensordrift.tensors.quantised import dequantised
from tensordrift.tensors.views import is_shape
from tensordrift.vocabulary import Phase, Role, Side

_VERSION = 2
_MANIFEST = "capture.json"
_MOST_RANKS = 1 << 20
_FIRST_FILE = "tensors-00000.safetensors"  # all that a run leaves if it is killed in its first step
_PHASES, _ROLES = {each.value: each for each in Phase}, {each.value: each for each in Role}  # sooner than a call


def find(path: str, side: Side, _settings: Settings) -> Dump | None:
    dump = find_manifests(path, "capture", [_MANIFEST], partial(_read, side), _FIRST_FILE)
    for part in dump.parts if dump else ():
        with suppress(UnreadableError):  # reading the part will report it
            assert dump
            return _with_setup(dump, _setup(part.path if storage.is_file(part.path) else f"{part.path}/{_MANIFEST}"))
    return dump


def _with_setup(dump: Dump, setup: Setup) -> Dump:
    """Return the dump, with the ranks that it lacks. One rank of a job may run a model of its own, as a reference."""
    held = {part.rank for part in dump.parts}
    lacked = [] if dump.one_rank or None in held else sorted({*range(min(setup.world_size, _MOST_RANKS))} - held)
    if lacked and len(held) == 1 and not setup.parallelism:
        note = f"{dump.path} holds only rank {held.pop()} of a job of {setup.world_size:,}."
        return replace(dump, setup=setup, notes=[*dump.notes, note])
    return replace(dump, setup=setup, missing_ranks=lacked)


class _Files:
    """The safetensors files of one rank, each opened once."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._entries: dict[str, dict[str, Entry]] = {}
        self._named: dict[tuple[object, object], dict[str, Entry]] = {}  # by the manifest's step and file

    def entry(self, fields: dict[str, Any]) -> Entry:
        if (known := self._named.get((fields.get("step"), fields["file"]))) and (found := known.get(fields["key"])):
            return found
        key, folder, advice = fields["key"], self._folder, ""
        if "step" in fields:
            step = f"step{int(fields['step'])}"
            folder = f"{os.path.dirname(os.path.dirname(folder))}/{step}/{os.path.basename(folder)}"
            advice = f". A tensor that has not changed is stored once, so copy this run's {step} too"
        try:
            if (path := inside(folder, fields["file"])) not in self._entries:
                self._entries[path] = {entry.key: entry for entry in safetensors.entries(path)}
        except UnreadableError as error:
            return Entry(key, damage=f"{error}{advice}")
        self._named[fields.get("step"), fields["file"]] = self._entries[path]
        return self._entries[path].get(key) or Entry(key, damage=f"{path}: it lacks the tensor {key!r}{advice}")


@contextmanager
def _manifest(path: str, with_ops: bool = True) -> Iterator[dict[str, Any]]:
    manifest = read_json(path) if with_ops else read_json_start(path, "ops")
    try:
        if manifest["version"] > _VERSION:
            raise UnreadableError(f"{path}: capture format {manifest['version']} is too new. Upgrade tensordrift.")
        yield manifest
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise UnreadableError(f"{path}: not a capture's manifest, or a damaged one ({error!r:.120})") from error


def _setup(path: str) -> Setup:
    with _manifest(path, with_ops=False) as manifest:
        texts = ({str(k): str(v) for k, v in manifest.get(name, {}).items()} for name in ("environment", "labels"))
        parallelism = {str(kind): int(count) for kind, count in manifest.get("parallelism", {}).items()}
        return Setup(next(texts), next(texts), parallelism, int(manifest.get("world_size", 1)))


def _read(side: Side, paths: Sequence[str]) -> Trace:
    [path] = paths
    files = _Files(os.path.dirname(path))
    with _manifest(path) as manifest:
        if "arrays" in manifest:
            entries = [files.entry(fields)._replace(key=str(fields["name"])) for fields in manifest["arrays"]]
            return tracing.trace([tracing.Held("", entries, keeps_order=True, is_timed=True)])
        notes, problems = (
            [f"In the {side}, {text}." for text in manifest.get(key, ())] for key in ("notes", "problems")
        )
        return Trace(
            _with_producers([_op(record, files) for record in manifest["ops"]]),
            ordered=True,
            notes=notes,
            left_out=frozenset(map(str, manifest.get("left_out", ()))),
            problems=problems,
            loss_scale=float(manifest.get("loss_scale") or 1),
            is_one_process=manifest.get("world_size") == 1,
        )


def _op(record: dict[str, Any], files: _Files) -> Op:
    name = record["name"]
    tensors = [_tensor(name, fields, files) for fields in record["tensors"]]
    parent, source = _text(record.get("parent")), _text(record.get("source"))
    parsed, phase = parse_name(name), _PHASES[record["phase"]]
    forward = parsed.forward if phase is Phase.BACKWARD else None
    attributes = dict(record["attributes"]) if "attributes" in record else None
    kind, width = str(record["type"]), int(record.get("head_width", 0))
    return Op(
        *(name, parsed.signature, tensors, kind, phase, parent, source, forward),
        attributes=attributes,
        is_function=is_api(kind) and parsed.is_api,  # a node of ONNX pairs by its name
        hides=bool(record.get("hides")),
        head_width=width if 0 < width < 1 << 31 else None,
    )


def _text(value: object) -> str | None:
    return None if value is None else sys.intern(str(value))


def _tensor(op: str, fields: dict[str, Any], files: _Files) -> Tensor:
    name = fields["name"]
    if "file" in fields:
        entry = _dequantised(fields, files) if "grid" in fields else files.entry(fields)
    else:
        entry = Entry(name, scalar=fields.get("value"), skip=str(fields["skip"]) if "skip" in fields else None)
    tensor = entry.as_tensor(name, sys.intern(name.removeprefix(f"{op}.")), _ROLES[fields["role"]])
    if "shape" in fields and is_shape(fields["shape"]):
        tensor = tensor._replace(dtype=canonical(fields["dtype"]), shape=tuple(fields["shape"]))
    if "cuts" in fields:
        cuts = [Cut(str(axis), parse_placement(how), int(size), int(at)) for axis, how, size, at in fields["cuts"]]
        if not all(0 <= cut.coordinate < cut.size < 1 << 20 for cut in cuts):
            raise ValueError(f"{name} lies outside its mesh")
        tensor = tensor._replace(cuts=tuple(cuts))
    return tensor._replace(identity=int(fields["id"])) if "id" in fields else tensor


def _dequantised(fields: dict[str, Any], files: _Files) -> Entry:
    """Return the real values of an entry that holds codes."""
    grid = fields["grid"]
    parts = [files.entry(each) for each in (fields, grid["scales"], grid.get("zero_points")) if each]
    if damaged := next((part for part in parts if not part.view), None):
        return damaged
    codes, scales, *zeros = (part.view for part in parts if part.view)
    kind, dtype, inputs = str(grid["kind"]), canonical(grid["dtype"]), _text(grid.get("inputs"))
    if not round_off(dtype):
        raise ValueError(f"a quantised weight cannot be of the type {dtype}")
    block = tuple(map(int, grid["block"]))
    return parts[0]._replace(
        view=dequantised(codes, scales, *zeros, block=block, kind=kind, dtype=dtype, inputs=inputs)
    )


def _with_producers(ops: list[Op]) -> list[Op]:
    """Return the ops, each with those that made its inputs. Of ops that return the same tensor, the first made it."""
    makers: dict[int | None, str] = {}
    for at, op in enumerate(ops):
        if known := [tensor for tensor in op.tensors if tensor.identity is not None]:
            given = [tensor.identity for tensor in known if tensor.role is not Role.OUTPUT]
            ops[at] = op._replace(producers=tuple(dict.fromkeys(makers[each] for each in given if each in makers)))
            for tensor in known:
                if tensor.identity not in given:
                    makers.setdefault(tensor.identity, op.name)
    return ops
