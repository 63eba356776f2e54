"""What certain records mean: which exchange tensors between ranks, and which hold memory that is not the op's input."""

import zlib
from collections.abc import Sequence
from functools import lru_cache

from tensordrift.formats.msprobe.names import OpName
from tensordrift.formats.records import OVERWRITTEN, Communication, Op, Tensor
from tensordrift.ops.lookup import is_a, named
from tensordrift.vocabulary import Phase, Role

_DISTRIBUTED = "Distributed."
_OUT = ("input.out.",)
_EVERY = {"*inputs": "input.", "*outputs": "output."}
BUFFER = "an uninitialised buffer, or one whose values the op does not use"


def communication(name: OpName, tensors: Sequence[Tensor]) -> Communication | None:
    """Return what the op exchanges with other ranks, if it is an API of torch.distributed."""
    if not (name.is_api and name.phase is Phase.FORWARD and name.signature.startswith(_DISTRIBUTED)):
        return None
    spec, given = named(api_of(name)), arguments(name, tensors)
    groups = (t.scalar for t in tensors if t.role is Role.INPUT and str(t.dtype).endswith("ProcessGroup"))
    group = _ranks(next(groups, None))
    peer = rank_of(given.get("dst") or given.get("src"))
    if peer is None and (peer := rank_of(given.get("group_dst") or given.get("group_src"))) is not None and group:
        peer = group[peer] if peer < len(group) else None
    if spec and spec.family in ("send", "recv"):
        return Communication(spec.family, group, peer, channel(group and group_id(group), given.get("tag")))
    return Communication(api_of(name).rpartition(".")[2], group, peer)


def channel(group: object, tag: object) -> str:
    return f"group {group or 'default'}, tag {tag or 0}"


def group_id(ranks: Sequence[int]) -> str:
    """Return the name that msprobe gives a group, from release 8 on."""
    return f"{zlib.crc32(str(list(ranks)).encode()):08x}"


def signature(name: OpName) -> list[str]:
    return spec.signature.split() if (spec := named(api_of(name))) else []


def arguments(name: OpName, tensors: Sequence[Tensor]) -> dict[str, str]:
    """Return the plain arguments by their keywords, also those that were given by position."""
    keywords = {str(position): keyword for position, keyword in enumerate(signature(name))}
    given = {t.slot.removeprefix("input."): t.scalar for t in tensors if t.role is Role.INPUT and t.scalar}
    return {keywords.get(place, place): text for place, text in given.items()}


def without_buffers(name: OpName, tensors: list[Tensor]) -> list[Tensor]:
    """Return the tensors of an op, with those that may hold leftover memory marked to be skipped."""
    if not name.is_api or name.phase is not Phase.FORWARD:
        return tensors
    unused = _unused_slots(api_of(name))
    if unused == _OUT and "input.out" not in [tensor.slot for tensor in tensors]:
        return tensors
    return [
        tensor._replace(skip=BUFFER) if tensor.shape is not None and f"{tensor.slot}.".startswith(unused) else tensor
        for tensor in tensors
    ]


def with_overwritten(name: OpName, tensors: list[Tensor]) -> list[Tensor]:
    """Return the tensors of an op, with a mark on each input of a module that equals one of its outputs.

    Some releases record a module's inputs after it has run, and so after ReLU(inplace=True) has overwritten them.
    """
    if name.is_api or name.phase is not Phase.FORWARD:
        return tensors
    outputs = [(t.shape, t.statistics, t.checksum) for t in tensors if t.role is Role.OUTPUT and t.statistics]
    for at, tensor in enumerate(tensors):
        if tensor.role is Role.INPUT and (tensor.shape, tensor.statistics, tensor.checksum) in outputs:
            skip = OVERWRITTEN if is_a(name.type, "activation") else None  # or it would be recomputed from its result
            tensors[at] = tensor._replace(equals_output=True, skip=skip)
    return tensors


def compares_own_tensors(name: OpName) -> bool:
    """Return whether reading the op heeds statistics that are equal: for overwritten inputs, or unfilled buffers."""
    return name.phase is Phase.FORWARD and (not name.is_api or name.signature.startswith(_DISTRIBUTED))


def with_gradients_counted_afresh(ops: list[Op]) -> list[Op]:
    """Return the ops, with each module's gradients tied to its calls. Some releases count them on from step to step."""
    first: dict[str, int] = {}
    for at, op in enumerate(ops):
        if op.forward and op.signature.endswith(".parameters_grad"):
            call, _, counter = op.forward.rpartition(".")
            if len(counter) < 10 and (before := first.setdefault(op.signature, int(counter))):
                ops[at] = op._replace(forward=f"{call}.{int(counter) - before}")
    return ops


@lru_cache(maxsize=4096)
def _unused_slots(api: str) -> tuple[str, ...]:
    """Return how the slots of the API's buffers begin. msprobe names an argument by its position or its keyword."""
    slots = list(_OUT)
    for buffer in spec.buffers.split() if (spec := named(api)) else ():
        if buffer in _EVERY:
            slots.append(_EVERY[buffer])
        elif spec:
            slots += f"input.{spec.signature.split().index(buffer)}.", f"input.{buffer}."
    return tuple(slots)


def api_of(name: OpName) -> str:
    """Return the API under its PyTorch name, such as Distributed.recv."""
    return name.signature.rpartition(".")[0]


@lru_cache(maxsize=256)
def _ranks(text: str | None) -> tuple[int, ...] | None:
    listed = (rank_of(item.strip()) for item in (text or "").strip("[]").split(","))
    return tuple(rank for rank in listed if rank is not None) or None


def rank_of(text: str | None) -> int | None:
    return int(text) if text and text.isdecimal() and len(text) < 10 else None
