"""Removing old runs from a store. Dumps are never touched."""

import math
import re
from datetime import UTC, datetime
from operator import itemgetter
from pathlib import Path
from typing import Any

from tensordrift.errors import InputError
from tensordrift.store import documents, ledgers, published, sql

_LOG = re.compile(r"reports/logs/[^/]+\.log")  # a stored name removes nothing else
# What the next night needs stays, whatever its age: each job's nights from its last pass on, so that "since" holds,
# and those that measure its noise.
_EXPIRED = """
WITH needed AS (
    SELECT run_id FROM baselines
    UNION SELECT run_id FROM nights
        QUALIFY night >= coalesce(max(night) FILTER (verdict = 'pass') OVER (PARTITION BY job), 0)
    UNION SELECT unnest(noise_run_ids) FROM night_inputs
        WHERE run_id IN (SELECT arg_max(run_id, night) FROM nights GROUP BY job)
)
SELECT run_id, job, log, epoch(runs.started_at) < ? AND run_id NOT IN (FROM needed WHERE run_id IS NOT NULL) AS expired
FROM runs LEFT JOIN nights USING (run_id) LEFT JOIN night_inputs USING (run_id) ORDER BY runs.started_at
"""
_LAST_NIGHTS = "SELECT job, max(started_at) AS started_at FROM nights GROUP BY job"


def prune(store: Path, days: float, job: str | None = None, *, dry_run: bool = False) -> list[str]:
    """Return the runs that were removed: those older than so many days, or only such nights of one job.

    Their reports and logs go with them, and so do the missed nights of that age.
    """
    if not 0 <= days < math.inf:  # DuckDB holds every time to be less than NaN
        raise InputError(f"{days} is not a number of days to keep. Give 0 or more.")
    for flaw in ledgers.decisions(store).flaws.values():
        raise InputError(f"Nothing is pruned, since any run may be a baseline. {flaw}")
    oldest = datetime.now(UTC).timestamp() - days * 86_400
    runs, missed = sql.records(store, _EXPIRED, [oldest]), _missed_nights(store, oldest)
    going = {row["run_id"]: row for row in runs if row["expired"] and job in (None, row["job"])}
    if dry_run:
        return list(going)
    removed = published.remove(store, going) if going else []
    old = {name: row for name, row in missed.items() if row["expired"] and job in (None, row["job"])}
    kept = [row for row in runs if row["run_id"] not in going] + [missed[name] for name in missed.keys() - old]
    logs = {row["log"] for row in (*going.values(), *old.values())} - {row["log"] for row in kept}
    reports = [f"reports/{run_id}{suffix}" for run_id in going for suffix in (".html", ".xml")]
    documents.remove(store, *reports, *filter(_LOG.fullmatch, filter(None, logs)), *old)
    if job is None:
        published.remove_abandoned(store)
    return removed


def _missed_nights(store: Path, oldest: float) -> dict[str, dict[str, Any]]:
    """Return the rows, each with `expired`. The last that was heard of a job stays, as it tells how that stands."""
    rows = ledgers.missed_nights(store).rows
    heard = sorted([*rows.values(), *sql.records(store, _LAST_NIGHTS)] if rows else [], key=itemgetter("started_at"))
    last = {row["job"]: row for row in heard}
    for row in rows.values():
        row["expired"] = row["started_at"].replace(tzinfo=UTC).timestamp() < oldest and row is not last[row["job"]]
    return rows
