"""Importing a folder of msprobe's results as a run. It takes a comparison's stages, with nothing to measure."""

import os
from collections import defaultdict
from dataclasses import replace
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from tensordrift.columns import among, text
from tensordrift.errors import InputError
from tensordrift.formats.msprobe.result_files import find_results
from tensordrift.formats.msprobe.results import read_results
from tensordrift.formats.records import Part
from tensordrift.pairing.imported import no_trace, pair_results
from tensordrift.pairing.parts import RankStep, number_ranges
from tensordrift.pipeline.request import Request
from tensordrift.pipeline.run import open_run, retried
from tensordrift.pipeline.stages.collect import collect
from tensordrift.pipeline.stages.judge import judge
from tensordrift.pipeline.stages.pair import pair
from tensordrift.pipeline.stages.publish import publish
from tensordrift.runtime import scratch
from tensordrift.settings import Settings
from tensordrift.store import arrow
from tensordrift.vocabulary import Evidence

_SMALL_BYTES = 256 << 10  # are read sooner than a worker starts


def import_results(path: str, store: Path, settings: Settings, flow_run_id: str | None = None) -> str:
    """Return the id of the new run."""
    files, notes = find_results(path)
    rank_steps = [
        RankStep(*place, None, Part(paths[0], *place, partial(read_results, paths)), Part(paths[0], *place, no_trace))
        for place, paths in files.items()
    ]
    config = settings.model_dump(mode="json")
    sizes = (os.path.getsize(file) for paths in files.values() for file in paths if os.path.isfile(file))
    if settings.resources.workers is None and sum(sizes) < _SMALL_BYTES:
        config["resources"]["workers"] = 0
    request = Request.of(path, path, store=store, config=config)
    with open_run(replace(request, kind="import"), flow_run_id) as run:
        run.notes += notes
        plans = retried(pair)(run, [replace(each, pairing=pair_results) for each in rank_steps])
        collected = collect(run, plans, [])
        tables = scratch.load(collected)
        if "msprobe_rows" not in tables:
            raise InputError(f"No result in {path} can be read. {tables['tensors']['reason'][0]}")
        run.problems += _mixed_modes(tables["msprobe_rows"], files)
        scratch.save(collected, tables | {"tensors": _as_imported(tables["tensors"])})
        return publish(run, collected, judge(run, plans, collected)).run_id


def _as_imported(rows: pa.Table) -> pa.Table:
    imported = pc.if_else(among(rows["evidence"], Evidence.STATISTICS), text(Evidence.IMPORTED), rows["evidence"])
    return arrow.with_columns(rows, {"evidence": imported})


def _mixed_modes(rows: pa.Table, files: dict[tuple[int, int], list[str]]) -> list[str]:
    firsts = rows.select(["step", "rank", "mode"]).filter(pc.equal(rows["seq"], pa.scalar(0, pa.int64())))
    places = defaultdict(list)
    for row in firsts.to_pylist():
        places[row["mode"]].append((row["step"], row["rank"]))
    modes = (
        f"{mode} on rank {number_ranges(rank for _, rank in held)} ({Path(files[held[0]][0]).name})"
        for mode, held in places.items()
    )
    return [f"The results mix modes: {'; '.join(modes)}. Compare all ranks in one mode."] if len(places) > 1 else []
