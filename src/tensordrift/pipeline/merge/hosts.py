"""Joining runs that each cover some ranks, as those of several hosts do, and judging them as a whole."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tensordrift.columns import numbers
from tensordrift.diagnosis.table import Table
from tensordrift.diagnosis.verdict.absent_parts import is_missing
from tensordrift.errors import InputError
from tensordrift.pairing.parts import is_mended, number_ranges
from tensordrift.pipeline.rejudge import judge_anew, unjudged
from tensordrift.settings import Config
from tensordrift.vocabulary import Side

_RANKS = 1 << 30  # a step and a rank make one number, a place


class StoredRun(NamedTuple):
    store: Path
    run_id: str


def join_hosts(runs: Sequence[StoredRun], store: Path, config: Config, flow_run_id: str | None = None) -> str:
    """Return the id of the new run. It is judged under the first run's settings, with `config` laid over them."""
    records, parts = zip(*(unjudged(*run) for run in runs), strict=True)
    if len({record["golden"] is None for record in records}) > 1:
        raise InputError("A check of one dump cannot be merged with a comparison. Give runs of one kind.")
    owners = _owners(runs, [tables["tensors"] for tables in parts])
    tables = {}
    for name in {name for held in parts for name in held}:
        kept = [_owned(held[name], owners[at]) for at, held in enumerate(parts) if name in held]
        rows = pa.concat_tables(kept)
        tables[name] = rows.take(pa.array(np.argsort(_places(rows), kind="stable")))
    ranks = {place % _RANKS for own in owners for place in own}
    problems = [problem for record in records for problem in record["problems"] if not is_mended(problem, ranks)]
    record = {
        **records[0],
        **{
            key: records[0][key] and " + ".join(dict.fromkeys(record[key] for record in records))
            for key in ("target", "golden")
        },
        **{"kind": "merge", "parent_run_ids": [run.run_id for run in runs], "name": None, "flow_run_id": flow_run_id},
        "arguments": None,  # no one comparison would give these rows
        "problems": [*_gaps(tables["tensors"]), *problems],
        "notes": [note for record in records for note in record["notes"]],
    }
    return judge_anew(store, record, lambda _: tables, config).run_id


def _places(rows: pa.Table) -> Any:
    return numbers(rows["step"]).astype(np.int64) * _RANKS + numbers(rows["rank"]).astype(np.int64)


def _owned(rows: pa.Table, places: set[int]) -> pa.Table:
    return rows.filter(pa.array(np.isin(_places(rows), list(places))))


def _owners(runs: Sequence[StoredRun], tensors: Sequence[pa.Table]) -> list[set[int]]:
    """Return the places that each run gives. A host's run may list the other hosts' ranks too, as missing."""
    covered: list[set[int]] = []
    for run, rows in zip(runs, tensors, strict=True):
        if rows["rank"].null_count or not len(rows):
            raise InputError(f"Run {run.run_id} has no ranks to merge. Compare a sharded run whole, in one folder.")
        absent = is_missing(Table(rows), Side.TARGET) | is_missing(Table(rows), Side.GOLDEN)
        own = set(np.unique(_places(rows)[~absent]).tolist())
        for other, theirs in zip(runs, covered, strict=False):
            if both := own & theirs:
                step = min(both) // _RANKS
                ranks = number_ranges(place % _RANKS for place in both if place // _RANKS == step)
                raise InputError(
                    f"Runs {other.run_id} and {run.run_id} both hold rank {ranks} of step {step}. "
                    "Merge runs that cover different ranks: choose them with `compare --rank`."
                )
        covered.append(own)
    for own, rows in zip(covered, tensors, strict=True):
        own |= set(np.unique(_places(rows)).tolist()).difference(*covered)
    return covered


def _gaps(rows: pa.Table) -> list[str]:
    """Return a problem if a host was forgotten: a rank is absent from a step, or from a communication group."""
    places = set(np.unique(_places(rows)).tolist())
    grouped = pc.max(pc.list_flatten(rows["group_ranks"])).as_py() or 0
    count = min(max(grouped, *(place % _RANKS for place in places)) + 1, 1 << 20)
    for step in sorted({place // _RANKS for place in places}):
        if absent := [rank for rank in range(count) if step * _RANKS + rank not in places]:
            return [f"None of the runs has rank {number_ranges(absent)} of step {step}. Merge that host's run too."]
    return []
