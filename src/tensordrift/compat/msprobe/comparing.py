"""The files of `msprobe compare`: a table a rank, or else the first difference."""

import json
import os
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from itertools import groupby
from pathlib import Path
from typing import Any

from tensordrift import storage
from tensordrift.compat.msprobe.results import NEEDED, RankResult, Row, spelled
from tensordrift.formats.msprobe import result_columns as columns
from tensordrift.formats.msprobe.calls import read_stacks
from tensordrift.formats.msprobe.listings import Listing, Listings, read_listings
from tensordrift.pairing.parts import RankStep
from tensordrift.reports.saving import save
from tensordrift.reports.sheets import Sheet, write_csv, write_xlsx
from tensordrift.reports.summary import Summary
from tensordrift.store import parquet
from tensordrift.vocabulary import Role, Status

_DIFFERING = (Status.FAULT, Status.INHERITED, Status.SHAPE_MISMATCH)


def write_results(summary: Summary, rank_steps: Sequence[RankStep], out: Path, suffix: str) -> list[Path]:
    """Return the files written: one a rank, in a folder a step if there are several. ".json" holds the first fault."""
    now, written, fault = f"{datetime.now():%Y%m%d%H%M%S}", [], summary.first_fault
    several = len({rank_step.step for rank_step in rank_steps}) > 1
    for rank_step, path, result in _results(summary, rank_steps):
        folder, worker = out / f"step{rank_step.step}" if several else out, _worker(rank_step, path)
        file = folder / f"{'debug_' * result.target.is_debug}compare_result_{worker}{now}{suffix}"
        written.append(file)
        if suffix != ".json":
            sheet = Sheet("Sheet1", result.header(), result.lines(), frozen=1)
            write_xlsx(file, [sheet]) if suffix == ".xlsx" else write_csv(file, sheet.with_header())
            continue
        save(file, json.dumps(_by_op(result), indent=2))
        if fault and (fault.step, fault.rank) == (rank_step.step, rank_step.rank):
            first = {f"rank_{rank_step.rank}": [_first_difference(result, fault.op, fault.tensor)]}
            written.append(save(folder / f"diff_analyze_{time.time_ns()}.json", json.dumps(first, indent=2)))
    return written


def _results(summary: Summary, rank_steps: Sequence[RankStep]) -> Iterator[tuple[RankStep, str, RankResult]]:
    tensors = parquet.read(summary.store, summary.run_id, "tensors")
    tensors = tensors.select([*NEEDED, "n", "n_nonfinite_diff", *columns.TENSOR_METRICS.values()])
    details: dict[Any, dict[int, str]] = defaultdict(dict)
    for fault in parquet.read(summary.store, summary.run_id, "faults").to_pylist():
        details[fault["step"], fault["rank"]][fault["seq"]] = f"{fault['kind']}: {fault['detail']}"
    by_place = {(rank_step.step, rank_step.rank): rank_step for rank_step in rank_steps}
    rows = (row for batch in tensors.to_batches(10_000) for row in batch.to_pylist())
    for place, own in groupby(rows, lambda row: (row["step"], row["rank"])):
        if (rank_step := by_place[place]).target:
            path = rank_step.target.path
            target, golden = read_listings(path), read_listings(rank_step.golden.path) if rank_step.golden else None
            stacks = read_stacks(path if storage.is_folder(path) else os.path.dirname(path))
            golden = golden if golden and golden.by_name else Listings({}, target.has_files)
            yield rank_step, path, RankResult(_of_target(own, target), target, golden, stacks, details[place])


def _of_target(rows: Iterable[Row], target: Listings) -> list[Row]:
    """Return the rows less those that only the golden has, which msprobe leaves out."""
    kept: dict[str, Row] = {}
    for row in rows:
        is_null = row["name"] not in kept and target.by_name.get(row["name"]) == Listing()
        if row["dtype"] or is_null or row["status"] == Status.UNREADABLE:
            kept.pop(row["name"], None)
            kept[row["name"]] = row
    return list(kept.values())


def _worker(rank_step: RankStep, path: str) -> str:
    """Return the name of the rank's folder; nothing for a file."""
    if storage.is_file(path):
        return ""
    name = os.path.basename(path)
    return f"{name}_" if name.startswith("proc") else f"rank{rank_step.rank}_"


def _by_op(result: RankResult) -> dict[str, Any]:
    header = result.header()
    ops: dict[str, Any] = defaultdict(lambda: {"is_same": True, "op_items": []})
    for row, line in zip(result.rows, result.lines(), strict=True):
        ops[row["op"]]["op_items"].append(dict(zip(header, line, strict=True)))
        ops[row["op"]]["is_same"] &= row["role"] == Role.INPUT or row["status"] not in _DIFFERING
    return ops


def _first_difference(result: RankResult, op: str | None, tensor: str) -> Mapping[str, Any]:
    """Return msprobe's record of the faulty op; or, if no op is to blame, of the one that holds the tensor."""
    op = op or next((row["op"] for row in result.rows if row["name"] == tensor), tensor)
    held: dict[str, Any] = {"input": {}, "output": {}}
    for row in (row for row in result.rows if row["op"] == op):
        listing = result.target.by_name.get(row["name"])
        statistics = dict(zip(columns.STATISTICS, map(spelled, listing.statistics if listing else ()), strict=False))
        held["output" if row["role"] in (Role.OUTPUT, Role.GRADIENT) else "input"][row["name"]] = statistics
    return {"op_name": op, "data_info": held, "stack_info": result.stacks.get(op, [])}
