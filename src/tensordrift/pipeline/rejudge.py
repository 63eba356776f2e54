"""Judging a stored run again, under other rules. It needs no dumps, and writes a new run."""

import json
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import pyarrow as pa

from tensordrift.diagnosis.alone import judge_alone
from tensordrift.diagnosis.faults import Fault, Judgement
from tensordrift.diagnosis.judge import judge
from tensordrift.diagnosis.keys import judge_keys
from tensordrift.diagnosis.verdict.asked import Asked
from tensordrift.pipeline.run import Workplace
from tensordrift.pipeline.stages.judge import of_slices
from tensordrift.pipeline.stages.publish import write_run
from tensordrift.pipeline.stages.slices import Measured, Sliced
from tensordrift.pipeline.stored_slices import stored_slices
from tensordrift.reports.progress import terminal_progress
from tensordrift.reports.summary import Summary
from tensordrift.settings import Config, Settings, load_settings
from tensordrift.store import folders, parquet
from tensordrift.vocabulary import Kind

_FROM_VALUES = (Kind.TRANSPOSED, Kind.REORDERED, Kind.LOCALISED, Kind.SCALED, Kind.OFFSET, Kind.CONSTANT)


Record = dict[str, Any]  # a row of `runs`


def rejudge(store: Path, run_id: str, config: Config, name: str | None) -> Summary:
    """Return the summary of the new run. `config` is laid over the settings that the old one was made with."""
    record, tables = unjudged(store, run_id, without="tensors")
    changes = {"kind": "judge", "parent_run_ids": [run_id], "name": name, "flow_run_id": None}

    def measured(folder: Path) -> Measured:
        cut = stored_slices(store, run_id, folder) if record["golden"] and not is_of_checkpoints(record) else []
        return Sliced(cut, tables) if cut else tables | {"tensors": parquet.read(store, run_id, "tensors")}

    return judge_anew(store, record | changes, measured, config)


def unjudged(store: Path, run_id: str, without: str = "") -> tuple[Record, dict[str, pa.Table]]:
    """Return a stored run, less the problems and notes that its judgement gave."""
    names = [name for name in parquet.stored_tables(store, run_id) if name not in ("night_inputs", without)]
    tables = {name: parquet.read(store, run_id, name) for name in names}
    [record] = tables.pop("runs").drop_columns("started_at").to_pylist()
    judged = record["judged_remarks"] or []
    return record | {key: [text for text in record[key] if text not in judged] for key in ("problems", "notes")}, tables


def judge_anew(store: Path, record: Record, load: Callable[[Path], Measured], config: Config) -> Summary:
    """Return the summary of a new run of the tables that `load` gives. It may keep files in the folder that it gets."""
    began, started_at = time.monotonic(), datetime.now(UTC)
    here = Workplace(load_settings(config, json.loads(record["settings"] or "{}")))
    here.progress = terminal_progress
    with folders.staging(store, run_id := folders.new_run_id(started_at)) as scratch:
        if isinstance(measured := load(scratch), Sliced):
            tables, judgement = measured.tables, of_slices(here, measured.slices, _asked(record))
        else:
            tables, judgement = measured, _judge(record, measured, here.settings)
        record = record | {
            "run_id": run_id,
            "started_at": started_at,
            "seconds": time.monotonic() - began,
            "settings": json.dumps(here.settings.model_dump(mode="json")),
            "problems": [*record["problems"], *here.problems],
        }
        return write_run(store, scratch, record, measured, _with_earlier_kinds(judgement, tables["faults"]))


def is_of_checkpoints(record: Mapping[str, Any]) -> bool:
    """Return whether the run checked checkpoints. Its kind does not tell, once it has been judged again."""
    return "keys_only" in json.loads(record["arguments"] or "{}")


def _judge(record: Mapping[str, Any], tables: Mapping[str, pa.Table], settings: Settings) -> Judgement:
    if is_of_checkpoints(record):
        return judge_keys(tables["tensors"], tables.get("key_checks"), settings)
    return (judge if record["golden"] else judge_alone)(tables["tensors"], settings.rules, asked=_asked(record))


def _asked(record: Mapping[str, Any]) -> Asked:
    return Asked.of(json.loads(record["arguments"] or "null"))


def _with_earlier_kinds(judgement: Judgement, earlier: pa.Table) -> Judgement:
    """Return the judgement, in which a fault keeps the kind that a second look at the dumps gave it."""
    named = {
        (row["step"], row["rank"], row["model"], row["seq"]): row
        for row in earlier.to_pylist()
        if row["kind"] in _FROM_VALUES
    }

    def kept(fault: Fault) -> Fault:
        row = named.get(fault.place)
        return replace(fault, kind=row["kind"], kind_detail=_kind_detail(row)) if row and fault.is_vague else fault

    return replace(judgement, faults=list(map(kept, judgement.faults)))


def _kind_detail(fault: Mapping[str, Any]) -> str:
    """Return the column, migrating a run that was stored without it: there, `detail` ends with a colon and its text."""
    return str(fault["kind_detail"] or fault["detail"].rpartition(": ")[2])
