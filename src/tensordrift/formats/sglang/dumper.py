"""Reading the dumper's files of one step and rank into a trace."""

import json
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise

import numpy as np

from tensordrift import storage
from tensordrift.errors import UnreadableError
from tensordrift.formats.entries import damaged_op
from tensordrift.formats.records import CrossCheck, Op, Tensor, Trace
from tensordrift.formats.sglang.calls import Calls, role_of
from tensordrift.formats.sglang.dims import cuts_of
from tensordrift.formats.sglang.values import File, Value, read_value, repeated
from tensordrift.vocabulary import Role

_BOOKKEEPING = ("rids", "req_pool_indices")
_LENGTHS = ("cu_seqlens_q", "seq_lens")
_DRIFT = "replica_drift"
_MOST_SEQUENCES = 1 << 16


def read_lone(file: File) -> Trace:
    value = read_value(file)
    return Trace([Op(value.name, value.name, _tensors(value, value.name + value.tags))], ordered=False, lone=True)


def read_files(files: Sequence[File], sharded: bool, gap: str | None) -> Trace:
    values = [read_value(file) for file in storage.ahead(sorted(files), lambda file: storage.head(file.path))]
    calls, seen, packing = Calls(), Counter[str](), _Packing(values)
    originals: dict[str, list[Sequence[Tensor]]] = defaultdict(list)  # those not recomputed yet
    checks: dict[str, list[tuple[Tensor, Tensor]]] = {}
    rank = files[0].rank
    lost = gap or next((e.damage for v in values if v.name in _LENGTHS for e in v.entries if e.damage), None)
    for value in values:
        identity = value.name + value.tags
        if value.recomputed and originals[identity]:
            check = CrossCheck(_DRIFT, f"rank {rank} recomputed it, and got another value than at first", rank)
            for again, first in zip(_tensors(value, identity), originals[identity].pop(0), strict=False):
                checks[first.name] = [(again._replace(name=first.name, check=check), first._replace(cuts=None))]
            continue
        name = repeated(identity, seen[identity])
        seen[identity] += 1
        tensors, lengths = _tensors(value, name), packing.lengths(value, name)
        if sharded:
            tensors = [_placed(tensor, value, lengths, lost) for tensor in tensors]
            # A damaged piece does not say where it belongs, and a copy on another rank would hide it.
            check = CrossCheck(_DRIFT, f"rank {rank}'s piece", rank)
            checks |= {piece.name: [(piece._replace(check=check), piece)] for piece in tensors if piece.damage}
        if not value.recomputed:
            originals[identity].append(tensors)
        calls.add(value, tensors)
    return Trace([*calls.finish(), *_mixed(files)], ordered=True, checks=checks, gap=gap)


def _mixed(files: Sequence[File]) -> list[Op]:
    """Return a damaged op if the files are of two runs: a later run overwrites only the files that it names alike."""
    for first, second in pairwise(sorted(files)):
        if first.order == second.order:
            cause = f"{first.path} and {second.path} have one dump_index, so they are of two runs"
            return [damaged_op(f"dump_index={first.order}", f"{cause}. Dump into an empty folder.")]
    return []


def _tensors(value: Value, name: str) -> list[Tensor]:
    role = role_of(value.name)
    if value.name in _BOOKKEEPING and not any(entry.damage for entry in value.entries):
        skip = "it labels the server's requests, and differs from run to run"
        return [Tensor(name, "", Role.INPUT, scalar=_labels(value), skip=skip)]
    tensors = [entry.as_tensor(f"{name}.{entry.key}".removesuffix("."), entry.key, role) for entry in value.entries]
    return tensors or [Tensor(name, "", role)]


def _labels(value: Value) -> str | None:
    """Return the names of a step's requests, as JSON. They tell which sequences it goes on with."""
    with suppress(UnreadableError):
        small = (entry for entry in value.entries if not entry.view or entry.view.nbytes <= 8 * _MOST_SEQUENCES)
        return json.dumps(
            [str(each) for e in small for each in (e.view.read_all().ravel().tolist() if e.view else [e.scalar])]
        )
    return None


def _placed(tensor: Tensor, value: Value, lengths: Sequence[int], lost: str | None) -> Tensor:
    """Return the tensor with its cuts over the ranks. `lost` says why the sequences' lengths may be unknown."""
    dims = value.meta.get("dims")
    if tensor.shape is None or not isinstance(dims, str):
        return tensor
    if lost and not lengths and "zigzag" in dims:
        return tensor._replace(view=None, damage=f"{value.path}: its order may rest on lengths that are lost: {lost}")
    try:
        return tensor._replace(cuts=cuts_of(dims, tensor.shape, value.meta, lengths))
    except ValueError as error:
        return tensor._replace(view=None, damage=f"{value.path}: its dims {dims!r:.80} cannot be used: {error}")


class _Packing:
    """The lengths of the sequences that a step's tokens are packed from. Each micro-batch dumps its own."""

    def __init__(self, values: Sequence[Value]) -> None:
        self._latest = next(filter(None, map(_lengths, values)), [])
        self._by_name: dict[str, list[int]] = {}

    def lengths(self, value: Value, name: str) -> list[int]:
        """Return the lengths that a value is packed from. Ask for each in turn: a gradient is packed as its tensor."""
        self._latest = _lengths(value) or self._latest
        return self._by_name.setdefault(name.removeprefix("grad__"), self._latest)


def _lengths(value: Value) -> list[int]:
    view = value.entries[0].view if value.name in _LENGTHS and value.entries else None
    if view is None or len(view.shape) != 1 or view.shape[0] > _MOST_SEQUENCES or "int" not in view.dtype:
        return []
    try:
        numbers = view.read_all().astype(np.int64)
    except UnreadableError:  # its own row says so
        return []
    return [length for length in (numbers if value.name == "seq_lens" else np.diff(numbers)).tolist() if length > 0]
