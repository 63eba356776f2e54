"""Baselines: nights whose dump was accepted as their job's golden. Each decision is a file, and is never removed."""

import getpass
import hashlib
import json
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from io import BufferedReader, BytesIO
from pathlib import Path
from typing import Any, NamedTuple, cast

import pyarrow.parquet as pq

from tensordrift.errors import InputError
from tensordrift.files import open_binary
from tensordrift.store import arrow, documents, folders, ledgers, listings, schema, sql


class Baseline(NamedTuple):
    decision_id: str
    job: str
    run_id: str
    path: str


def accept(store: Path, run: str, why: str) -> Baseline:
    """Return the new baseline: a night's dump, as its job's golden for as long as the suite names the same one."""
    run_id = sql.resolve_run(store, run)
    query = "SELECT * FROM nights JOIN night_inputs USING (run_id) WHERE run_id = ?"
    night = next(iter(sql.records(store, query, [run_id])), None)
    if night is None:
        raise InputError(f"Run {run_id} is not a night of a job. `tensordrift runs` lists those, with kind nightly.")
    [problems] = sql.records(store, "SELECT problems FROM runs WHERE run_id = ?", [run_id])[0].values()
    if problems:
        raise InputError(f"Run {run_id} cannot be a baseline, as it is not complete. {problems[0]}")
    _require_reason(why)
    path, files = night["target"], listings.listing(night["target"])
    if listings.fingerprint(files) != night["dump_fingerprint"]:
        raise InputError(f"The dump {path} has changed or gone since run {run_id} read it. Accept a later night.")
    with ThreadPoolExecutor(4) as pool:
        digests = pool.map(lambda name: _digest(path, name), files)
        manifest = {
            name: [*stamp[:2], stamp.etag or stamp.changed, digest]
            for (name, stamp), digest in zip(files.items(), digests, strict=True)
        }
    decision = {"job": night["job"], "run_id": run_id, "path": path, "suite_golden": night["suite_golden"], "why": why}
    return Baseline(_record(store, decision, manifest), night["job"], run_id, path)


def revoke(store: Path, job: str, why: str) -> None:
    """Send a job back to the golden that its suite names."""
    _require_reason(why)
    sql.records(store, "FROM runs LIMIT 0")  # a store that is missing, or of a later format, is refused
    if not _latest(store, job).get("run_id"):
        where = documents.location(store)
        raise InputError(f"The job {job!r} has no baseline in {where}. `tensordrift baseline list` shows them.")
    _record(store, {"job": job, "why": why}, None)


def current(store: Path, job: str, suite_golden: str) -> Baseline | None:
    """Return the baseline that stands in for a job's golden. Editing the golden in the suite sets it aside."""
    decision = _latest(store, job)
    if decision.get("suite_golden") != suite_golden:
        return None
    return Baseline(*(decision[name] for name in Baseline._fields))


def verify(store: Path, baseline: Baseline) -> None:
    """Raise unless the dump holds exactly the files that were accepted."""
    name = f"baselines/{baseline.decision_id}.json"
    try:
        manifest = json.loads(documents.read(store, name) or "")
    except ValueError as error:
        remedy = "Restore it, or accept the baseline again."
        raise InputError(f"{documents.location(store, name)} is missing or damaged. {remedy}") from error
    if difference := next(_differences(baseline.path, manifest), None):
        raise InputError(
            f"The baseline {baseline.path}, accepted from run {baseline.run_id}, {difference}. Restore it, "
            f"or go back to the suite's golden with `tensordrift baseline revoke {baseline.job} --why TEXT`."
        )


def _differences(path: str, manifest: dict[str, list[Any]]) -> Iterator[str]:
    """Yield how the dump has changed. A file is read again only if its times have, as after a restore."""
    files = listings.listing(path)
    if not files:
        yield "has vanished"
    yield from (f"has lost {name}" for name in manifest if name not in files)
    yield from (f"has gained {name}" for name in files if name not in manifest)
    for name, (*stamp, digest) in manifest.items():
        if [*(now := files[name])[:2], now.etag or now.changed] != stamp and _digest(path, name) != digest:
            yield f"has changed in {name}"


def _digest(path: str, name: str) -> str:
    with open_binary(listings.file_in(path, name)) as file:
        return hashlib.file_digest(cast("BufferedReader", file), "sha256").hexdigest()


def _latest(store: Path, job: str) -> dict[str, Any]:
    """Return the job's last decision. Raises if a damaged one may have come after it."""
    decisions = ledgers.decisions(store)
    last = _last(decisions, job)
    for name, flaw in decisions.flaws.items():
        if name >= f"baselines/{last.get('decision_id', '')[: folders.TIME_IN_ID]}":
            raise InputError(f"The baseline of {job} is not known. {flaw}")
    return last


def _last(decisions: ledgers.Ledger, job: str) -> dict[str, Any]:
    of_job = [row for row in decisions.rows.values() if row["job"] == job]
    return max(of_job, key=lambda row: row["decided_at"], default={})


def _require_reason(why: str) -> None:
    if not why.strip():
        raise InputError("--why is empty. Say what changed, for those who read the record later.")


def _record(store: Path, decision: dict[str, Any], manifest: dict[str, list[Any]] | None) -> str:
    now = folders.after(datetime.now(UTC), _last(ledgers.decisions(store), decision["job"]).get("decided_at"))
    decision_id = folders.new_run_id(now)
    row = decision | {"decision_id": decision_id, "decided_at": now, "decided_by": _user()}
    if manifest:
        documents.write(store, f"baselines/{decision_id}.json", json.dumps(manifest))
    pq.write_table(arrow.from_records(schema.BASELINES, [row]), content := BytesIO())
    documents.write(store, f"baselines/{decision_id}.parquet", content.getvalue())
    return decision_id


def _user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        return str(os.getuid())
