"""Pairing the ops of two traces, and the tensors inside each pair of ops."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import Any, NamedTuple

from tensordrift.formats.records import Op, Tensor, Trace
from tensordrift.pairing.alignment import align, interleave
from tensordrift.pairing.functions import align_with_functions
from tensordrift.pairing.makers import with_makers
from tensordrift.tensors.boxes import Box
from tensordrift.vocabulary import NOTHING_LIKE

TensorPair = tuple[Tensor | None, Tensor | None]  # target, golden
_SLOT = attrgetter("slot")


class OpPair(NamedTuple):
    """An op with its partner, and their tensors side by side. Every way of pairing ends in a list of these."""

    target: Op | None
    golden: Op | None
    tensors: Sequence[TensorPair]


class Dumped(NamedTuple):
    """One side's ops with the tensors that they really had: before a mapping rearranged them, or shards were joined."""

    ops: Sequence[Op]
    pieces: Mapping[str, Mapping[int, Tensor]] | None = None  # of a sharded run: by a tensor's name, each rank's


@dataclass(frozen=True)
class Paired:
    """How the tensors of one step and rank go together."""

    ops: Sequence[OpPair]
    ordered: bool  # whether the ops are in order of completion
    notes: Sequence[str] = ()
    problems: Sequence[str] = ()  # each makes the run incomplete
    tables: Mapping[str, Sequence[Mapping[str, Any]]] = field(default_factory=dict)  # rows for the store's other tables
    dumped: tuple[Dumped, Dumped] | None = field(default=None, kw_only=True)  # where the traces' own ops will not do
    # Of tensors that were joined, by name: the boxes that each rank held.
    owners: Mapping[str, Sequence[tuple[int, Box]]] = field(default_factory=dict, kw_only=True)
    inferred: Any = field(default=None, kw_only=True)  # the placements of shards, to be pinned
    learnt: Any = field(default=None, kw_only=True)  # the mapping that the values gave, to be pinned
    absence: str = field(default="no partner of this name", kw_only=True)  # why a tensor may have no partner

    @property
    def is_across(self) -> bool:
        """Whether the two sides are other code, whose inner tensors need no partners."""
        return self.absence == NOTHING_LIKE


Pairing = Callable[[Trace, Trace], Paired]  # of target and golden; it runs in a worker, so it must pickle


def pair_traces(target: Trace, golden: Trace) -> Paired:
    if any(op.is_function for trace in (target, golden) for op in trace.ops):
        partners = align_with_functions(target.ops, golden.ops)
        ours, theirs = with_makers(target.ops, golden.ops, partners)
        target, golden = replace(target, ops=ours), replace(golden, ops=theirs)
    else:
        partners = {0: 0} if target.lone and golden.lone else align(target.ops, golden.ops)
    ops = [
        pair_ops(None if t is None else target.ops[t], None if g is None else golden.ops[g])
        for t, g in interleave(partners, len(target.ops), len(golden.ops))
    ]
    return Paired(ops, (target if target.ops else golden).ordered)


def pair_ops(target: Op | None, golden: Op | None) -> OpPair:
    """Tensors pair by slot."""
    targets, goldens = target.tensors if target else (), golden.tensors if golden else ()
    if list(map(_SLOT, targets)) == list(map(_SLOT, goldens)):
        return OpPair(target, golden, list(zip(targets, goldens, strict=True)))
    waiting = {tensor.slot: index for index, tensor in enumerate(goldens)}
    pairs: list[TensorPair] = []
    taken = set()
    for tensor in targets:
        index = waiting.pop(tensor.slot, None)
        pairs.append((tensor, None if index is None else goldens[index]))
        taken.add(index)
    pairs += [(None, tensor) for index, tensor in enumerate(goldens) if index not in taken]
    return OpPair(target, golden, pairs)


def with_checks(op: OpPair, checks: Mapping[str, Sequence[TensorPair]]) -> OpPair:
    """The copies of a tensor come just before it, unless it is left out."""

    def before(target: Tensor | None) -> Sequence[TensorPair]:
        return checks.get(target.name, ()) if target and not target.skip and not target.check else ()

    return op._replace(tensors=[row for pair in op.tensors for row in (*before(pair[0]), pair)])
