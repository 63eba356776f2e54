"""Questions about a job's history, answered from only the nights that they need."""

from operator import itemgetter
from pathlib import Path
from typing import Any

from tensordrift.store import entries, index, sql

_OF_TAKEN = ("run_id", "started_at", "verdict", "target", "dump_finished_at", "tensors_fingerprint")
_TAKEN = f"SELECT {', '.join(_OF_TAKEN)} FROM runs JOIN night_inputs USING (run_id) WHERE name = ?"
_EPISODE = """
SELECT earlier.run_id FROM nights this JOIN nights earlier USING (job, episode)
WHERE this.run_id = ? AND earlier.night <= this.night AND earlier.since IS NOT NULL
"""
_CHANGES = "SELECT * EXCLUDE (night) FROM changes WHERE run_id = ? ORDER BY position, op"
_ENDS = """
SELECT run_id FROM (FROM nights WHERE job = coalesce(?, job)
                    QUALIFY golden = arg_max(golden, night) OVER (PARTITION BY job))
WHERE verdict = 'pass'
QUALIFY count(*) OVER (PARTITION BY job) >= 6 AND 3 >= least(
    row_number() OVER (PARTITION BY job ORDER BY night), row_number() OVER (PARTITION BY job ORDER BY night DESC))
"""
_DRIFT = "FROM drift ORDER BY job, recent_rel_l2 / limit_rel_l2 DESC, op"


def dumps_taken(store: Path, job: str, suite_golden: str) -> list[dict[str, Any]]:
    """Return what each night of a job took, the latest first.

    Damaged nights count, with None for what cannot be read, or their dumps would seem new. Those that may be of this
    job or another come last.
    """
    nights, doubtful = sql.records(store, _TAKEN, [job]), []
    for entry in index.of_runs(store, ()).damaged.values():
        run, inputs = entry["runs"] or {}, entry["night_inputs"] or {}
        known = run | inputs | {"run_id": entry["folder"], "verdict": "damaged"}
        night = {name: known.get(name) for name in _OF_TAKEN}
        if (run.get("kind"), run.get("name")) == ("nightly", job) and not entries.is_copy(entry):
            nights.append(night)
        elif not run and inputs.get("suite_golden") in (None, suite_golden):
            doubtful.append(night)
    return sorted(nights, key=itemgetter("started_at"), reverse=True) + doubtful


def changes(store: Path, run_id: str) -> list[dict[str, Any]]:
    """Return a night's rows of `changes`, less the column `night`, with the first fault first."""
    run_ids = [row["run_id"] for row in sql.records(store, _EPISODE, [run_id])]
    return sql.records(store, _CHANGES, [run_id], run_ids) if run_ids else []


def drift(store: Path, job: str | None = None) -> list[dict[str, Any]]:
    """Return the rows of `drift`, of one job or of all. A job's op that is nearest to its limit comes first."""
    run_ids = [row["run_id"] for row in sql.records(store, _ENDS, [job])]
    return sql.records(store, _DRIFT, (), run_ids) if run_ids else []
