"""The records of calls between ranks. Their outputs are their arguments after the call, in the order given."""

from collections import defaultdict
from typing import Any

from tensordrift.formats.msprobe.names import OpName
from tensordrift.formats.msprobe.ops import BUFFER, arguments, channel, rank_of, signature
from tensordrift.formats.records import Communication, Op, Tensor
from tensordrift.vocabulary import Role

_KINDS = {"isend": "send", "irecv": "recv"}
_UNFILLED = "recorded before the transfer had ended; it is compared where it is sent, and where it is used"


def exchanges(op: Op, name: OpName, record: dict[str, Any]) -> list[Op]:
    """Return the op with its arguments in the order of its signature; for a batch, an op for each transfer."""
    by_position, by_keyword = record.get("input_args") or [], record.get("input_kwargs") or {}
    if type(by_position) is not list or type(by_keyword) is not dict or not op.communication:
        return [op]
    is_alone = len(op.communication.group or ()) == 1  # then nothing is meant to change
    is_late = ".irecv." in op.name or (arguments(name, op.tensors).get("async_op") == "True" and not is_alone)
    op = op._replace(tensors=_in_signature(op, signature(name), len(by_position), list(by_keyword)))
    if transfers := _transfers(op, next(iter([*by_position, *by_keyword.values()]), None)):
        return transfers
    return [_without_unfilled(op) if is_late else op]


def _in_signature(op: Op, keywords: list[str], by_position: int, given: list[str]) -> list[Tensor]:
    """Return the tensors, with the slots that they would have if all arguments had been given by position."""
    places = {keyword: str(at) for at, keyword in enumerate(keywords) if at >= by_position}
    slots = {("input", keyword): places.get(keyword, keyword) for keyword in given}
    slots |= {("output", str(at)): places.get(keyword, keyword) for at, keyword in enumerate(given, by_position)}

    def moved(tensor: Tensor) -> Tensor:
        section, place, *inner = f"{tensor.slot}.".split(".")
        if (new := slots.get((section, place), place)) == place:
            return tensor
        return tensor._replace(slot=".".join([section, new, *inner])[:-1])

    return list(map(moved, op.tensors)) if given else list(op.tensors)


def _transfers(op: Op, batch: Any) -> list[Op]:
    """Return the transfers of a batch, or none if the record does not tell what each of them is."""
    if type(batch) is not list or not all(type(each) is dict and str(each.get("op")) in _KINDS for each in batch):
        return []
    tensors = defaultdict(list)
    for tensor in op.tensors:
        tensors[tensor.slot.partition(".")[2]].append(tensor)
    if tensors.keys() != {f"0.{at}" for at in range(len(batch))}:
        return []
    found: dict[str, list[Op]] = {"send": [], "recv": []}  # all are under way at once, so no send waits for a receive
    for at, transfer in enumerate(batch):
        kind, own = _KINDS[transfer["op"]], tensors[f"0.{at}"]
        way = channel(transfer.get("group_id"), transfer.get("tag"))
        exchange = Communication(kind, None, rank_of(str(transfer.get("peer"))), way)
        if kind == "send":
            own = [tensor._replace(skip=None) if tensor.skip == BUFFER else tensor for tensor in own]
        each = op._replace(signature=f"{op.signature}.{kind}", tensors=own, communication=exchange)
        found[kind].append(each if kind == "send" else _without_unfilled(each))
    return found["send"] + found["recv"]


def _without_unfilled(op: Op) -> Op:
    """Return an op that did not wait, less the results that still hold what they held before it."""
    before = {tensor.slot.partition(".")[2]: tensor for tensor in op.tensors if tensor.role is Role.INPUT}

    def is_unfilled(tensor: Tensor) -> bool:
        earlier = before.get(tensor.slot.partition(".")[2])
        if tensor.role is Role.INPUT or earlier is None or tensor.shape is None:
            return False
        if not (tensor.statistics and earlier.statistics):
            return earlier.skip == BUFFER and tensor.checksum is not None and tensor.checksum == earlier.checksum
        # The transfer may end while the statistics are taken, the maximum first. As text, NaN equals NaN.
        same = [str(now) == str(then) for now, then in zip(tensor.statistics, earlier.statistics, strict=True)]
        if earlier.skip == BUFFER:
            return any(same[:2])
        return all(same) and op.communication is not None and op.communication.kind in ("all_reduce", "reduce")

    return op._replace(tensors=[t._replace(skip=_UNFILLED) if is_unfilled(t) else t for t in op.tensors])
