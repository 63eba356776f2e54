"""What a job compares tonight: its newest dump, with its golden or its baseline."""

import os
from dataclasses import dataclass, field, replace
from operator import itemgetter
from pathlib import Path
from typing import Any

from tensordrift import storage
from tensordrift.errors import InputError, NoNewDumpError
from tensordrift.files import storable
from tensordrift.pairing.setups import described
from tensordrift.pairing.shards.declarations import is_word
from tensordrift.pipeline.nightly import dumps, noise
from tensordrift.pipeline.nightly.suite import Job, Pairing, Suite
from tensordrift.pipeline.nightly.tonight import Tonight, ask_commit, recall_dump
from tensordrift.pipeline.request import Request
from tensordrift.pipeline.run import Run
from tensordrift.pipeline.stages.slices import Sliced
from tensordrift.runtime import scratch
from tensordrift.settings import Settings, load_settings, with_flags
from tensordrift.store import arrow, baselines, listings, schema, trends
from tensordrift.store.baselines import Baseline
from tensordrift.vocabulary import AUTO, Side


@dataclass(frozen=True)
class NightRequest(Request):
    kind: str = "nightly"
    inputs: dict[str, Any] = field(default_factory=dict)  # its row of night_inputs, as far as it is known
    notes: tuple[str, ...] = ()


def find_dump(tonight: Tonight) -> NightRequest:
    """Return the request for the job's new dump. Raises NoNewDumpError, or InputError if the job cannot run."""
    suite, job, store = tonight.suite, tonight.job, tonight.store
    suite_golden = suite.resolve(job.golden)
    settings = _settings(suite, job, tonight.dask)
    pairing, golden, notes = Pairing(**{key: getattr(job, key) for key in Pairing.model_fields}), suite_golden, []
    if baseline := baselines.current(store, job.name, suite_golden):
        baselines.verify(store, baseline)
        # Both sides are now the target's kind of dump, so what bridged the target and the golden no longer applies.
        pairing, golden, settings = Pairing(mapping=job.baseline_mapping), baseline.path, _both_as_target(settings)
        notes.append(f"The golden is the baseline accepted from run {baseline.run_id}.")
    found = _found(tonight, suite_golden, baseline)
    options = {key: _resolved(suite, key, value) for key, value in pairing if value}
    options |= {"steps": job.steps, "ranks": job.ranks, "name": job.name, "labels": job.labels, "store": store}
    request = NightRequest.of(found.path, storage.resolved(golden), config=settings.model_dump(), **options)
    inputs = {
        "dump_finished_at": found.finished_at,
        "dump_fingerprint": found.fingerprint,
        "suite_golden": suite_golden,
        "baseline_run_id": baseline and baseline.run_id,
        "noise_run_ids": noise.nights(store, job.name, request.golden, job.noise_nights),
        "log": tonight.log,
    }
    if inputs["noise_run_ids"]:
        notes.append(f"The noise is measured by the first {job.noise_nights} passing nights against this golden.")
    return replace(request, inputs=inputs, notes=(*notes, *found.notes))


def add_history(run: Run, tonight: Tonight, collected: Path, tensors_fingerprint: str | None) -> Path:
    """Return the file of a night's tables, with its inputs and with the noise that earlier nights had."""
    request, measured = run.request, scratch.load(collected)
    tables = measured.tables if isinstance(measured, Sliced) else measured
    assert isinstance(request, NightRequest)
    run.notes += request.notes
    if request.kind == "nightly":
        captured = described(run.setups[Side.TARGET]) if Side.TARGET in run.setups else {}
        commit = tonight.commit or captured.get("commit") or tonight.checked_out
        inputs = request.inputs | {"commit": commit, "tensors_fingerprint": tensors_fingerprint}
        tables["night_inputs"] = arrow.from_records(schema.NIGHT_INPUTS, [inputs])
    if nights := request.inputs["noise_run_ids"]:
        for each in measured.slices if isinstance(measured, Sliced) else ():
            each.save("rows", rows := noise.with_noise_of(request.store, nights, each.load("rows")), rows["step"])
        if "tensors" in tables:
            tables["tensors"] = noise.with_noise_of(request.store, nights, tables["tensors"])
    if listings.fingerprint(listings.listing(request.target)) != request.inputs["dump_fingerprint"]:
        advice = "Let `done` name the file that is written last."
        run.problems.append(f"{request.target} changed while it was read. {advice}")
    scratch.save(path := run.scratch / "night", measured)
    return path


def _found(tonight: Tonight, suite_golden: str, baseline: Baseline | None) -> dumps.Found:
    """Return the dump that the job's command made; or, if it has none, the newest that no night has taken."""
    job = tonight.job
    if job.command:
        if tonight.again:
            recall_dump(tonight)
        assert tonight.dump
        found = dumps.made(tonight.dump, job.done)
    else:
        goldens = [suite_golden, baseline.path] if baseline else [suite_golden]
        found = dumps.newest(tonight.suite.resolve(job.target), job.done, goldens)
    nights = [night for night in trends.dumps_taken(tonight.store, job.name, suite_golden) if night["dump_finished_at"]]
    if baseline and (found.path == baseline.path or _is_before(found, baseline, nights)):
        raise NoNewDumpError(" ".join([f"The newest dump is the baseline itself, {baseline.path}.", *found.notes]))
    if not job.command:
        if not tonight.again:
            _require_new(found, nights)
        ask_commit(tonight, found.path)
    return found


def _is_before(found: dumps.Found, baseline: Baseline, nights: list[dict[str, Any]]) -> bool:
    return any(night["run_id"] == baseline.run_id and night["dump_finished_at"] > found.finished_at for night in nights)


def _require_new(found: dumps.Found, nights: list[dict[str, Any]]) -> None:
    """Raise if this dump or a later one was taken already: an older dump's pass would hide a later failure."""
    for night in sorted(nights, key=itemgetter("dump_finished_at"), reverse=True):
        is_same = night["dump_finished_at"] == found.finished_at and night["target"] in (None, storable(found.path))
        if not is_same and night["dump_finished_at"] <= found.finished_at:
            continue
        taken = "it" if is_same or night["target"] == found.path else f"a later one, {night['target'] or 'now unknown'}"
        cause = f"The newest dump is {found.path}, and run {night['run_id']} took {taken} ({night['verdict']})."
        raise NoNewDumpError(" ".join([cause, *found.notes]))


def _settings(suite: Suite, job: Job, dask: str | None) -> Settings:
    try:
        config = suite.resolve(job.settings) if isinstance(job.settings, str) else job.settings
        return load_settings(with_flags(config, dask))
    except InputError as error:
        raise InputError(f"{suite.path}, job {job.name}: {error}") from error


def _both_as_target(settings: Settings) -> Settings:
    raw_files = [entry.model_copy(update={"side": None}) for entry in settings.raw_files if entry.side != Side.GOLDEN]
    return settings.model_copy(update={"raw_files": tuple(raw_files)})


def _resolved(suite: Suite, key: str, value: Any) -> Any:
    if key == "shards" and is_word(value):
        return value
    if isinstance(value, tuple):
        paths = zip(value, map(suite.resolve, value), strict=True)
        return [AUTO if given == AUTO and not os.path.isfile(path) else path for given, path in paths]
    return suite.resolve(value)
