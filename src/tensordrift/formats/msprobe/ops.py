"""What certain APIs mean: which exchange tensors between ranks, and which touch uninitialised memory."""

import json
from collections.abc import Sequence

from tensordrift.formats.msprobe.names import OpName
from tensordrift.formats.records import Communication, Tensor
from tensordrift.vocabulary import Phase, Role

_DISTRIBUTED = "Distributed."
_POINT_TO_POINT = {"send": "send", "isend": "send", "recv": "recv", "irecv": "recv"}
_ALLOCATES = {"empty", "empty_like", "empty_strided", "empty_with_format", "new_empty", "new_empty_strided"}
_TAKES_SHAPE_ONLY = {"zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full", "new_tensor"}
_OVERWRITES = {
    *("copy_", "fill_", "zero_", "normal_", "uniform_", "bernoulli_", "random_"),
    *("__setitem__", "index_copy_", "index_put_", "scatter_", "masked_scatter_"),
}
_RECEIVES = {
    *("recv", "irecv", "scatter", "all_gather", "all_gather_into_tensor", "_all_gather_base", "all_to_all"),
    *("all_to_all_single", "reduce_scatter", "reduce_scatter_tensor", "_reduce_scatter_base", "broadcast"),
}
_IGNORES_FIRST_ARGUMENT = _TAKES_SHAPE_ONLY | _OVERWRITES | _RECEIVES
_BUFFER = "an uninitialised buffer, or one whose values the op does not use"


def communication(name: OpName, tensors: Sequence[Tensor]) -> Communication | None:
    if not (name.is_api and name.phase is Phase.FORWARD and name.signature.startswith(_DISTRIBUTED)):
        return None
    api = _api(name)
    arguments = {tensor.slot: tensor for tensor in tensors if tensor.role is Role.INPUT and tensor.scalar}
    groups = (_ranks(tensor.scalar) for tensor in arguments.values() if str(tensor.dtype).endswith("ProcessGroup"))
    peers = (arguments[slot].scalar or "" for slot in ("input.dst", "input.src", "input.1") if slot in arguments)
    peer = next((int(text) for text in peers if text.isdecimal() and len(text) < 10), None)
    return Communication(_POINT_TO_POINT.get(api, api), next(groups, None), peer)


def without_buffers(name: OpName, tensors: list[Tensor]) -> list[Tensor]:
    """The tensors of an op, with those that may hold leftover memory marked to be skipped."""
    if not name.is_api or name.phase is not Phase.FORWARD:
        return tensors
    api = _api(name)
    if api in _ALLOCATES:
        unused: tuple[str, ...] = ("input.", "output.")
    elif api in _IGNORES_FIRST_ARGUMENT and (api not in _RECEIVES or name.signature.startswith(_DISTRIBUTED)):
        unused = ("input.0.", "input.out.")
    elif any(tensor.slot == "input.out" for tensor in tensors):
        unused = ("input.out.",)
    else:
        return tensors
    return [
        tensor._replace(skip=_BUFFER) if tensor.shape is not None and f"{tensor.slot}.".startswith(unused) else tensor
        for tensor in tensors
    ]


def _api(name: OpName) -> str:
    return (name.type or "").rpartition(".")[2]


def _ranks(text: str | None) -> tuple[int, ...] | None:
    ranks = json.loads(text) if text and text.startswith("[") and text.endswith("]") else []
    return tuple(rank for rank in ranks if type(rank) is int and 0 <= rank < 2**31) or None
