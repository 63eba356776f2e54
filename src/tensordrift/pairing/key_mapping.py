"""Pairing the keys of two checkpoints by our own mapping files, under which every element needs a partner."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from tensordrift import patterns
from tensordrift.formats.checkpoints.keys import Checkpoint, Key
from tensordrift.formats.records import Op, Tensor, Trace
from tensordrift.pairing.mapping import numbers
from tensordrift.pairing.mapping.entries import Source, TensorRule
from tensordrift.pairing.mapping.mapped import NameMapping
from tensordrift.vocabulary import Role, Side


class Taken(NamedTuple):
    """What a mapping makes of one side's key."""

    name: str
    key: Key
    skip: str | None = None  # why it is not compared in this row
    is_ignored: bool = False


Row = tuple[Taken | None, Taken | None]


def as_trace(checkpoint: Checkpoint) -> Trace:
    """Return an op for each key, as mappings take them."""
    tensors = (
        Tensor(name, "", Role.PARAMETER, key.dtype, key.shape, key.view, damage=key.damage)
        for name, key in checkpoint.keys.items()
    )
    return Trace([Op(tensor.name, tensor.name, [tensor]) for tensor in tensors], ordered=False)


def mapped_rows(
    mapping: NameMapping, target: Checkpoint, golden: Checkpoint, learnt: Sequence[TensorRule] = ()
) -> tuple[list[Row], list[str]]:
    """Return the rows in the golden's order, and notes. What the splits leave of a key is a row with no partner."""
    # Always by name too: with `by_name: false`, a weight that was reshaped by mistake would be reshaped back.
    own: dict[str, Any] = vars(mapping) | {"tensors": [*mapping.tensors, *learnt], "by_name": True}
    paired = NameMapping(**own)(as_trace(target), as_trace(golden))
    places = {name: at for at, name in enumerate(golden.keys)}
    rows = [(_taken(t, target.keys), _taken(g, golden.keys)) for op in paired.ops for t, g in op.tensors]
    rows.sort(key=lambda row: places[row[1].name] if row[1] else len(places))
    notes = [note.replace("In some step or rank, this", "This") for note in paired.notes]
    for at, (side, checkpoint) in enumerate(zip(Side, (target, golden), strict=True)):
        sources = [getattr(rule, side) for rule in mapping.tensors]
        for name, left in _left_over([row[at] for row in rows], checkpoint.keys):
            if _is_sliced(name, sources):
                notes.append(f"The mapping's slices leave out {left:,} elements of the {side}'s {name}.")
            else:
                rest = Taken(f"{name} (the part that no split takes)", Key(checkpoint.keys[name].dtype, (left,), None))
                rows.append((None, rest) if at else (rest, None))
    return rows, notes


def without_ignored(mapping: NameMapping, target: Checkpoint, golden: Checkpoint) -> list[Checkpoint]:
    """Return both sides, less the plain values that the mapping ignores."""

    def kept(side: Checkpoint, ignore: Sequence[str]) -> Checkpoint:
        values = {name: value for name, value in side.values.items() if not _matches(ignore, name)}
        return replace(side, values=values)

    return [kept(target, mapping.ignore + mapping.ignore_target), kept(golden, mapping.ignore + mapping.ignore_golden)]


def takes(source: Source, name: str) -> bool:
    return _matches([numbers.plain(pattern) for pattern in source.name], name)


def _taken(tensor: Tensor | None, keys: Mapping[str, Key]) -> Taken | None:
    if tensor is None:
        return None
    key = keys[tensor.name]
    key = key.with_view(tensor.view) if tensor.view else key._replace(view=None)
    return Taken(tensor.name, key._replace(damage=tensor.damage), tensor.skip, tensor.is_unwanted)


def _left_over(taken: Sequence[Taken | None], keys: Mapping[str, Key]) -> Iterator[tuple[str, int]]:
    """Yield each key whose different parts have fewer elements than it has, with the number that is left."""
    parts = defaultdict(list)
    for each in filter(None, taken):
        parts[each.name].append(each.key.view)
    for name, views in parts.items():
        if (whole := keys[name].view) and all(views) and views[0] is not whole:
            distinct = [view for at, view in enumerate(views) if view and view not in views[:at]]
            if (left := math.prod(whole.shape) - sum(math.prod(view.shape) for view in distinct)) > 0:
                yield name, left


def _is_sliced(name: str, sources: Sequence[Source]) -> bool:
    return any(takes(source, name) for source in sources if any(step.slice for step in source.steps))


def _matches(some: Sequence[str], name: str) -> bool:
    return any(patterns.matches(pattern, name) for pattern in some)
