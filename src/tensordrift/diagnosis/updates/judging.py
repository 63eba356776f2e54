"""Adding the faults of updates to the judgement of the forward and backward passes."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tensordrift.columns import among, flags, text
from tensordrift.diagnosis.arrays import Flags, changes
from tensordrift.diagnosis.faults import Fault, Judgement
from tensordrift.diagnosis.rows import Row, Rows
from tensordrift.diagnosis.table import Table
from tensordrift.diagnosis.updates import reductions, rounded
from tensordrift.diagnosis.updates.findings import CHECKS, Finding, Updates
from tensordrift.diagnosis.updates.unmoved import unmoved
from tensordrift.diagnosis.updates.zeroing import INHERITED
from tensordrift.diagnosis.verdict import completeness
from tensordrift.diagnosis.verdict.wording import failed_check
from tensordrift.diagnosis.whole import Whole
from tensordrift.settings import Rules
from tensordrift.vocabulary import JUDGED, Check, Phase, Role, Status

_JUDGED_COLUMNS = ("status", "reason", "limit_rel_l2", "failed_check", "allowance", "local_ratio")
_BORN = "error is born here: the view `faults` gives the evidence"
_MOST_DESCRIBED = 200  # rows; the others of their check join the largest family


def with_updates(
    tensors: pa.Table, rules: Rules, whole: Whole, judge_passes: Callable[[pa.Table, float], Judgement]
) -> Judgement:
    """Return the judgement of all rows.

    `judge_passes` is given those of the forward and backward passes, and the round-off of any 16-bit reduction.
    """
    tensors = rounded.settled(tensors)
    table = Table(tensors)
    is_recorded, is_still = table.among("phase", Phase.UPDATE), unmoved(tensors)
    if not (is_recorded.any() or is_still.any() or table.has("update_err").any()):
        return judge_passes(tensors, 0)
    chosen = is_recorded | is_still | table.has("update_err") | table.among("role", Role.GRADIENT)
    rows = Rows(tensors.filter(chosen))
    updates = Updates(rows, rules, _comes_first(table, is_recorded)[chosen], is_still[chosen])
    reduced = whole.agreed("the reductions' round-off", max, updates.reductions.round_off)
    passes = judge_passes(tensors.filter(~is_recorded) if is_recorded.any() else tensors, reduced)
    if not whole.has_answers:
        return passes

    first_fault = min((fault.step for fault in passes.faults), default=np.inf)
    born, since = _born(updates, whole.agreed("the first step with a fault", min, first_fault), whole)
    columns = _columns(tensors, passes.columns, is_recorded, chosen, rows, updates, born)
    faults = list(_faults(rows, updates, born))
    if has_fault := since < np.inf:  # what follows a wrong update is its effect, unless it is an op's own error
        follows = (
            flags(among(columns["status"], Status.FAULT)) & (table["step"] > since) & ~_spread(chosen, born, False)
        )
        follows &= ~flags(among(columns["failed_check"], Check.LOCAL_ERROR))
        columns |= _set(columns, follows, status=Status.INHERITED, reason=INHERITED, failed_check=None)
        is_own = f"check: {Check.LOCAL_ERROR}"
        before = [fault for fault in passes.faults if fault.step < since]
        after = [each for each in passes.faults if each.step > since and (each.check_detail or "").startswith(is_own)]
        passes = replace(passes, faults=[*before, *faults, *after])
    notes = [note for note in passes.notes if not note.startswith("The override") or note in updates.fixed.notes]
    notes += updates.notes()
    return Judgement(columns, passes.faults, [*passes.problems, *_problems(rows, updates, rules, has_fault)], notes)


def _comes_first(table: Table, is_recorded: Flags) -> Flags:
    """Return the rows of updates that no pass precedes in their rank-step, as when `step()` is called before them."""
    starts = changes(table["step"], *(table.codes(name)[0] for name in ("rank", "model")))
    passes = np.cumsum(~is_recorded)
    first: Flags = passes == (passes - ~is_recorded)[starts][np.cumsum(starts) - 1]
    return first


def _born(updates: Updates, first_fault: float, whole: Whole) -> tuple[Flags, float]:
    """Return the rows where error is born, and when: the first wrong update, if no fault precedes it; own errors."""
    failed, time = updates.failed, updates.time
    is_own = np.isin(failed, [CHECKS.index(check) for check in (Check.SETTINGS, Check.LOCAL_ERROR, Check.OVERRIDE)])
    suspects = is_own | ((failed >= 0) & (time < first_fault))
    since = whole.agreed("the first wrong update", min, float(time[suspects].min(initial=np.inf)))
    suspects &= time == since
    if whole.any("a wrong update that was recorded", (suspects & updates.is_recorded).any()):
        suspects &= updates.is_recorded
    worst = whole.agreed("the worst final gradient", max, float(updates.excess[suspects].max(initial=0)))
    # A weight answers once, for its earliest cause.
    born = np.zeros(len(failed), bool)
    for code in range(len(CHECKS)):
        born |= suspects & (failed == code) & ~updates.of_same_weights(born)
    born &= ~updates.is_slightly_scaled(worst)
    is_effect = failed == CHECKS.index(Check.UPDATE)
    has_cause = whole.any("a wrong final gradient", (born & (failed == CHECKS.index(Check.FINAL_GRADIENT))).any())
    return born & ~is_effect if has_cause else born, since


def _faults(rows: Rows, updates: Updates, born: Flags) -> Iterator[Fault]:
    """Yield a fault for each cause. Rows whose cause is unknown join the commonest one."""
    if not born.any():
        return
    stepped = (updates.time == updates.time[born][0]) & (updates.is_recorded | updates.is_measured | born)
    for code in np.unique(updates.failed[born]).tolist():
        where = np.flatnonzero(born & (updates.failed == code))
        described = where[np.argsort(-rows.size[where], kind="stable")[:_MOST_DESCRIBED]]
        families: dict[object, list[tuple[int, Row, Finding]]] = defaultdict(list)
        for at, row in zip(described.tolist(), rows.only(described).arrow.to_pylist(), strict=True):
            finding = updates.finding(at, row)
            families[finding.family].append((at, row, finding))
        known = sorted((each for key, each in families.items() if key is not None), key=len, reverse=True)
        # A cause that fits a few weights may fit by chance.
        if not known or len(families.get(None, ())) > 2 * len(known[0]):
            known = [families[None]]
        elif CHECKS[code] is not Check.SETTINGS:
            known = known[:1]
        members = [np.array([at for at, _, _ in family]) for family in known]
        members[0] = np.setdiff1d(where, np.concatenate([where[:0], *members[1:]]))
        for ((_, row, finding), *_), own in zip(known, members, strict=True):
            fault = _fault(row, finding, CHECKS[code], updates.weights_in(own), updates.weights_in(stepped))
            family = f"{CHECKS[code]} {finding.family if CHECKS[code] is Check.SETTINGS else ''}"
            yield replace(fault, when=(float(updates.time[born][0]), code), family=family)


def _fault(row: Row, finding: Finding, check: Check, count: int, of: int) -> Fault:
    detail = f"{finding.cause}: {finding.detail}" if finding.cause else finding.detail
    detail += f"; {count:,} of the {of:,} weights are off alike" * (count > 1)
    op = row["op"] if row["phase"] == Phase.UPDATE else None  # the forward pass only shows it
    rank = row["check_rank"] if row["check_kind"] else row["rank"]
    place = {"model": row["model"], "seq": row["seq"]}
    return Fault(
        row["step"], rank, op, row["name"], finding.kind, detail, **place, check_detail=failed_check(check, None, None)
    )


def _problems(rows: Rows, updates: Updates, rules: Rules, has_fault: bool) -> Iterator[str]:
    recorded = Rows(rows.arrow.filter(updates.is_recorded))
    yield from completeness.unreadable(recorded)
    results = recorded.is_output & ~recorded.is_cross_check
    lone = results & recorded.among("status", Status.ONLY_TARGET, Status.ONLY_GOLDEN, Status.SHAPE_MISMATCH)
    count, total = np.count_nonzero(lone), np.count_nonzero(lone | (results & recorded.compared))
    if not has_fault and count > rules.max_unpaired * total:
        yield (
            f"{count:,} of {total:,} final gradients and updates have no partner of their shape, such as "
            f"{recorded.take('name', np.flatnonzero(lone)[:1])[0]}. Pair them or `ignore` them in a --mapping."
        )


def _columns(
    tensors: pa.Table,
    judged: Mapping[str, pa.Array],
    is_recorded: Flags,
    chosen: Flags,
    rows: Rows,
    updates: Updates,
    born: Flags,
) -> dict[str, pa.Array]:
    """Return the judged columns of all rows."""
    at = pa.array(np.cumsum(~is_recorded) - 1, mask=is_recorded)
    columns = {
        name: judged[name].take(at) if judged else pa.nulls(len(at), tensors[name].type) for name in _JUDGED_COLUMNS
    }
    is_open = rows.compared | (rows.among("status", *JUDGED) & ~rows.has("evidence"))
    for name in "status", "reason":  # facts about the dumps stay
        columns[name] = pc.if_else(is_recorded & ~_spread(chosen, rows.compared, False), tensors[name], columns[name])

    def mark(where: Flags, **words: str | None) -> None:
        columns.update(_set(columns, _spread(chosen, where, False), **words))

    recorded, compared = updates.is_recorded, updates.is_recorded & rows.compared
    mark(recorded & (is_open | rows.among("status", Status.SHAPE_MISMATCH)), status=Status.SKIPPED)
    mark(compared, status=Status.OK)
    mark(compared & updates.errors.identical, status=Status.IDENTICAL)
    mark((updates.failed >= 0) & rows.compared, status=Status.INHERITED, reason=INHERITED, failed_check=None)
    for code in np.unique(updates.failed[born]).tolist():
        mark(born & (updates.failed == code), status=Status.FAULT, failed_check=CHECKS[code], allowance=None)
    mark(born & rows.compared, reason=_BORN)
    mark(updates.is_allowed, allowance=reductions.NAME)
    has_limit = updates.is_final_gradient & np.isfinite(updates.limit)
    for name, values in ("limit_rel_l2", np.where(has_limit, updates.limit, np.nan)), ("local_ratio", updates.ratio):
        spread = _spread(chosen, values.astype(float), np.nan)
        columns[name] = pc.coalesce(pa.array(spread, mask=np.isnan(spread)), columns[name])
    return columns


def _spread(chosen: Flags, values: np.ndarray, absent: object) -> np.ndarray:
    """Return an item for every row of the table, from an item for each chosen one."""
    found = np.full(len(chosen), absent, values.dtype)
    found[chosen] = values
    return found


def _set(columns: Mapping[str, pa.Array], where: Flags, **words: str | None) -> dict[str, pa.Array]:
    return {name: pc.if_else(where, text(word), columns[name]) for name, word in words.items()}
