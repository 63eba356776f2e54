"""What is measured of a key besides target against golden: its replicas, and its values after rounding."""

from collections.abc import Iterator
from enum import StrEnum
from functools import cache

from tensordrift.formats.checkpoints.keys import Key
from tensordrift.formats.records import CrossCheck, Tensor
from tensordrift.pairing.traces import TensorPair
from tensordrift.tensors import dtypes
from tensordrift.tensors.casts import cast, reinterpret
from tensordrift.tensors.views import View
from tensordrift.vocabulary import Role, Side


class CheckKind(StrEnum):
    ROUNDING = "rounding"
    REPLICA = "replica"


def rounding_checks(name: str, target: View, golden: View) -> Iterator[TensorPair]:
    """Yield the finer side rounded to the other's dtype. Of float16 and bfloat16, both are tried."""
    for side, own, other in ((Side.TARGET, target, golden), (Side.GOLDEN, golden, target)):
        if _is_rounding(own.dtype, other.dtype):
            check = CrossCheck(CheckKind.ROUNDING, f"rounding the {side} to {other.dtype}")
            yield _tensor(name, cast(own, other.dtype), check), _tensor(name, other, check)


def replica_checks(name: str, side: Side, key: Key) -> Iterator[TensorPair]:
    """Yield each replica with its primary, which it must equal bit for bit."""
    for replica in key.replicas:
        check = CrossCheck(CheckKind.REPLICA, f"the {side}'s {replica.place}")
        copy = _tensor(name, _bits(replica.copy or replica.primary), check)._replace(damage=replica.damage)
        yield copy, _tensor(name, _bits(replica.primary), check)


@cache
def _is_rounding(dtype: str, to: str) -> bool:
    """Return whether a cast between two float dtypes can change a value. No other cast counts as rounding."""
    if not (dtypes.round_off(dtype) and dtypes.round_off(to)) or ("complex" in dtype) != ("complex" in to):
        return False
    return dtypes.round_off(dtype) < dtypes.round_off(to) or dtypes.lowest(dtype) < dtypes.lowest(to)


def _bits(view: View) -> View:
    width = dtypes.itemsize(view.dtype)
    return reinterpret(view, f"uint{8 * width}") if width <= 8 else view


def _tensor(name: str, view: View, check: CrossCheck) -> Tensor:
    return Tensor(name, "", Role.PARAMETER, view.dtype, view.shape, view, check=check)
