"""What a pair of tensors can be compared on, or why it cannot be."""

from typing import NamedTuple

from tensordrift.formats.records import Tensor
from tensordrift.tensors.boxes import squeezed
from tensordrift.vocabulary import Evidence, Role, Status


class Basis(NamedTuple):
    evidence: Evidence | None = None
    status: Status | None = None  # None until it is judged
    reason: str | None = None


_NOTHING = Basis(None, Status.SKIPPED, "no data: the value is None")
_VALUES, _CHECKSUM = Basis(Evidence.VALUES), Basis(Evidence.CHECKSUM)
_STATISTICS, _SCALAR = Basis(Evidence.STATISTICS), Basis(Evidence.SCALAR)


def basis(target: Tensor | None, golden: Tensor | None, absence: str) -> Basis:
    """`absence` says why a side might have no tensor here."""
    present = [tensor for tensor in (target, golden) if tensor is not None]
    for tensor in present:
        if tensor.damage:
            return Basis(None, Status.UNREADABLE, tensor.damage)
    for tensor in present:
        if tensor.skip:
            return Basis(None, Status.SKIPPED, tensor.skip)
    if target is None or target.is_none:
        if golden is None or golden.is_none:
            return _NOTHING
        return Basis(None, Status.ONLY_GOLDEN, "the target holds None here" if target else absence)
    if golden is None or golden.is_none:
        return Basis(None, Status.ONLY_TARGET, "the golden holds None here" if golden else absence)
    return _of_partners(target, golden)


def _of_partners(target: Tensor, golden: Tensor) -> Basis:
    if target.shape is None or golden.shape is None:
        if target.shape == golden.shape:
            return _SCALAR
        status = Status.SKIPPED if target.role is Role.INPUT else Status.SHAPE_MISMATCH
        return Basis(None, status, "a tensor on one side, and a plain value on the other")
    if target.shape != golden.shape and squeezed(target.shape) != squeezed(golden.shape):
        return Basis(None, Status.SHAPE_MISMATCH, f"shape {list(target.shape)} against {list(golden.shape)}")
    if target.view and golden.view:
        return _VALUES
    if target.checksum and golden.checksum and target.checksum.method == golden.checksum.method:
        return _CHECKSUM
    if (target.statistics or target.view) and (golden.statistics or golden.view):
        return _STATISTICS
    return Basis(None, Status.SKIPPED, "the two dumps have no values, statistics or checksums of it in common")
