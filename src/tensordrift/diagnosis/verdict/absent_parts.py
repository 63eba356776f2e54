"""Steps and ranks that one side lacks, or both."""

from collections import defaultdict
from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc

from tensordrift.diagnosis.arrays import Flags, changes
from tensordrift.diagnosis.faults import Remarks
from tensordrift.diagnosis.rows import Rows
from tensordrift.diagnosis.table import Table
from tensordrift.diagnosis.whole import Whole
from tensordrift.pairing.parts import number_ranges
from tensordrift.vocabulary import Side, Status

_SHOWN = 3


class _Ranks(NamedTuple):
    places: list[tuple[int, int]]  # steps and ranks
    highest: int  # of the ranks in communication groups
    are_devices: bool


def is_missing(rows: Table, side: Side) -> Flags:
    """Return the rows of the rank-steps in which a side has no tensor at all."""
    held = rows.has("golden_name") if side is Side.GOLDEN else rows.has("dtype") | ~rows.has("golden_name")
    rank_steps = np.cumsum(changes(rows["step"], rows.codes("rank")[0], rows.codes("model")[0]))
    missing: Flags = (np.bincount(rank_steps, held) == 0)[rank_steps]
    return missing


def of_one_side(rows: Rows) -> list[str]:
    """Return a problem for the steps and ranks of which one side has no row at all."""
    found = []
    for side, status in ((Side.TARGET, Status.ONLY_GOLDEN), (Side.GOLDEN, Status.ONLY_TARGET)):
        absent = np.flatnonzero(rows.among("status", status) & is_missing(rows, side))
        ranks = defaultdict(set)
        for step, rank in zip(rows.take("step", absent), rows.take("rank", absent), strict=True):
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


def of_both_sides(rows: Rows, whole: Whole) -> Remarks:
    """Return a problem if ranks seem lost from every dump, and a note if only some seem to have been dumped."""
    starts = np.flatnonzero(changes(rows["step"], rows.codes("rank")[0]) & rows.has("rank"))
    places = list(zip(rows.take("step", starts), rows.take("rank", starts), strict=True))
    highest = pc.max(rows.flattened("group_ranks")[1]).as_py() or 0
    return whole.agreed("the ranks", _of_ranks, _Ranks(places, highest, bool(rows.has("rank_is_device").any())))


def _of_ranks(slices: list[_Ranks]) -> Remarks:
    by_step = defaultdict(set)
    for step, rank in sorted(place for each in slices for place in each.places):
        by_step[step].add(rank)
    if not (held := set[int]().union(*by_step.values())):
        return Remarks([], [])
    for step, ranks in by_step.items():
        if ranks != held:
            lost = f"No dump has rank {number_ranges(held - ranks)} of step {step}, though other steps have it."
            return Remarks([f"{lost} Copy it in, or choose others with --step and --rank."], [])
    # A run may begin at any device. A communication group tells of ranks beyond the last.
    first = min(held) if any(each.are_devices for each in slices) else 0
    count = max(*held, *(each.highest for each in slices)) + 1 - first
    if len(held) in (1, count):
        return Remarks([], [])
    if _is_a_sample(held, count):
        return Remarks([], [f"Only rank {number_ranges(held)} was dumped, of a run that had more."])
    absent = number_ranges({*range(first, first + count)} - held)
    chosen = " ".join(map(str, sorted(held))) if len(held) <= 8 else "and their numbers"
    lost = f"No dump has rank {absent}, though rank {number_ranges(held)} is there."
    return Remarks([f"{lost} Copy in every host's dump. If only these were dumped, give --rank {chosen}."], [])


def _is_a_sample(held: Collection[int], count: int) -> bool:
    """Return whether the ranks look chosen: under half of all, evenly spaced, or one of several hosts of one size."""
    steps, size = set(np.diff(sorted(held)).tolist()), len(held)
    if steps == {1} and min(held) % size == count % size == 0:
        return True
    return 2 * size < count or (size > 2 and len(steps) == 1 and steps != {1})
