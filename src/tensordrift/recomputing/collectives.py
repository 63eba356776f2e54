"""Jobs for sums over ranks. They need the inputs of every rank, so each plan only notes its ranks' shares."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from tensordrift.formats.records import Op, Trace
from tensordrift.ops.calls import Call
from tensordrift.ops.collectives import ALL_REDUCE
from tensordrift.pairing.traces import OpPair
from tensordrift.recomputing.jobs import OpJob
from tensordrift.recomputing.measuring import unless_unfit
from tensordrift.tensors.transforms import concatenate, crop, reshape
from tensordrift.tensors.views import View

# The slots of each kind's input, by position and by keyword, and that of its ReduceOp by position.
_SCATTERED = ("input.1", "input.input"), "input.2"
_KINDS = {"all_reduce": (("input.0", "input.tensor"), "input.1")}
_KINDS |= dict.fromkeys(("reduce_scatter_tensor", "_reduce_scatter_base"), _SCATTERED)
_MOST_CHECKED = 8  # ranks of a group. Each reads the inputs of all, so checking all would take the square of the time


class Share(NamedTuple):
    """One rank's part in one sum."""

    key: tuple[object, ...]  # the same on all ranks of the group
    group: tuple[int, ...] | None
    rank: int
    place: tuple[int, int] | None  # the plan and the row of its output
    how: str | None
    given: View
    got: View


def shares(plan: int, step: object, pairs: Sequence[OpPair], traces: Mapping[int, Trace]) -> list[Share]:
    """Return the shares of some ranks in the sums of one step."""
    found, rows = [], dict[str, int]()
    for rank, trace in traces.items():
        turns = Counter[object]()
        for op in trace.ops:
            if op.communication and op.communication.kind in _KINDS:
                turns[channel := op.communication[:2]] += 1
                if views := _views(op, op.communication.kind):
                    rows = rows or _rows(pairs)
                    name, *rest = views
                    place = (plan, rows[name]) if name in rows else None
                    found.append(Share((step, *channel, turns[channel]), op.communication.group, rank, place, *rest))  # type: ignore[arg-type]
    return found


def collective_jobs(found: Iterable[Share], every_rank: Sequence[int] | None) -> Iterator[OpJob]:
    """Yield the jobs of each sum whose ranks are all there. `every_rank` is the default group, if it is known."""
    sums = defaultdict[object, dict[int, Share]](dict)
    for share in found:
        sums[share.key][share.rank] = share
    for by_rank in sums.values():
        ranks = next(iter(by_rank.values())).group or every_rank
        if ranks and len(ranks) > 1 and {*ranks} == by_rank.keys():
            with unless_unfit():
                yield from _jobs([by_rank[rank] for rank in ranks])


def _jobs(members: Sequence[Share]) -> Iterator[OpJob]:
    stacked = concatenate([reshape(each.given, (1, -1)) for each in members], 0)
    for at in range(0, len(members), -(-len(members) // _MOST_CHECKED)):
        if (own := members[at]).place:
            size, parts = math.prod(own.got.shape), stacked
            if size != stacked.shape[1]:
                parts = crop(stacked, (slice(0, len(members)), slice(at * size, (at + 1) * size)))
            result = reshape(own.got, (1, *own.got.shape))
            call = Call(ALL_REDUCE, {"tensor": reshape(parts, (-1, *own.got.shape)), "op": own.how}, result)
            yield OpJob(own.place, result, {own.rank: call}, None)


def _views(op: Op, kind: str) -> tuple[str, str | None, View, View] | None:
    """Return the output's name, the ReduceOp, the input and the output, if both have real values."""
    slots, (of_input, of_how) = {tensor.slot: tensor for tensor in op.tensors}, _KINDS[kind]
    given, got = next((slots[slot].view for slot in of_input if slot in slots), None), slots.get("output.0")
    how = slots.get("input.op") or slots.get(of_how)
    if not (given and got and got.view and not got.skip and "float" in given.dtype and math.prod(got.view.shape)):
        return None
    return got.name, how and (how.scalar or how.skip), given, got.view


def _rows(pairs: Sequence[OpPair]) -> dict[str, int]:
    tensors = enumerate(tensor for pair in pairs for tensor, _ in pair.tensors)
    return {tensor.name: row for row, tensor in tensors if tensor and not (tensor.check or tensor.is_unwanted)}
