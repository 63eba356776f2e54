"""What `model_addition_debugger_context` of transformers writes: a tree of calls in JSON, and a file a tensor."""

import math
import os
import re
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from tensordrift import storage
from tensordrift.errors import UnreadableError
from tensordrift.files import inside, read_json, too_deep
from tensordrift.formats import folders, loose, safetensors
from tensordrift.formats.entries import Entry
from tensordrift.formats.order import words
from tensordrift.formats.order.arranging import arranged
from tensordrift.formats.records import Checksum, Dump, Op, Part, Statistics, Tensor, Trace
from tensordrift.settings import RawFiles, Settings
from tensordrift.storage.records import Extent
from tensordrift.tensors import dtypes
from tensordrift.tensors.views import refuse_oversized
from tensordrift.vocabulary import Phase, Role, Side

_TREE = re.compile(r"(.+)_debug_tree_(FULL_TENSORS|SUMMARY)\.json")
_SUFFIX = ".safetensors"
_PRINTED = 5e-5  # the round-off of five digits
_SCALAR = re.compile(r"tensor\(([^,)]+)")
_PLAIN = {"bool": re.compile("True|False"), "int": re.compile(r"-?[0-9]+"), "float": re.compile(r"-?[0-9][0-9.e+-]*")}
_LAYER = re.compile(r"(.*\.)([0-9]{1,4})")
_SAVED = re.compile(r"(.*?)_(inputs|outputs)_?(.*)", re.DOTALL)
_IN_FILE = {"shape": None, "dtype": None, "value": "./"}
_STATISTICS_ONLY = "The debugger kept only statistics, of five digits. For the values, give it use_repr=False."
_PRUNED = "The debugger left out the layers between the first and the last. Give it do_prune_layers=False."


def find_file(path: str, _side: Side, _settings: Settings) -> Dump | None:
    if not (_TREE.fullmatch(os.path.basename(path)) and storage.is_file(path)):
        return None
    part = Part(path, *folders.position(os.path.dirname(path)), partial(_read, path, [], []))
    return Dump(path, "transformers", [part], one_step=True, one_rank=True)


def find(path: str, side: Side, settings: Settings) -> Dump | None:
    if storage.is_file(path):
        return None
    walked, declarations = list(folders.walk(path)), loose.declared_for(side, settings)
    trees = [(folder, name) for folder in walked for name in _trees(folder)]
    places = {(folder.step, folder.rank) for folder, _ in trees}
    if not trees:
        return None
    if len(places) < len(trees):
        first, second = (f"{folder.path}/{name}" for folder, name in trees[:2])
        raise folders.several_runs(path, first, second, "step and rank")
    listed = [(folder, loose.files_of(folder, declarations)) for folder in walked]
    others = [(folder, file) for folder, files in listed for file in files if not _TREE.fullmatch(file.name)]
    parts: list[Part] = []
    for folder, name in trees:
        # Files in a step or rank that has no tree join the first.
        place, stray = (folder.step, folder.rank), not parts
        own = [f for at, f in others if (at.step, at.rank) == place or (stray and (at.step, at.rank) not in places)]
        parts.append(Part(folder.path, *place, partial(_read, f"{folder.path}/{name}", own, declarations)))
    notes = loose.unread_note((file for _, file in others), side)
    return Dump(path, "transformers", parts, walked[0].step is not None, walked[0].rank is not None, notes)


def _trees(folder: folders.Folder) -> list[str]:
    """Return a file for each model: the full tree, or else its summary."""
    found = filter(None, map(_TREE.fullmatch, sorted((n for n in folder.files if n.endswith(".json")), reverse=True)))
    return list({each[1]: each[0] for each in found}.values())


def _read(path: str, beside: Sequence[loose.File], declarations: Sequence[RawFiles]) -> Trace:
    """Return the calls, then the tensors of the files beside them that the tree does not account for."""
    root = read_json(path)
    try:
        tree = _Tree(os.path.dirname(path), root["module_path"])
        ops = tree.ops(root)
    except RecursionError as error:
        raise too_deep(path) from error
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise UnreadableError(f"{path}: not a tree of calls, or a damaged one ({error!r:.120})") from error
    rest = loose.read_files([file for file in beside if file.path not in tree.opened], declarations)
    ops += [op._replace(is_placed=False, may_precede=None) for op in rest.ops]
    return replace(rest, ops=ops, ordered=True, by_names=False, notes=list(tree.notes))


class _Call(NamedTuple):
    path: str  # of its module
    name: str
    parent: str | None
    values: list[tuple[str, Any]]  # by the end of their files' names, such as "inputs_args_0"
    is_placed: bool


class _Tree:
    def __init__(self, folder: str, model: str) -> None:
        self._folder, self._model = folder, model
        self._files = {name.removesuffix(_SUFFIX) for name in storage.names(folder) if name.endswith(_SUFFIX)}
        self._counts: Counter[str] = Counter()
        self.opened: set[str] = set()
        self.notes: dict[str, None] = {}

    def ops(self, root: dict[str, Any]) -> list[Op]:
        *calls, top = self._calls(root, None)
        # The model's own results are saved, and then pruned from the tree.
        results = sorted(name for name in self._files if name.startswith(f"{self._model}_outputs"))
        if "outputs" not in root:
            top.values.extend((name.removeprefix(f"{self._model}_"), {"value": "./"}) for name in results)
        last = {call.path: call for call in (*calls, top)}
        return [self._op(call, is_last=last[call.path] is call) for call in storage.ahead((*calls, top), self._heads)]

    def _heads(self, call: _Call) -> list[Extent]:
        return [each for key, _ in call.values for each in storage.head(f"{self._folder}/{call.path}_{key}{_SUFFIX}")]

    def _calls(self, node: dict[str, Any], parent: str | None, is_placed: bool = True) -> Iterator[_Call]:
        """Yield a node's calls as they ended."""
        path = node["module_path"]
        self._counts[path] += 1
        name = path if self._counts[path] == 1 else f"{path}#{self._counts[path]}"
        before: dict[str, Any] = {"module_path": ""}
        for child in node.get("children", ()):
            pruned = _between(before, child)
            restored = [self._restored(child, child["module_path"], layer) for layer in pruned]
            if is_lost := not all(restored):
                self.notes[_PRUNED] = None
            for layer in filter(None, restored):
                yield from self._calls(layer, name)
            yield from self._calls(child, name, not is_lost)
            before = child
        values = [value for part in ("inputs", "outputs") for value in _leaves(part, node.get(part))]
        yield _Call(path, name, parent, values, is_placed)

    def _restored(self, node: dict[str, Any], old: str, new: str) -> dict[str, Any] | None:
        """Return a layer that was pruned from the tree, after the pattern of another, as far as its files are there."""
        path = new + node["module_path"].removeprefix(old)
        values = {
            part: {
                key.removeprefix(part).removeprefix("_"): _IN_FILE
                for key, _ in _leaves(part, node.get(part))
                if f"{path}_{key}" in self._files
            }
            for part in ("inputs", "outputs")
        }
        found = [self._restored(child, old, new) for child in node.get("children", ())]
        children = list(filter(None, found))
        if None in found:  # the layer is of another kind, as T5's cross-attention is beside its feed-forward
            known = [each["module_path"] for each in children]
            children[found.index(None) : found.index(None)] = self._from_files(path, known)
        return {"module_path": path, **values, "children": children} if children or any(values.values()) else None

    def _from_files(self, path: str, known: Sequence[str] = ()) -> list[dict[str, Any]]:
        """Return the other modules inside one, as the names of their files tell, and in the order of those names."""
        saved = [found for name in sorted(self._files) if name.startswith(f"{path}.") and (found := _SAVED.match(name))]
        inner = {f"{path}.{found[1][len(path) + 1 :].partition('.')[0]}" for found in saved}
        # Numbered layers are restored by their neighbours.
        paths = sorted(each for each in inner - {*known} if not _LAYER.fullmatch(each))
        texts = [
            f"#0 {words.spelled(each[len(path.rpartition('.')[0]) :] if not known else each[len(path) :])}"
            for each in paths
        ]
        nodes = []
        for each in (paths[place.index] for place in arranged(texts)):
            own = [found for found in saved if found[1] == each]
            values = {part: {found[3]: _IN_FILE for found in own if found[2] == part} for part in ("inputs", "outputs")}
            nodes.append({"module_path": each, **values, "children": self._from_files(each)})
        return nodes

    def _op(self, call: _Call, *, is_last: bool) -> Op:
        found = (self._tensor(call, key, value, is_last) for key, value in call.values)
        tensors = [tensor for tensor in found if tensor] or [Tensor(call.name, "output", Role.OUTPUT)]
        is_printed = any(tensor.statistics for tensor in tensors)
        # The tree has no classes. A module's own name, such as `self_attn`, is the nearest thing.
        kind = call.path.rpartition(".")[2]
        signature = call.path.removeprefix(self._model).lstrip(".") or "(model)"
        op = Op(call.name, signature, tensors, None if kind.isdecimal() else kind, Phase.FORWARD, call.parent)
        op = op if call.is_placed else op._replace(is_placed=False, may_precede=call.name)
        return op._replace(round_off=_PRINTED) if is_printed else op

    def _tensor(self, call: _Call, key: str, value: Any, is_last: bool) -> Tensor | None:
        name, role = f"{call.name}_{key}", Role.INPUT if key.startswith("inputs") else Role.OUTPUT
        slot = re.sub(r"^(in|out)puts(?:_args|_kwargs)?_?", r"\1put.", key)
        slot += "0" * slot.endswith(".")
        if isinstance(value, str):  # the text of any other object, such as a cache, says nothing of its values
            kind = next((kind for kind, pattern in _PLAIN.items() if pattern.fullmatch(value)), None)
            return Tensor(name, slot, role, kind, scalar=value) if kind else None
        # Each call of a module writes over the files of the one before.
        if is_last and isinstance(value.get("value"), str):
            return self._entry(f"{call.path}_{key}{_SUFFIX}").as_tensor(name, slot, role)
        if is_last:
            self.notes[_STATISTICS_ONLY] = None
        return _printed(Tensor(name, slot, role), value) if value["shape"] else None

    def _entry(self, file: str) -> Entry:
        try:
            self.opened.add(path := inside(self._folder, file))
            return next(safetensors.entries(path), Entry("", damage=f"{path}: it holds no tensor"))
        except UnreadableError as error:
            return Entry("", damage=str(error))


def _between(before: dict[str, Any], after: dict[str, Any]) -> list[str]:
    """Return the paths of the layers that are missing between two."""
    first, last = (_LAYER.fullmatch(node["module_path"]) if node.get("children") else None for node in (before, after))
    if not (first and last and first[1] == last[1]):
        return []
    return [f"{first[1]}{number}" for number in range(int(first[2]) + 1, int(last[2]))]


def _leaves(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Yield the records of tensors, and the texts of other values."""
    if isinstance(value, str) or (isinstance(value, dict) and {"shape", "dtype"} <= value.keys()):
        yield key, value
    elif value is not None:
        for inner, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(f"{key}_{inner}".removesuffix("_"), item)


def _printed(tensor: Tensor, record: dict[str, Any]) -> Tensor:
    """Return the tensor with the statistics of its record. Whole numbers have none, and must be printed alike."""
    shape = tuple(map(int, re.findall("[0-9]+", record["shape"])))
    refuse_oversized(shape, tensor.name)
    tensor = tensor._replace(dtype=dtypes.canonical(record["dtype"]), shape=shape)
    if "mean" in record:
        low, high, mean, std = (float(_SCALAR.findall(record[key])[0]) for key in ("min", "max", "mean", "std"))
        count = math.prod(shape)
        norm = math.hypot(math.sqrt(count) * mean, math.sqrt(count - 1) * std if count > 1 else 0)
        return tensor._replace(statistics=Statistics(low, high, mean, norm))
    if dtypes.is_discrete(tensor.dtype) and isinstance(lines := record.get("value"), list):
        items = re.findall(r"-?[0-9]+|True|False", "".join(lines).rpartition("]")[0] or lines[0].partition(",")[0])
        return tensor._replace(checksum=Checksum(f"{zlib.crc32(' '.join(items).encode()):08x}", "printed"))
    return tensor
