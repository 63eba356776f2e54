"""Why a run that shows no fault still cannot pass."""

from collections import defaultdict

import pyarrow as pa
import pyarrow.compute as pc

from tensordrift import patterns
from tensordrift.columns import among
from tensordrift.pairing.narrowing import UNREAD
from tensordrift.pairing.parts import number_ranges
from tensordrift.settings import Rules
from tensordrift.vocabulary import JUDGED, Evidence, Role, Status

_SHOWN = 3


def problems(tensors: pa.Table, rules: Rules) -> list[str]:
    """A sentence for each way in which the comparison falls short. `tensors` has been judged."""
    names = ["step", "rank", "op", "op_type", "parent", "role", "status", "evidence", "reason", "check_kind"]
    rows = tensors.select(names)
    found = [*_unreadable(rows), *_missing_parts(rows)]
    return found or _too_little(_counted(rows, rules), rules.max_unpaired)


def _counted(rows: pa.Table, rules: Rules) -> pa.Table:
    """Less the checks, and the APIs of a fused attention against a plain one: their module is compared as a whole."""
    if rows["check_kind"].null_count < len(rows):
        rows = rows.filter(pc.is_null(rows["check_kind"]))
    alone = among(rows["status"], Status.ONLY_TARGET, Status.ONLY_GOLDEN)
    parents = rows["parent"].filter(alone).drop_null().unique().to_pylist()
    attending = [name for name in parents if patterns.matches_any(rules.ops.attending, name)]
    if not attending:
        return rows
    compared = set(_with_status(rows, *JUDGED)["op"].unique().to_pylist())
    inside = among(rows["parent"], *(name for name in attending if name in compared))
    is_api = pc.fill_null(pc.match_substring(rows["op_type"], "."), False)
    return rows.filter(pc.invert(pc.and_(pc.and_(alone, inside), is_api)))


def _unreadable(rows: pa.Table) -> list[str]:
    reasons = _with_status(rows, Status.UNREADABLE)["reason"].unique().to_pylist()
    more = [f"{len(reasons) - _SHOWN:,} more files cannot be read."] if len(reasons) > _SHOWN else []
    return [f"Unreadable: {reason}" for reason in reasons[:_SHOWN]] + more


def _missing_parts(rows: pa.Table) -> list[str]:
    """Steps and ranks of which one side has no row at all."""
    found = []
    for side, status in (("target", Status.ONLY_GOLDEN), ("golden", Status.ONLY_TARGET)):
        lonely = _with_status(rows, status)
        absent = lonely.filter(pc.starts_with(lonely["reason"], f"the {side} has no step"))
        ranks = defaultdict(set)
        for step, rank in set(zip(absent["step"].to_pylist(), absent["rank"].to_pylist(), strict=True)):
            ranks[step].add(rank)
        steps = defaultdict(list)
        for step in sorted(ranks):
            steps[f"rank {number_ranges(ranks[step])} of " if None not in ranks[step] else ""].append(step)
        found += [
            f"The {side} is missing {listed}step {number_ranges(numbers)}. "
            "Dump it, or choose others with --step and --rank."
            for listed, numbers in list(steps.items())[:_SHOWN]
        ]
    return found


def _too_little(rows: pa.Table, max_unpaired: float) -> list[str]:
    rows = rows.select(["role", "status", "evidence", "reason"])
    compared = _with_status(rows, *JUDGED, Status.SHAPE_MISMATCH)
    if len(compared) == len(compared.filter(among(compared["evidence"], Evidence.SCALAR))):
        if pc.any(among(rows["reason"], UNREAD)).as_py():  # as the user asked, and was told
            return []
        return ["Nothing was compared: the two sides have no tensor in common. Check the paths, or give a --mapping."]
    outputs = rows.filter(among(rows["role"], Role.OUTPUT, Role.GRADIENT))
    paired = len(_with_status(outputs, *JUDGED, Status.SHAPE_MISMATCH))
    found = []
    for side, status in (("target", Status.ONLY_TARGET), ("golden", Status.ONLY_GOLDEN)):
        alone = len(_with_status(outputs, status))
        if alone > max_unpaired * (alone + paired):
            found.append(
                f"Too little was paired: {alone:,} of the {side}'s {alone + paired:,} outputs have no partner "
                f"(rules.max_unpaired is {max_unpaired:g}). Give a --mapping."
            )
    return found


def _with_status(rows: pa.Table, *statuses: Status) -> pa.Table:
    return rows.filter(among(rows["status"], *statuses))
