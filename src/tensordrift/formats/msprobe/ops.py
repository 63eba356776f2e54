"""What certain APIs mean: which exchange tensors between ranks, and which touch uninitialised memory."""

from collections.abc import Sequence
from functools import lru_cache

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
_OUT = ("input.out.",)
_BUFFER = "an uninitialised buffer, or one whose values the op does not use"


def communication(name: OpName, tensors: Sequence[Tensor]) -> Communication | None:
    if not (name.is_api and name.phase is Phase.FORWARD and name.signature.startswith(_DISTRIBUTED)):
        return None
    api = _api(name.type)
    arguments = {tensor.slot: tensor for tensor in tensors if tensor.role is Role.INPUT and tensor.scalar}
    groups = (_ranks(tensor.scalar) for tensor in arguments.values() if str(tensor.dtype).endswith("ProcessGroup"))
    peers = (arguments[slot].scalar or "" for slot in ("input.dst", "input.src", "input.1") if slot in arguments)
    peer = next((int(text) for text in peers if text.isdecimal() and len(text) < 10), None)
    return Communication(_POINT_TO_POINT.get(api, api), next(groups, None), peer)


def without_buffers(name: OpName, tensors: list[Tensor]) -> list[Tensor]:
    """The tensors of an op, with those that may hold leftover memory marked to be skipped."""
    if not name.is_api or name.phase is not Phase.FORWARD:
        return tensors
    unused = _unused_slots(name.type)
    if unused == _OUT and "input.out" not in [tensor.slot for tensor in tensors]:
        return tensors
    return [
        tensor._replace(skip=_BUFFER) if tensor.shape is not None and f"{tensor.slot}.".startswith(unused) else tensor
        for tensor in tensors
    ]


@lru_cache(maxsize=4096)
def _unused_slots(kind: str) -> tuple[str, ...]:
    api = _api(kind)
    if api in _ALLOCATES:
        return "input.", "output."
    if api == "batch_isend_irecv":  # its buffers to fill are among those to send
        return ("input.",)
    if api in _IGNORES_FIRST_ARGUMENT and (api not in _RECEIVES or _DISTRIBUTED in kind):
        return "input.0.", *_OUT
    return _OUT


def _api(kind: str | None) -> str:
    return (kind or "").rpartition(".")[2]


@lru_cache(maxsize=256)
def _ranks(text: str | None) -> tuple[int, ...] | None:
    listed = (item.strip() for item in (text or "").strip("[]").split(","))
    return tuple(int(item) for item in listed if item.isdecimal() and len(item) < 10) or None
