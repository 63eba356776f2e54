"""A close look at one pair of a stored run. It pairs that step and rank again, and reads the two tensors."""

import difflib
import json
import math
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from tensordrift.columns import among, numbers
from tensordrift.diagnosis.rows import Row
from tensordrift.errors import InputError, UnreadableError
from tensordrift.files import storable
from tensordrift.formats import writing
from tensordrift.inspection.profile import error_profile
from tensordrift.paths import make_folder
from tensordrift.pipeline import checkpoint
from tensordrift.pipeline.compare import find_rank_steps
from tensordrift.pipeline.rejudge import is_of_checkpoints
from tensordrift.pipeline.request import Request
from tensordrift.pipeline.run import open_run
from tensordrift.pipeline.stages.pair import plan_rank_step
from tensordrift.pipeline.stages.rows import Job
from tensordrift.reports.inspection import Inspection
from tensordrift.runtime.plans import Plan
from tensordrift.store import parquet
from tensordrift.tensors.boxes import Chunks
from tensordrift.vocabulary import Evidence, Side, Status

_PLACE = ("step", "rank", "model", "seq")
_CHANGED = "The dumps have changed since the run. Compare them again."


def inspect(store: Path, run_id: str, name: str, place: Mapping[str, int | None], save: Path | None) -> Inspection:
    """Return a close look at the tensor. `place` may fix the step and the rank."""
    row = _choose(parquet.read(store, run_id, "tensors"), storable(name), place)
    faults = parquet.read(store, run_id, "faults").select([*_PLACE, "detail"]).to_pylist()
    evidence = next((each["detail"] for each in faults if all(each[key] == row[key] for key in _PLACE)), None)
    if row["evidence"] != Evidence.VALUES:
        if save:
            raise InputError(f"{row['name']} was not compared by its values, so there are no arrays to save.")
        return Inspection(row, None, [], evidence)
    [record] = parquet.read(store, run_id, "runs").drop_columns("started_at").to_pylist()
    try:
        job = _paired_again(record, row)
        found = error_profile(job.target, job.golden, row)
        distance, rounding = math.sqrt(found.error) * found.scale, 1e-15 * (row["golden_norm"] or 0)
        if not math.isclose(distance, row["l2_dist"] or 0, rel_tol=1e-3, abs_tol=rounding):
            raise InputError(f"{row['name']} no longer has the error that was stored. {_CHANGED}")
        return Inspection(row, found, _save(job, save) if save else [], evidence)
    except (UnreadableError, OSError) as error:
        raise InputError(f"{row['name']} cannot be inspected: {error}") from error


def _choose(tensors: pa.Table, name: str, place: Mapping[str, int | None]) -> Row:
    """Return the row of that tensor or op. Among several, it is the earliest faulty one, or else the worst."""
    rows = tensors.filter(pc.is_null(tensors["check_kind"]))
    for column, number in place.items():
        if number is not None:
            rows = rows.filter(numbers(rows[column]) == number)
    for column in ("name", "golden_name", "op"):
        if found := rows.filter(among(rows[column], name)):
            born = found.filter(among(found["status"], Status.FAULT))
            found, keys = (born, [("step", "ascending")]) if born else (found, [])
            order = pc.sort_indices(found, [*keys, ("rel_l2", "descending")])
            chosen: Row = found.take(order[:1]).to_pylist()[0]
            return chosen
    names = rows["name"].unique().to_pylist()
    near = [each for each in names if name in each][:3] or difflib.get_close_matches(name, names[:20_000])
    where = "".join(f" in {column} {number}" for column, number in place.items() if number is not None)
    hint = f"Did you mean {' or '.join(near)}?" if near else "`tensordrift sql` lists the names in `tensors`."
    raise InputError(f"The run has no tensor or op named {name!r}{where}. {hint}")


def _paired_again(record: Mapping[str, Any], row: Row) -> Job:
    if not record["arguments"]:
        raise InputError(f"Run {record['run_id']} was put together from others. Inspect the run that read the dumps.")
    with tempfile.TemporaryDirectory() as folder, open_run(_request(record, folder)) as run:
        for rank_step in checkpoint.discover(run) if is_of_checkpoints(record) else find_rank_steps(run):
            if rank_step.place == (row["step"], row["rank"], row["model"]):
                plan_rank_step(rank_step, plan := Plan(run.scratch, 0), last_attempt=True)
                planned = plan.rows().tables["tensors"].slice(row["seq"], 1)
                jobs: list[Job] = list(plan.jobs([row["seq"]]))
                if jobs and planned["name"].to_pylist() == [row["name"]]:
                    return jobs[0]
    raise InputError(f"{row['name']} is no longer paired as it was. {_CHANGED}")


def _request(record: Mapping[str, Any], store: str) -> Request:
    settings, arguments = json.loads(record["settings"]), json.loads(record["arguments"])
    settings["resources"] |= {"workers": 0, "dask": None}
    if is_of_checkpoints(record):
        make = checkpoint.CheckpointRequest.checked
        return make(record["target"], record["golden"], store=store, config=settings, **arguments)
    # A stored run names scripts, and reading a file never runs code.
    arguments |= {"noise_run": None, "save_converted": None, "plugins": None}
    return Request.of(record["target"], record["golden"], store=store, config=settings, **arguments)


def _save(job: Job, folder: Path) -> list[Path]:
    paths = {folder / f"{Side.TARGET}.npy": job.target, folder / f"{Side.GOLDEN}.npy": job.golden}
    if taken := [path for path in paths if path.exists()]:
        raise InputError(f"{taken[0]} exists. Remove it, or give --save another folder.")
    make_folder(folder)
    for path, view in paths.items():
        writing.write_chunks(path, view, writing.encoding("npy", view, ""), range(Chunks.of(view.shape).count))
    return list(paths)
