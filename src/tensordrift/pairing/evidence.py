"""What a pair of tensors can be compared on, or why it cannot be."""

from typing import NamedTuple

from tensordrift.formats.records import OVERWRITTEN, Statistics, Tensor
from tensordrift.tensors.boxes import squeezed
from tensordrift.vocabulary import HOLDS_NONE, NO_COMMON_DATA, NO_OWN_DATA, Evidence, Role, Side, Status


class Basis(NamedTuple):
    evidence: Evidence | None = None
    status: Status | None = None  # None until it is judged
    reason: str | None = None


ABSENT = Tensor("", "", Role.OUTPUT)  # stands for a side that has no tensor in a row

_NOTHING = Basis(None, Status.SKIPPED, "no data: the value is None")
_NOTHING_COMMON = Basis(None, Status.SKIPPED, NO_COMMON_DATA)
_NO_STATISTICS = Statistics(None, None, None, None)
_VALUES, _CHECKSUM = Basis(Evidence.VALUES), Basis(Evidence.CHECKSUM)
_STATISTICS, _SCALAR = Basis(Evidence.STATISTICS), Basis(Evidence.SCALAR)


def basis(target: Tensor, golden: Tensor, absence: str) -> Basis:
    """`absence` says why a side might be ABSENT."""
    if damage := target.damage or golden.damage:
        return Basis(None, Status.UNREADABLE, damage)
    if skip := target.skip or golden.skip:
        return Basis(None, Status.SKIPPED, skip)
    if target.shape is None or golden.shape is None:
        return _of_plain_values(target, golden, absence)
    if target.shape != golden.shape and squeezed(target.shape) != squeezed(golden.shape):
        return Basis(None, Status.SHAPE_MISMATCH, f"shape {list(target.shape)} against {list(golden.shape)}")
    if target.equals_output != golden.equals_output:
        return Basis(None, Status.SKIPPED, OVERWRITTEN)
    if target.view and golden.view:
        return _VALUES
    if target.checksum and golden.checksum and target.checksum.method == golden.checksum.method:
        return _CHECKSUM
    if (target.statistics or target.view) and (golden.statistics or golden.view):
        return _STATISTICS
    return _NOTHING_COMMON


def own_basis(tensor: Tensor) -> Basis:
    """Return what a tensor of a dump with no golden can be checked on."""
    found = basis(tensor, tensor._replace(view=None, checksum=None, statistics=_NO_STATISTICS), "")
    return found._replace(reason=NO_OWN_DATA) if found is _NOTHING_COMMON else found


def _of_plain_values(target: Tensor, golden: Tensor, absence: str) -> Basis:
    """One side at least holds no tensor."""
    if target.is_none:
        if golden.is_none:
            return _NOTHING
        return Basis(None, Status.ONLY_GOLDEN, absence if target is ABSENT else HOLDS_NONE[Side.TARGET])
    if golden.is_none:
        return Basis(None, Status.ONLY_TARGET, absence if golden is ABSENT else HOLDS_NONE[Side.GOLDEN])
    if target.shape == golden.shape:
        return _SCALAR
    status = Status.SKIPPED if target.role is Role.INPUT else Status.SHAPE_MISMATCH
    return Basis(None, status, "a tensor on one side, and a plain value on the other")
