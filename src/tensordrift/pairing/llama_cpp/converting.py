"""Giving a checkpoint the names and layouts of a GGUF file, as lazy views. The file's own values stay as they are."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from tensordrift import patterns
from tensordrift.formats.checkpoints.gguf_files import Gguf
from tensordrift.formats.checkpoints.keys import Checkpoint, Key
from tensordrift.pairing.llama_cpp import configs
from tensordrift.pairing.llama_cpp.architectures import ALWAYS_LEFT_OUT, ARCHITECTURES, Architecture
from tensordrift.pairing.llama_cpp.names import Names
from tensordrift.pairing.mapping.entries import Rotary, Slice, Split, Step
from tensordrift.pairing.mapping.steps import apply_steps
from tensordrift.tensors import transforms
from tensordrift.tensors.casts import cast
from tensordrift.tensors.decoded import dequantise
from tensordrift.tensors.read_ahead import read_ahead
from tensordrift.tensors.taken import held
from tensordrift.tensors.views import View

_EMBEDDING, _OUTPUT, _POSITIONS = "token_embd.weight", "output.weight", "position_embd.weight"
_EXPERT = re.compile(r"(.*\.experts)\.([0-9]{1,9})(\..*)")
_GATE_UP = re.compile(r"(?<=\.experts\.)gate_up(?=_proj)|(?<=\.ffn_)gate_up(?=_exps)")
_ROPE_ERROR = 1e-5  # the converter takes a dozen steps in float32


@dataclass
class Side:
    """One side's keys under llama.cpp's names, and those that take no partner, each with the reason."""

    checkpoint: Checkpoint
    keys: dict[str, Key]
    left_out: dict[str, tuple[Key, str]] = field(default_factory=dict)

    def converted(self) -> Checkpoint:
        return replace(self.checkpoint, keys=self.keys)


def made_alike(target: Checkpoint, golden: Checkpoint) -> tuple[Side, Side, list[str]]:
    """Return both sides and some notes. Unless one of them is a GGUF file, nothing changes."""
    ours, theirs = Side(target, dict(target.keys)), Side(golden, dict(golden.keys))
    files, notes = [side for side in (ours, theirs) if isinstance(side.checkpoint, Gguf)], list[str]()
    if not files:
        return ours, theirs, notes
    for side in (ours, theirs):
        side.keys = dict(each for name in side.keys for each in _unfused(name, side.keys))
    if len(files) == 1:
        notes = _convert(theirs if files[0] is ours else ours, files[0])
    for side, other in ((ours, theirs), (theirs, ours)):
        if _OUTPUT in other.keys and _OUTPUT not in side.keys and (tied := side.keys.get(_EMBEDDING)):
            side.keys[_OUTPUT] = tied._replace(origin=tied.origin or _EMBEDDING, replicas=())
    return ours, theirs, notes


def unknown_architecture(target: Checkpoint, golden: Checkpoint) -> str | None:
    """Return the architecture of a GGUF file whose layout is needed and not known."""
    files = [side for side in (target, golden) if isinstance(side, Gguf)]
    return repr(files[0].architecture) if len(files) == 1 and files[0].architecture not in ARCHITECTURES else None


def _convert(source: Side, into: Side) -> list[str]:
    """Return the notes of doing to the source what the converter does."""
    file, folder = into.checkpoint, source.checkpoint.folder
    assert isinstance(file, Gguf)
    how, names = ARCHITECTURES.get(file.architecture, Architecture()), Names(file.architecture)
    keys, source.keys = source.keys, {}
    for name, key in _with_stacked_experts(keys):
        new = names.of(name)
        if new not in into.keys and patterns.matches_any((*ALWAYS_LEFT_OUT, *how.left_out), name):
            source.left_out[name] = key, "llama.cpp's converter leaves it out"
        elif new is None or new in source.keys or (new != name and new in keys):
            source.keys[name] = key
        else:
            source.keys[new] = _changed(key._replace(origin=key.origin or name), partial(_laid_out, name, how, file))
    notes = list(_trim_vocabulary(source, into))
    if config := configs.read_config(folder):
        _skip_positions(source, config)
        of_file, of_config = configs.settings(file, config)
        into.checkpoint = file.with_values(of_file, file.source)
        source.checkpoint = source.checkpoint.with_values(of_config, f"{folder}/config.json")
    else:
        notes.append(f"{folder} has no config.json, so the GGUF file's numbers of heads and its RoPE were not checked.")
    _add_rope(source, into, config)
    return notes


def _laid_out(name: str, how: Architecture, file: Gguf, view: View) -> View:
    if how.interleaves and (found := re.search(r"([qk])_proj\.(weight|bias)$", name)):
        heads = (found[1] == "k" and file.setting("attention.head_count_kv")) or file.setting("attention.head_count")
        if type(heads) is not int or heads < 1 or not any(view.shape[:1]) or view.shape[0] % (2 * heads):
            raise ValueError(f"the file gives {heads!r} heads, and its shape is {list(view.shape)}")
        return apply_steps([view], [Step(rotary=Rotary(axis=0, head_width=view.shape[0] // heads, to="interleaved"))])
    if patterns.matches_any(how.transposed, name):
        return read_ahead(transforms.permute(view, (1, 0)))
    if patterns.matches_any(how.plus_one, name):  # the converter widens all but float16 first
        return cast(dequantise(view, scale=1, offset=-1), "float16" if view.dtype == "float16" else "float32")
    return view


def _with_stacked_experts(keys: Mapping[str, Key]) -> Iterator[tuple[str, Key]]:
    groups = defaultdict[str, dict[int, str]](dict)
    for name in keys:
        if found := _EXPERT.fullmatch(name):
            groups[found.expand(r"\1\3")][int(found[2])] = name
    for name, key in keys.items():
        found = _EXPERT.fullmatch(name)
        group = groups[found.expand(r"\1\3")] if found else {}
        if not found or max(group) >= len(group):  # with a gap, they stay apart and find no partner
            yield name, key
        elif not int(found[2]):
            stacked = _stacked([keys[group[number]] for number in range(len(group))], name)
            yield found.expand(r"\1\3"), stacked._replace(origin=found.expand(r"\1.*\3"))


def _stacked(experts: Sequence[Key], name: str) -> Key:
    if damaged := [key for key in experts if not key.view]:
        return damaged[0]
    parts = [transforms.reshape(key.view, (1, *key.view.shape)) for key in experts if key.view]
    first = experts[0]._replace(origin=name, replicas=[replica for key in experts for replica in key.replicas])
    return _changed(first, lambda _: transforms.concatenate(parts, 0))


def _unfused(name: str, keys: Mapping[str, Key]) -> Iterator[tuple[str, Key]]:
    """Yield the key; or its two halves, as either side may keep the experts' gate and up together."""
    key, halves = keys[name], [_GATE_UP.sub(half, name) for half in ("gate", "up")]
    if any(half in keys for half in halves):
        yield name, key
        return
    for part, half in enumerate(halves):
        steps = [Step(split=Split(axis=-2, sizes=(1, 1), part=part))]
        yield half, _stepped(key._replace(origin=key.origin or name), steps)


def _trim_vocabulary(source: Side, into: Side) -> Iterator[str]:
    """Yield a note for each table whose last rows the file lacks, if the tokenizer shows that they are padding."""
    for name in (_EMBEDDING, _OUTPUT):
        key, partner = source.keys.get(name), into.keys.get(name) or into.keys.get(_EMBEDDING)
        if key and key.shape and partner and partner.shape and (rows := partner.shape[0]) < key.shape[0]:
            tokens = configs.token_count(source.checkpoint.folder)
            if tokens and tokens <= rows:
                source.keys[name] = _stepped(key, [Step(slice=Slice(axis=0, stop=rows))])
                yield f"The GGUF file lacks the last {key.shape[0] - rows:,} rows of {key.origin}, which no token uses."


def _skip_positions(source: Side, config: configs.Config) -> None:
    """RoBERTa counts positions from its padding token on, and the converter cuts the rows before the first."""
    key, padding = source.keys.get(_POSITIONS), config.get("pad_token_id")
    if key and config.get("model_type") in ("roberta", "xlm-roberta") and type(padding) is int:
        source.keys[_POSITIONS] = _stepped(key, [Step(slice=Slice(axis=0, start=padding + 1))])


def _add_rope(source: Side, into: Side, config: configs.Config) -> None:
    """Set aside RoPE's factors where they follow from the config; give the source the right ones where they do not."""
    for name in configs.ROPE_TENSORS if not config else ():
        if name in into.keys and name not in source.keys:
            into.left_out[name] = into.keys.pop(name), "it follows from settings, and there is no config.json"
    for name, factors in configs.rope_tensors(config).items():
        view = into.keys[name].view if name in into.keys else None
        if view and view.shape == factors.shape and np.allclose(view.read_all(), factors, _ROPE_ERROR, 0):
            into.left_out[name] = into.keys.pop(name), f"it is what config.json gives, to within {_ROPE_ERROR:g}"
        else:
            source.keys[name] = Key.of(held(factors))


def _stepped(key: Key, steps: Sequence[Step]) -> Key:
    return _changed(key, lambda view: apply_steps([view], steps))


def _changed(key: Key, change: Callable[[View], View]) -> Key:
    if not key.view:
        return key
    try:
        return key.with_view(change(key.view))
    except ValueError as error:
        return key._replace(view=None, damage=f"llama.cpp's layout does not fit {key.origin}: {error}")
