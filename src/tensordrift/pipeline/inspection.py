"""A close look at one pair of a stored run. It pairs that step and rank again, and reads the two tensors."""

import json
import math
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from tensordrift.diagnosis.rows import Row
from tensordrift.errors import InputError, UnreadableError
from tensordrift.files import storable
from tensordrift.formats import writing
from tensordrift.inspection.attention import by_head_and_token
from tensordrift.inspection.profile import ErrorProfile, error_profile
from tensordrift.inspection.samples import by_sequence_and_position
from tensordrift.paths import make_folder
from tensordrift.pipeline import check, checkpoint
from tensordrift.pipeline.compare import find_rank_steps
from tensordrift.pipeline.lookup import chosen_row, rows_around
from tensordrift.pipeline.rejudge import is_of_checkpoints
from tensordrift.pipeline.request import Request
from tensordrift.pipeline.run import Run, open_run
from tensordrift.pipeline.stages.pair import plan_rank_step
from tensordrift.pipeline.stages.recompute import op_plans
from tensordrift.pipeline.stages.rows import Job
from tensordrift.recomputing.jobs import OpJob
from tensordrift.recomputing.own_error import worst_rank
from tensordrift.recomputing.scripts import script
from tensordrift.reports.inspection import Inspection
from tensordrift.runtime import scratch
from tensordrift.runtime.plans import Plan
from tensordrift.store import parquet
from tensordrift.tensors.boxes import Chunks
from tensordrift.tensors.views import View
from tensordrift.vocabulary import Evidence, Phase, Side

_PLACE = ("step", "rank", "model", "seq")
_CHANGED = "The dumps have changed since the run. Compare them again."


def inspect(
    store: Path, run_id: str, name: str, place: Mapping[str, int | None], save: Path | None, reproduce: Path | None
) -> Inspection:
    """Return a close look at the tensor. `place` may fix the step and the rank."""
    row = chosen_row(store, run_id, storable(name), place, reproduce is not None)
    faults = parquet.read(store, run_id, "faults").select([*_PLACE, "detail"]).to_pylist()
    evidence = next((each["detail"] for each in faults if all(each[key] == row[key] for key in _PLACE)), None)
    by_values = row["evidence"] == Evidence.VALUES
    if save and not by_values:
        raise InputError(f"{row['name']} was not compared by its values, so there are no arrays to save.")
    if reproduce and row["local_ratio"] is None:
        raise InputError(
            f"{row['name']} was not recomputed, so no formula shows its error. Name an op whose `local_ratio` is "
            "set, or use --save for the pair itself."
        )
    if reproduce and row["phase"] == Phase.UPDATE:
        raise InputError(f"{row['name']} is an optimizer's, for which no script is written. Use --save for the pair.")
    if not (by_values or reproduce):
        return Inspection(row, None, [], evidence)
    [record] = parquet.read(store, run_id, "runs").drop_columns("started_at").to_pylist()
    with _run_again(record, row) as run:
        job, op_job, samples = _planned_again(run, record, row, reproduce is not None)
        found, arrays = None, {}
        if by_values:
            found = _profile(job, row)
            if save and job:
                arrays = {save / f"{Side.TARGET}.npy": job.target, save / f"{Side.GOLDEN}.npy": job.golden}
        written = _reproduction(op_job, row, reproduce) if reproduce else {}
        groups = by_head_and_token(found, row, rows_around(store, run_id, row)) if found else {}
        if job and samples and row["name"] in samples[1]:  # its rows are the tokens of many calls
            groups.pop("token", None)
            groups |= by_sequence_and_position(job.target, job.golden, samples[0], samples[1][row["name"]])
        return Inspection(row, found, _save(arrays | written), evidence, groups)


@contextmanager
def _run_again(record: Mapping[str, Any], row: Row) -> Iterator[Run]:
    """Yield a run of the same dumps, in a store that is thrown away. Their values can be read while it lasts."""
    if not record["arguments"]:
        raise InputError(f"Run {record['run_id']} was put together from others. Inspect the run that read the dumps.")
    with tempfile.TemporaryDirectory() as folder, open_run(_request(record, folder)) as run:
        try:
            yield run
        except (UnreadableError, OSError) as error:
            raise InputError(f"{row['name']} cannot be inspected: {error}") from error


def _profile(job: Job | None, row: Row) -> ErrorProfile:
    if job:
        found = error_profile(job.target, job.golden, row)
        distance, rounding = math.sqrt(found.error) * found.scale, 1e-15 * (row["golden_norm"] or 0)
        if math.isclose(distance, row["l2_dist"] or 0, rel_tol=1e-3, abs_tol=rounding):
            return found
    raise InputError(f"{row['name']} no longer has the error that was stored. {_CHANGED}")


def _reproduction(job: OpJob | None, row: Row, folder: Path) -> dict[Path, View | str]:
    """Return the files that show the op's own error: its operands, and a script."""
    found = job and worst_rank(job)
    if not found or not math.isclose(found.tally.rel_l2, row["local_rel_l2"], rel_tol=1e-3):
        raise InputError(f"{row['name']} no longer has the own error that was stored. {_CHANGED}")
    rounding = row["local_rel_l2"] / row["local_ratio"] if row["local_ratio"] else row["local_rounding"]  # as judged
    text, arrays = script(row["name"], found.bound, rounding)
    return {**{folder / f"{name}.npy": view for name, view in arrays.items()}, folder / "reproduce.py": text}


def _planned_again(
    run: Run, record: Mapping[str, Any], row: Row, with_op: bool
) -> tuple[Job | None, OpJob | None, Any]:
    """Return the job that compared the row; if asked, the one that recomputed it; and its samples, if it has any."""
    discover = (
        checkpoint.discover if is_of_checkpoints(record) else find_rank_steps if record["golden"] else check.discover
    )
    place, plans = (row["step"], row["rank"], row["model"]), list[Plan]()
    for rank_step in discover(run):
        # A sum over ranks needs the other ranks of its step too.
        is_needed = rank_step.place == place or (with_op and row["communication"] and rank_step.step == row["step"])
        if is_needed and not rank_step.is_noise:
            plans.append(Plan(run.scratch, len(plans), rank_step.place))
            plan_rank_step(replace(rank_step, recomputes=with_op, measures_further=False), plans[-1], last_attempt=True)
    for plan in (each for each in plans if each.place == place):
        if plan.rows().tables["tensors"].slice(row["seq"], 1)["name"].to_pylist() == [row["name"]]:
            of_ops = (job for each in op_plans(run, plans) for job in each.jobs([row["seq"]]))
            own = [job for job in of_ops if job.place[0] == plan.number]
            own.sort(key=lambda job: row["local_rank"] not in job.calls)  # a sharded run has one for each group
            samples = scratch.load(plan.file("samples")) if row["by_samples"] else None
            return next(plan.jobs([row["seq"]]), None), next(iter(own), None), samples
    raise InputError(f"{row['name']} is no longer paired as it was. {_CHANGED}")


def _request(record: Mapping[str, Any], store: str) -> Request:
    settings, arguments = json.loads(record["settings"]), json.loads(record["arguments"])
    settings["resources"] |= {"workers": 0, "dask": None}
    if not record["golden"]:
        return check.request_of(record["target"], arguments["steps"], arguments["ranks"], store=store, config=settings)
    if is_of_checkpoints(record):
        make = checkpoint.CheckpointRequest.checked
        return make(record["target"], record["golden"], store=store, config=settings, **arguments)
    # A stored run names scripts, and reading a file never runs code.
    arguments |= {"noise_run": None, "save_converted": None, "plugins": None}
    return Request.of(record["target"], record["golden"], store=store, config=settings, **arguments)


def _save(contents: Mapping[Path, View | str]) -> list[Path]:
    if taken := [path for path in contents if path.exists()]:
        raise InputError(f"{taken[0]} exists. Remove it, or give another folder.")
    for path, each in contents.items():
        make_folder(path.parent)
        if isinstance(each, str):
            path.write_text(each, "utf-8")
        else:
            writing.write_chunks(path, each, writing.encoding("npy", each, ""), range(Chunks.of(each.shape).count))
    return list(contents)
