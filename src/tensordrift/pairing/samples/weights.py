"""The weights of data-parallel ranks as those of one process: own gradients add up; all else is a copy or a shard."""

import json
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress

from tensordrift.formats.records import CrossCheck, Op, Tensor
from tensordrift.pairing.samples.passes import OF_WEIGHTS
from tensordrift.pairing.samples.sides import Lane
from tensordrift.pairing.shards.sharded_tensors import Grid, ShardedTensor
from tensordrift.pairing.traces import TensorPair
from tensordrift.pairing.weights import part_of
from tensordrift.tensors.transforms import add
from tensordrift.vocabulary import Kind, Phase, Role

Checks = dict[str, list[TensorPair]]

_REDUCED = ".reduced_grad"
_CARRIED = "carried_over"
_UNLIKE = 1.01  # times: rounding to bfloat16 moves a norm less


def of_weights(lane: Lane, checks: Checks) -> list[Op]:
    """Return one op for each module's gradients, and for each of its updates. Rows for copies go into `checks`."""
    held: dict[tuple[str, int], dict[int, list[Op]]] = defaultdict(lambda: defaultdict(list))
    for rank, splits in lane.ranks.items():
        turns = Counter[str]()
        for op in splits[0].of_weights:
            held[op.signature, turns[op.signature]][rank].append(op)
            turns[op.signature] += op.phase is Phase.UPDATE and not op.signature.endswith(_REDUCED)
    found = []
    for ops in held.values():
        first = next(iter(ops.values()))
        # Later passes carry gradients over by design.
        slots = {
            tensor.slot: tensor
            for op in reversed(first)
            for tensor in op.tensors
            if op is first[0] or tensor.slot != _CARRIED
        }
        pieces = {
            slot: {rank: [t for op in own for t in op.tensors if t.slot == slot] for rank, own in ops.items()}
            for slot in slots
        }
        if first[0].signature.endswith(OF_WEIGHTS) or (
            first[0].tensors[0].role is Role.GRADIENT and first[0].phase is not Phase.UPDATE
        ):
            tensors = [_summed(lead, pieces[slot]) for slot, lead in slots.items()]
        else:
            tensors = [
                whole(lead, {rank: own[-1] for rank, own in pieces[slot].items() if own}, checks)
                for slot, lead in slots.items()
            ]
        found.append(first[0]._replace(tensors=tensors))
    return found


def is_zeroed_midway(lane: Lane) -> bool:
    """Return whether a capture saw gradients begin at zero in a pass that is not its step's first."""
    ops = (op for splits in lane.ranks.values() for op in splits[0].of_weights if not op.name.endswith(".0"))
    return any(tensor.slot == _CARRIED and tensor.scalar == "False" for op in ops for tensor in op.tensors)


def _summed(lead: Tensor, pieces: Mapping[int, Sequence[Tensor]]) -> Tensor:
    """Return the sum of the ranks' last gradients, each of which holds those of the rank's earlier passes."""
    terms = [tensor for own in pieces.values() for tensor in own[-1:]]
    if lead.role is not Role.GRADIENT:
        return lead
    if damage := next((each.damage for each in terms if each.damage), None):
        return lead._replace(view=None, damage=damage)
    views = [each.view for each in terms if each.view]
    if len(terms) == 1 or len(views) < len(terms) or len({view.shape for view in views}) > 1:
        return terms[-1]._replace(name=lead.name, skip=None if len(terms) == 1 else "its terms cannot be added")
    return lead._replace(view=add(views), statistics=None, checksum=None)


def _clipping(lead: Tensor, pieces: Mapping[int, Tensor]) -> Tensor:
    """Return the factor that the ranks clipped a gradient by; or if they differ, a list of them, as JSON."""
    with suppress(ValueError):
        factors = [found for each in pieces.values() if (found := float(each.scalar or "")) > 0]
        if max(factors) > _UNLIKE * min(factors):
            return lead._replace(scalar=json.dumps(factors), dtype="str")
    return lead


def whole(lead: Tensor, pieces: Mapping[int, Tensor], checks: Checks) -> Tensor:
    """Return a tensor that the ranks hold copies or shards of. Each further copy is held against the first."""
    first, *others = pieces.items()
    if not others:
        return first[1]._replace(name=lead.name)
    if lead.scalar is not None:
        return _clipping(lead, pieces) if part_of(lead.name) == "clipping" else lead
    apart = [
        at for at, cut in enumerate(lead.cuts or ()) if len({(t.cuts or ())[at : at + 1] for t in pieces.values()}) > 1
    ]
    cuts = {rank: [each.cuts[at] for at in apart if each.cuts and at < len(each.cuts)] for rank, each in pieces.items()}
    sharded = ShardedTensor(lead, pieces, Grid.of_cuts(cuts))
    layout = sharded.effective(tuple([(cut.axis, cut.placement) for cut in cuts[first[0]]]))
    for primary, *copies in filter(None, sharded.grid.groups(tuple([axis for axis, _ in layout])).values()):
        for rank in copies:
            check = CrossCheck(Kind.REPLICA_DRIFT, f"rank {rank}'s copy differs from rank {primary}'s", rank)
            copy = pieces[rank]._replace(name=lead.name, check=check, cuts=None, identity=None)
            checks.setdefault(lead.name, []).append((copy, pieces[primary]._replace(name=lead.name, cuts=None)))
    rest = tuple([cut for at, cut in enumerate(lead.cuts or ()) if at not in apart])
    return sharded.whole(layout)._replace(cuts=rest or None)
