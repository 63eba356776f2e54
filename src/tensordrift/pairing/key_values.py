"""Comparing what checkpoints keep beside their keys: a step, a learning rate, the state of a random generator."""

import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tensordrift.formats.checkpoints.keys import Checkpoint, Key, Value
from tensordrift.tensors.regions import MemoryRegion
from tensordrift.tensors.views import View, stored

# These tell how a run was started, which may differ where its state does not: its paths, or its number of ranks.
_SETTINGS = re.compile(r"(?:^|[./])(?:args|config|cfg|hparams|hyper_parameters)\.")
_OF_A_SHARD = re.compile(r"/shard_[0-9._]+")  # Megatron names an object by its place among the ranks
_SHOWN = 3


class Values(NamedTuple):
    pairs: dict[str, tuple[Key | None, Key]]  # to be judged as keys: tensors, and numbers that differ or are lost
    notes: list[str]


def compare_values(target: Checkpoint, golden: Checkpoint, *, is_mapped: bool) -> Values:
    """Return the values to judge, and notes on the others that differ, or that only one side has."""
    pairs: dict[str, tuple[Key | None, Key]] = {}
    differing, alone = [], [name for name in target.values if name not in golden.values]
    for name, theirs in golden.values.items():
        is_state = _is_state(theirs) and not _SETTINGS.search(name)
        if name not in target.values:
            if is_state and target.values and not is_mapped and not _OF_A_SHARD.search(name):
                pairs[name] = None, _key(theirs, golden.source)
            else:
                alone.append(name)
        elif isinstance(theirs, View) and isinstance(ours := target.values[name], View):
            pairs[name] = _key(ours, target.source), _key(theirs, golden.source)
        elif (ours := target.values[name]) != theirs and not repr(ours) == repr(theirs) == "nan":
            differing.append((not is_state, f"{name} is {_spelled(ours)} against {_spelled(theirs)}"))
            if is_state:
                pairs[name] = _key(ours, target.source) if _is_state(ours) else None, _key(theirs, golden.source)
    return Values(pairs, list(_notes([text for _, text in sorted(differing, key=lambda each: each[0])], alone)))


def _notes(differing: list[str], alone: list[str]) -> Iterator[str]:
    for names, words in (differing, "differ"), (alone, "are on one side only, and were not compared"):
        more = f", and {len(names) - _SHOWN:,} more" if len(names) > _SHOWN else ""
        if names:
            yield f"Values beside the tensors {words}: {', '.join(names[:_SHOWN])}{more}."


def _is_state(value: Value) -> bool:
    return value is not None and not isinstance(value, str)


def _spelled(value: Value) -> str:
    return f"a tensor {list(value.shape)}" if isinstance(value, View) else f"{value!r:.60}"


def _key(value: Value, source: str) -> Key:
    if isinstance(value, View):
        return Key.of(value)
    array = np.array(value)
    if array.dtype.kind == "O":  # an integer of over 64 bits, as a random generator's state is
        array = np.frombuffer(f"{value:#066x}".encode(), np.uint8)
    return Key.of(stored(MemoryRegion(source, array.tobytes()), array.dtype.name, array.shape))
