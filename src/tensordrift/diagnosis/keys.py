"""Judging checkpoints. Weights carry no noise: they must be equal, or equal once rounded to the coarser dtype."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import pyarrow as pa

from tensordrift.diagnosis.faults import Fault, Judgement
from tensordrift.pairing.key_checks import CheckKind
from tensordrift.pairing.keys import KeyClass
from tensordrift.vocabulary import Status

MISSING, UNEXPECTED, SHAPE, UNEXPLAINED = "missing", "unexpected", "shape", "unexplained"

_SHOWN = 3
_NOT_COMPARED = (KeyClass.INITIALISED, KeyClass.REMOVED, KeyClass.STATE)


class _Row(NamedTuple):
    seq: int
    name: str
    op_type: str | None
    status: str | None
    reason: str | None
    dtype: str | None
    golden_dtype: str | None
    shape: list[int] | None
    golden_shape: list[int] | None
    n_masked: int
    n_diff: int | None
    n_nonfinite_diff: int
    rel_l2: float
    max_abs_err: float | None


class _Check(NamedTuple):
    seq: int
    kind: str
    detail: str
    n: int
    n_diff: int | None
    damage: str | None


class _Finding(NamedTuple):
    status: str
    reason: str | None = None
    kind: str | None = None  # of its fault


def judge_keys(tensors: pa.Table, key_checks: pa.Table | None, tolerance: float) -> Judgement:
    """The faults of values come first: a wrong name is plain to see in any report, and a wrong value is not."""
    checks = defaultdict(list)
    for check in map(_Check._make, _values(key_checks, _Check._fields) if key_checks else ()):
        checks[check.seq].append(check)
    findings, faults, damage = [], [], []
    for row in map(_Row._make, _values(tensors, _Row._fields)):
        own = checks.get(row.seq, ())
        found = [_of_key(row, own, tolerance), *_of_checks(own)]
        faults += [Fault(0, 0, row.name, row.name, f.kind, f.reason or "", seq=row.seq) for f in found if f.kind]
        damage += [f.reason or "" for f in found if f.status == Status.UNREADABLE]
        findings.append(min(found, key=_mildness) if own else found[0])
    faults.sort(key=lambda fault: fault.kind in (MISSING, UNEXPECTED))
    statuses, reasons = ([finding[at] for finding in findings] for at in (0, 1))
    problems = _problems(list(dict.fromkeys(damage)), set(statuses))
    return Judgement(pa.array(statuses, pa.string()), pa.array(reasons, pa.string()), faults, problems, [])


def _values(table: pa.Table, names: Sequence[str]) -> "zip[tuple[object, ...]]":
    return zip(*(table[name].to_pylist() for name in names), strict=True)


def _of_key(row: _Row, checks: Sequence[_Check], tolerance: float) -> _Finding:
    if row.status == Status.UNREADABLE or row.op_type in _NOT_COMPARED:
        return _Finding(row.status or "", row.reason)
    if row.op_type == KeyClass.MISSING:
        return _Finding(Status.ONLY_GOLDEN, "the target has no value for this key", MISSING)
    if row.op_type == KeyClass.UNEXPECTED:
        return _Finding(Status.ONLY_TARGET, "it feeds no key of the golden", UNEXPECTED)
    if row.shape != row.golden_shape:
        hint = ": its transpose would fit" if row.shape and row.shape[::-1] == row.golden_shape else ""
        return _Finding(Status.SHAPE_MISMATCH, f"shape {row.shape} against {row.golden_shape}{hint}", SHAPE)
    return _of_values(row, checks, tolerance)


def _of_values(row: _Row, checks: Sequence[_Check], tolerance: float) -> _Finding:
    dtypes = f"{row.dtype} against {row.golden_dtype}" if row.dtype != row.golden_dtype else None
    if row.n_diff is None:
        return _Finding(Status.OK, "the shapes agree; no values were read" + (f"; {dtypes}" if dtypes else ""))
    if not row.n_diff and row.n_masked:  # the kernel lets one kind of mask stand for another
        return _Finding(Status.OK, f"equal, but for {row.n_masked:,} elements where both hold a mask")
    if not row.n_diff:
        return _Finding(Status.IDENTICAL, dtypes)
    elements = f"of {math.prod(row.shape or ()):,} elements"
    if row.n_nonfinite_diff:  # also a value that overflowed when it was rounded
        return _Finding(Status.FAULT, f"{row.n_nonfinite_diff:,} {elements} are NaN or Inf on one side", "nonfinite")
    rounded = [
        (check.n_diff, check.detail) for check in checks if check.kind == CheckKind.ROUNDING and not check.damage
    ]
    left, rounding = min(rounded, default=(row.n_diff, None))
    if not left:
        return _Finding(Status.OK, f"equal after {rounding}")
    if tolerance and row.rel_l2 <= tolerance:
        return _Finding(Status.OK, f"within the tolerance: rel_l2 is {row.rel_l2:.3g}")
    after = f" after {rounding}" if rounding else ""
    detail = f"{left:,} {elements} differ{after}; the largest error is {row.max_abs_err:.3g}, rel_l2 {row.rel_l2:.3g}"
    return _Finding(Status.FAULT, detail, UNEXPLAINED)


def _of_checks(checks: Sequence[_Check]) -> Iterator[_Finding]:
    if differing := [check for check in checks if check.kind == CheckKind.REPLICA and check.n_diff]:
        first, others = differing[0], f", and so do {len(differing) - 1:,} more" if differing[1:] else ""
        detail = f"{first.detail} differs from the primary copy in {first.n_diff:,} of {first.n:,} elements{others}"
        yield _Finding(Status.FAULT, detail, CheckKind.REPLICA)
    yield from (_Finding(Status.UNREADABLE, check.damage) for check in checks if check.damage)


def _mildness(finding: _Finding) -> int:
    return 0 if finding.kind else 1 if finding.status == Status.UNREADABLE else 2


def _problems(damage: Sequence[str], statuses: set[str | None]) -> list[str]:
    more = [f"{len(damage) - _SHOWN:,} more causes are in tensors.reason."] if len(damage) > _SHOWN else []
    nothing = ["Nothing was compared: every key is removed or initialised."] if statuses == {Status.SKIPPED} else []
    return [f"Unreadable: {cause}" for cause in damage[:_SHOWN]] + more + nothing
