"""A large stored run in slices of ranks, to be judged again."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from itertools import groupby, pairwise
from operator import itemgetter
from pathlib import Path

import numpy as np
import pyarrow as pa

from tensordrift.columns import numbers
from tensordrift.diagnosis.arrays import changes
from tensordrift.pipeline.stages.rows import coded
from tensordrift.pipeline.stages.slices import RankSlice, slice_numbers
from tensordrift.runtime.plans import Plan
from tensordrift.store import parquet, sql

_PLACES = "SELECT step, rank, count(*) AS rows FROM tensors GROUP BY ALL ORDER BY ALL"


def stored_slices(store: Path, run_id: str, folder: Path) -> list[RankSlice]:
    """Return the run's slices, with their rows saved in `folder`; or none, if it is judged at once."""
    places, sizes = sql.records(store, _PLACES, (), [run_id]), Counter[int]()
    for place in places:
        sizes[place["rank"]] += place["rows"]
    if None in sizes or not (number_of := slice_numbers(sizes)):
        return []
    plans = defaultdict(list)
    for at, place in enumerate(places):
        plans[number_of[place["rank"]]].append(Plan(folder, at, (place["step"], place["rank"], None)))
    cut = [RankSlice(folder / f"slice-{number}", tuple(own)) for number, own in sorted(plans.items())]
    last = -1, 0
    for (step, number), parts in groupby(_by_place(store, run_id, number_of), itemgetter(0)):
        if (step, number) < last:  # not in the order that a comparison writes
            return []
        last = step, number
        rows = pa.concat_tables(part for _, part in parts)
        cut[number].save_step("rows", step, pa.table(coded(dict(zip(rows.column_names, rows.columns, strict=True)))))
    return cut


def _by_place(store: Path, run_id: str, number_of: Mapping[int, int]) -> Iterator[tuple[tuple[int, int], pa.Table]]:
    """Yield the rows in parts, each with its step and its slice."""
    for piece in parquet.pieces(store, run_id, "tensors"):
        steps, ranks = numbers(piece["step"]), numbers(piece["rank"])
        for start, stop in pairwise([*np.flatnonzero(changes(steps, ranks)).tolist(), len(piece)]):
            yield (int(steps[start]), number_of[int(ranks[start])]), piece[start:stop]
