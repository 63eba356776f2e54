"""Pipeline stages: which ranks hold the same layers, and the one trace that the stages make together."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import zip_longest

import numpy as np

from tensordrift.formats.records import Op, Trace
from tensordrift.pairing.shards.declarations import STAGES
from tensordrift.tensors.placements import Mesh
from tensordrift.vocabulary import Phase, Role

_NUMBER = re.compile(r"(?<=\.)\d{1,9}(?=\.)")
Rename = Callable[[str], str]


def stage_ranks(mesh: Mesh) -> list[tuple[int, ...]]:
    """The ranks of each stage, in row-major order over the other axes."""
    ranks = np.arange(np.prod(list(mesh.values()), dtype=int)).reshape(list(mesh.values()))
    if STAGES in mesh:
        ranks = np.moveaxis(ranks, list(mesh).index(STAGES), 0)
    return [tuple(stage) for stage in ranks.reshape(mesh.get(STAGES, 1), -1).tolist()]


def guess_stages(traces: Mapping[int, Trace], count: int, rest: str) -> Mesh:
    """A mesh of the fewest stages within which ranks hold the same layers. All its other axes are one, `rest`."""
    layers = {rank: _layers(trace) for rank, trace in traces.items()}
    for stages in (number for number in range(2, count + 1) if count % number == 0):
        for mesh in ({STAGES: stages, rest: count // stages}, {rest: count // stages, STAGES: stages}):
            held = [{layers[rank] for rank in ranks if rank in layers} for ranks in stage_ranks(mesh)]
            if all(len(kinds) == 1 for kinds in held):
                [first], [last] = held[0], held[-1]
                if first - last and last - first:
                    return mesh
    return {rest: count}


def with_whole_names(stages: Sequence[Sequence[Op]]) -> list[list[Op]]:
    """The ops of each stage, under the names that they have in the whole model.

    Where several stages number a list of layers from 0, the numbers run on. A name that two stages still share is told
    apart by its stage, unless it is that of a module which spans them.
    """
    numbers = [_layer_numbers(ops) for ops in stages]
    restarts = Counter(prefix for held in numbers for prefix in held if 0 in held[prefix])
    before: Counter[str] = Counter()
    renumberings: list[Rename] = []
    for held in numbers:
        renumberings.append(partial(_renumbered, {prefix: before[prefix] for prefix in held if restarts[prefix] > 1}))
        before.update({prefix: max(found) + 1 for prefix, found in held.items()})
    both = list(zip(renumberings, stages, strict=True))
    spanning = {renumber(op.parent) for renumber, ops in both for op in ops if op.parent}
    spanning |= {op.name for ops in stages for op in ops if op.forward in spanning}
    holders = Counter(renumber(op.name) for renumber, ops in both for op in ops)
    shared = {name for name, count in holders.items() if count > 1} - spanning
    return [[_renamed(op, renumber, shared, f"stage{at}/") for op in ops] for at, (renumber, ops) in enumerate(both)]


def joined(stages: Sequence[Sequence[Op]]) -> list[Op]:
    """The ops as one process would run them: each micro-batch forwards through the stages, then backwards."""
    forwards, backwards = (
        _passes([[op for op in ops if (op.phase is Phase.BACKWARD) == backward] for ops in stages])
        for backward in (False, True)
    )
    batches = zip_longest(*forwards, *reversed(backwards), fillvalue=())
    return _spanned([op for passes in batches for ops in passes for op in ops])


def _spanned(ops: Sequence[Op]) -> list[Op]:
    """A module that spans stages becomes one op, with the inputs of its first part and the rest of its last."""
    merged: dict[str, Op] = {}
    for op in ops:
        if earlier := merged.pop(op.name, None):
            later = {tensor.slot: tensor for tensor in op.tensors if tensor.role is not Role.INPUT}
            kept = [tensor for tensor in earlier.tensors if tensor.slot not in later and tensor.role is not Role.OUTPUT]
            merged[op.name] = op._replace(tensors=[*kept, *later.values()])
        else:
            merged[op.name] = op
    return list(merged.values())


def _layers(trace: Trace) -> frozenset[str]:
    weighted = [op for op in trace.ops if any(tensor.role is Role.PARAMETER for tensor in op.tensors)]
    return frozenset(op.signature for op in weighted or trace.ops if not op.communication)


def _layer_numbers(ops: Sequence[Op]) -> dict[str, set[int]]:
    """The numbers in the outermost lists of modules, by the text before them."""
    signatures = {op.signature for op in ops}
    # A lone `Module.0.` is a model that was given in a list, not a layer.
    tops = {found[0] for text in signatures if (found := re.match(r"\w+\.\d+\.", text))}
    start = len(tops.pop()) if len(tops) == 1 else 0
    numbers = defaultdict(set)
    for text in signatures:
        if found := _NUMBER.search(text, start):
            numbers[text[: found.start()].partition(".")[2]].add(int(found[0]))
    return numbers


def _renumbered(offsets: Mapping[str, int], name: str) -> str:
    for found in _NUMBER.finditer(name):
        if offset := offsets.get(name[: found.start()].partition(".")[2]):
            return f"{name[: found.start()]}{int(found[0]) + offset}{name[found.end() :]}"
    return name


def _renamed(op: Op, renumber: Rename, shared: set[str], mark: str) -> Op:
    def whole(name: str) -> str:
        return mark * (renumber(name) in shared) + renumber(name)

    name, parent, forward = whole(op.name), op.parent and whole(op.parent), op.forward and whole(op.forward)
    tensors = [tensor._replace(name=tensor.name.replace(op.name, name, 1)) for tensor in op.tensors]
    return op._replace(name=name, signature=renumber(op.signature), tensors=tensors, parent=parent, forward=forward)


def _passes(stages: list[list[Op]]) -> list[list[list[Op]]]:
    """Each stage's ops by micro-batch; or all as one, unless every stage shows as many."""
    passes = [list(_cut_at_first(ops)) for ops in stages]
    return passes if len(set(map(len, passes))) == 1 else [[ops] for ops in stages]


def _cut_at_first(ops: list[Op]) -> Iterator[list[Op]]:
    starts = [at for at, op in enumerate(ops) if op.signature == ops[0].signature]
    return (ops[start:stop] for start, stop in zip(starts, [*starts[1:], len(ops)], strict=False))
