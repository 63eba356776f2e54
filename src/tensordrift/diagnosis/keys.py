"""Judging checkpoints. Weights carry no noise: they must be equal, or equal once rounded to the coarser dtype."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from tensordrift.columns import among, flags, numbers, text
from tensordrift.diagnosis.faults import Fault, Judgement
from tensordrift.diagnosis.quantised_keys import SEARCHED, UNRELATED, WHOLE, OnGrid, held_to_grid
from tensordrift.diagnosis.wide_keys import NARROWED, is_narrower, wide_dtypes
from tensordrift.pairing.key_checks import CheckKind
from tensordrift.pairing.keys import KeyClass
from tensordrift.settings import CheckpointRules, Settings
from tensordrift.tensors.dtypes import is_quantised
from tensordrift.vocabulary import Check, Evidence, Kind, Status

_SHOWN = 3
_CHECKS: dict[str | None, Check] = {
    Kind.SHAPE: Check.SHAPE,
    Kind.NONFINITE: Check.NONFINITE,
    Kind.UNEXPLAINED: Check.EXACT,
    Kind.PRECISION: Check.EXACT,
    Kind.REPLICA_DRIFT: Check.REPLICA,
}
_NOT_COMPARED = (KeyClass.INITIALISED, KeyClass.REMOVED, KeyClass.STATE, KeyClass.PART)


class _Row(NamedTuple):
    seq: int
    rank: int | None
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
    grid: str | None
    grid_declared: bool | None
    grid_rel_l2: float
    grid_ratio: float
    grid_cause: str | None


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
    allowance: str | None = None
    check: Check | None = None  # that it failed, where its kind does not tell


_IDENTICAL = _Finding(Status.IDENTICAL)
_SHAPES_AGREE = _Finding(Status.OK, "the shapes agree; no values were read")
_UNJUDGED = _Finding(Status.SKIPPED, "its type is quantised, and how much error that explains is not known")


def judge_keys(tensors: pa.Table, key_checks: pa.Table | None, settings: Settings) -> Judgement:
    """Return the faults, and a status for each key. Wrong values come first, as wrong names are plain to see."""
    checks = defaultdict(list)
    for check in map(_Check._make, _values(key_checks, _Check._fields) if key_checks else ()):
        checks[check.seq].append(check)
    sound = _plainly_sound(tensors)
    sound[np.isin(numbers(tensors["seq"]), list(checks))] = False
    findings = [_IDENTICAL if read else _SHAPES_AGREE for read in flags(pc.is_valid(tensors["n_diff"])).tolist()]
    faults, damage, wide, rules = [], [], wide_dtypes(tensors), settings.checkpoint
    others = np.flatnonzero(~sound)
    for at, values in zip(
        others.tolist(), _values(tensors.select(_Row._fields).take(others), _Row._fields), strict=True
    ):
        row = _Row._make(values)
        own = checks.get(row.seq, ())
        found = [_unless_narrowed(_of_key(row, own, settings), row, wide, rules), *_of_checks(own)]
        faults += [Fault(0, row.rank, row.name, row.name, f.kind, f.reason or "", seq=row.seq) for f in found if f.kind]
        damage += [f.reason or "" for f in found if f.status == Status.UNREADABLE]
        findings[at] = min(found, key=_mildness)
    faults.sort(key=lambda fault: fault.kind in (Kind.MISSING, Kind.UNEXPECTED))
    statuses, reasons = ([finding[at] for finding in findings] for at in (0, 1))
    problems = _problems(list(dict.fromkeys(damage)), set(statuses), findings.count(_UNJUDGED))
    texts = {"status": statuses, "reason": reasons, "failed_check": [f.check or _CHECKS.get(f.kind) for f in findings]}
    texts["allowance"] = [each.allowance for each in findings]
    columns = {name: pa.array(words, pa.string()) for name, words in texts.items()}
    limits = np.fmax(WHOLE * numbers(tensors["grid_rel_l2"]), rules.tolerance)
    columns["limit_rel_l2"] = pc.if_else(pa.array(limits > 0), pa.array(limits), pa.scalar(None, pa.float64()))
    return Judgement(columns, faults, problems, list(_notes([each.allowance for each in findings])))


def _plainly_sound(tensors: pa.Table) -> NDArray[np.bool_]:
    """Return the keys of one dtype and shape that are equal, or were not to be read. They need no closer look."""
    shapes = [
        pc.binary_join(tensors[name].cast(pa.list_(pa.string())), text(",")) for name in ("shape", "golden_shape")
    ]
    alike = flags(pc.equal(*shapes)) & flags(pc.equal(tensors["dtype"], tensors["golden_dtype"]))
    equal = numbers(tensors["n_diff"]) + numbers(tensors["n_masked"]) == 0
    sound: NDArray[np.bool_] = alike & (equal | flags(among(tensors["evidence"], Evidence.SHAPE)))
    return sound


def _values(table: pa.Table, names: Sequence[str]) -> "zip[tuple[object, ...]]":
    return zip(*(table[name].to_pylist() for name in names), strict=True)


def _of_key(row: _Row, checks: Sequence[_Check], settings: Settings) -> _Finding:
    if row.status == Status.UNREADABLE or row.op_type in _NOT_COMPARED:
        return _Finding(row.status or "", row.reason)
    if row.op_type == KeyClass.MISSING:
        return _Finding(Status.ONLY_GOLDEN, "the target has no value for this key", Kind.MISSING)
    if row.op_type == KeyClass.UNEXPECTED:
        return _Finding(Status.ONLY_TARGET, "it feeds no key of the golden", Kind.UNEXPECTED)
    if row.shape != row.golden_shape:
        hint = ": its transpose would fit" if row.shape and row.shape[::-1] == row.golden_shape else ""
        return _Finding(Status.SHAPE_MISMATCH, f"shape {row.shape} against {row.golden_shape}{hint}", Kind.SHAPE)
    return _of_values(row, checks, settings)


def _of_values(row: _Row, checks: Sequence[_Check], settings: Settings) -> _Finding:
    dtypes = f"{row.dtype} against {row.golden_dtype}" if row.dtype != row.golden_dtype else None
    if row.n_diff is None:
        return _Finding(Status.OK, f"{_SHAPES_AGREE.reason}; {dtypes}") if dtypes else _SHAPES_AGREE
    if not row.n_diff and row.n_masked:  # the kernel lets one kind of mask stand for another
        return _Finding(Status.OK, f"equal, but for {row.n_masked:,} elements where both hold a mask")
    if not row.n_diff:
        return _Finding(Status.IDENTICAL, dtypes)
    elements = f"of {math.prod(row.shape or ()):,} elements"
    if row.n_nonfinite_diff:  # also a value that overflowed when it was rounded
        return _Finding(Status.FAULT, f"{row.n_nonfinite_diff:,} {elements} are NaN or Inf on one side", Kind.NONFINITE)
    rounded = [
        (check.n_diff, check.detail) for check in checks if check.kind == CheckKind.ROUNDING and not check.damage
    ]
    left, rounding = min(rounded, default=(row.n_diff, None))
    if not left:
        return _Finding(Status.OK, f"equal after {rounding}")
    if (tolerance := settings.checkpoint.tolerance) and row.rel_l2 <= tolerance:
        return _Finding(Status.OK, f"within the tolerance: rel_l2 is {row.rel_l2:.3g}")
    if found := _of_quantised(row, settings):
        return found
    after = f" after {rounding}" if rounding else ""
    detail = f"{left:,} {elements} differ{after}; the largest error is {row.max_abs_err:.3g}, rel_l2 {row.rel_l2:.3g}"
    turned = is_quantised(row.golden_dtype) and not is_quantised(row.dtype)
    return _Finding(Status.FAULT, detail + "; give the quantised side as the target" * turned, Kind.UNEXPLAINED)


def _of_quantised(row: _Row, settings: Settings) -> _Finding | None:
    """Return what a differing key's grid says. Codes of the golden's own type, and a plain cast, must be exact."""
    is_coded = is_quantised(row.dtype)
    if (is_coded and row.dtype == row.golden_dtype) or (row.grid and row.grid.split()[0] == row.dtype):
        return None
    if not row.grid or (is_coded and not row.grid_declared):  # a code book may look like a grid
        return _UNJUDGED if is_coded and not settings.checkpoint.tolerance and row.rel_l2 < UNRELATED else None
    held = held_to_grid(OnGrid._make(getattr(row, name) for name in OnGrid._fields), settings.rules.grids)
    if held.is_sound:
        return _Finding(Status.OK, held.words, allowance=held.allowance)
    return _Finding(Status.FAULT, held.words, Kind.UNEXPLAINED, check=Check.GRID)


def _unless_narrowed(found: _Finding, row: _Row, wide: set[str], rules: CheckpointRules) -> _Finding:
    """Return the finding, or that of a key which passes only as it lost digits that the golden keeps on purpose."""
    if found.status != Status.OK or row.golden_dtype not in wide or not is_narrower(row.dtype, row.golden_dtype):
        return found
    reason = f"narrowed to {row.dtype}, though the golden keeps it in {row.golden_dtype}, wider than most of its keys"
    if rules.allow_narrowing:
        return _Finding(Status.OK, reason, allowance=NARROWED)
    return _Finding(Status.FAULT, reason, Kind.PRECISION)


def _notes(allowances: list[str | None]) -> Iterator[str]:
    if count := allowances.count(NARROWED):
        yield (
            f"The target narrows {count:,} of the keys that the golden keeps wider than the rest. "
            "That can harm the model. `checkpoint: {allow_narrowing: false}` in --config makes it a fault."
        )
    if count := allowances.count(SEARCHED):
        yield (
            f"Code books or an importance matrix made {count:,} of the keys, which were judged only as a whole. "
            "A few wrong blocks could hide in them."
        )


def _of_checks(checks: Sequence[_Check]) -> Iterator[_Finding]:
    if differing := [check for check in checks if check.kind == CheckKind.REPLICA and check.n_diff]:
        first, others = differing[0], f", and so do {len(differing) - 1:,} more" if differing[1:] else ""
        detail = f"{first.detail} differs from the primary copy in {first.n_diff:,} of {first.n:,} elements{others}"
        yield _Finding(Status.FAULT, detail, Kind.REPLICA_DRIFT)
    yield from (_Finding(Status.UNREADABLE, check.damage) for check in checks if check.damage)


def _mildness(finding: _Finding) -> int:
    return 0 if finding.kind else 1 if finding.status == Status.UNREADABLE else 2


def _problems(damage: Sequence[str], statuses: set[str | None], unjudged: int) -> list[str]:
    more = [f"{len(damage) - _SHOWN:,} more causes are in tensors.reason."] if len(damage) > _SHOWN else []
    nothing = ["Nothing was compared: every key is removed or initialised."] if statuses == {Status.SKIPPED} else []
    if unjudged:
        nothing = [f"{unjudged:,} keys have a type with no known grid. Give checkpoint.tolerance in --config."]
    return [f"Unreadable: {cause}" for cause in damage[:_SHOWN]] + more + nothing
