"""Publish: write the judged tables as a run of the store."""

import json
from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa

from tensordrift.diagnosis.faults import Judgement
from tensordrift.pairing.setups import described
from tensordrift.pipeline.run import Run
from tensordrift.pipeline.stages.slices import Measured, Sliced
from tensordrift.reports.summary import Digest, Summary
from tensordrift.runtime import scratch
from tensordrift.store import folders, parquet, runs
from tensordrift.vocabulary import Side


def publish(run: Run, collected: Path, judgement: Path) -> Summary:
    """Return the summary of the run, once its tables are in the store."""
    request = run.request
    own_labels = run.setups[Side.TARGET].labels if Side.TARGET in run.setups else {}
    record = {
        "run_id": run.id,
        "kind": request.kind,
        "parent_run_ids": [],
        "name": request.name,
        "started_at": folders.after(run.started_at, _last_night(run)),
        "seconds": run.seconds,
        "target": request.target,
        "golden": request.golden or None,
        "flow_run_id": run.flow_run_id,
        "labels": list({**own_labels, **request.labels}.items()),
        **{f"{side}_environment": list(described(setup).items()) for side, setup in run.setups.items()},
        "settings": json.dumps(run.settings.model_dump(mode="json")),
        "arguments": json.dumps(request.arguments()),
        "problems": run.problems,
        "notes": run.notes,
    }
    return write_run(request.store, run.scratch, record, scratch.load(collected), scratch.load(judgement))


def write_run(
    store: Path, folder: Path, record: Mapping[str, Any], measured: Measured, judgement: Judgement
) -> Summary:
    """Return the summary of a run whose row of `runs` is `record`, once it has gone from `folder` into the store."""
    tables = runs.assemble(record, measured.tables if isinstance(measured, Sliced) else measured, judgement)
    pieces = (
        map(partial(runs.of_run, record["run_id"]), measured.judged())
        if isinstance(measured, Sliced)
        else [tables.pop("tensors")]
    )
    digest, file = Digest(tables), parquet.staged(folder) / "tensors.parquet"
    parquet.write(_seen_by(digest, pieces), file)
    if "night_inputs" in tables:
        from tensordrift.store import history  # only a night pays for loading DuckDB

        tables["op_errors"] = history.op_errors(parquet.batches(file, history.OP_COLUMNS))
    parquet.publish(store, record["run_id"], folder, tables)
    return digest.summary(store)


def _seen_by(digest: Digest, pieces: Iterable[pa.Table]) -> Iterator[pa.Table]:
    for piece in pieces:
        digest.add(piece)
        yield piece
        pa.default_memory_pool().release_unused()


def _last_night(run: Run) -> datetime | None:
    """Return when the job's last night began, if this run is a night too."""
    if run.request.kind != "nightly":
        return None
    from tensordrift.store import sql

    query = "SELECT max(started_at) AS began FROM runs WHERE kind = 'nightly' AND name = ?"
    began: datetime | None = sql.records(run.request.store, query, [run.request.name])[0]["began"]
    return began
