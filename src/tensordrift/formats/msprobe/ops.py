"""What certain APIs mean: which exchange tensors between ranks, and which touch uninitialised memory."""

from collections.abc import Sequence
from functools import lru_cache

from tensordrift.formats.msprobe.names import OpName
from tensordrift.formats.records import Communication, Tensor
from tensordrift.ops.lookup import named
from tensordrift.vocabulary import Phase, Role

_DISTRIBUTED = "Distributed."
_OUT = ("input.out.",)
_EVERY = {"*inputs": "input.", "*outputs": "output."}
_BUFFER = "an uninitialised buffer, or one whose values the op does not use"


def communication(name: OpName, tensors: Sequence[Tensor]) -> Communication | None:
    """Return what the op exchanges with other ranks, if it is an API of torch.distributed."""
    if not (name.is_api and name.phase is Phase.FORWARD and name.signature.startswith(_DISTRIBUTED)):
        return None
    api = _api(name)
    spec = named(api)
    arguments = {tensor.slot: tensor for tensor in tensors if tensor.role is Role.INPUT and tensor.scalar}
    groups = (_ranks(tensor.scalar) for tensor in arguments.values() if str(tensor.dtype).endswith("ProcessGroup"))
    peers = (arguments[slot].scalar or "" for slot in ("input.dst", "input.src", "input.1") if slot in arguments)
    peer = next((int(text) for text in peers if text.isdecimal() and len(text) < 10), None)
    kind = spec.family if spec and spec.family in ("send", "recv") else api.rpartition(".")[2]
    return Communication(kind, next(groups, None), peer)


def without_buffers(name: OpName, tensors: list[Tensor]) -> list[Tensor]:
    """Return the tensors of an op, with those that may hold leftover memory marked to be skipped."""
    if not name.is_api or name.phase is not Phase.FORWARD:
        return tensors
    unused = _unused_slots(_api(name))
    if unused == _OUT and "input.out" not in [tensor.slot for tensor in tensors]:
        return tensors
    return [
        tensor._replace(skip=_BUFFER) if tensor.shape is not None and f"{tensor.slot}.".startswith(unused) else tensor
        for tensor in tensors
    ]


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


def _api(name: OpName) -> str:
    """Return the API under its PyTorch name, such as Distributed.recv."""
    return name.signature.rpartition(".")[0]


@lru_cache(maxsize=256)
def _ranks(text: str | None) -> tuple[int, ...] | None:
    listed = (item.strip() for item in (text or "").strip("[]").split(","))
    return tuple(int(item) for item in listed if item.isdecimal() and len(item) < 10) or None
