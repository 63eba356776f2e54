"""Removing old runs from a store. Dumps are never touched."""

import math
from collections.abc import Collection
from datetime import UTC, datetime
from pathlib import Path

from tensordrift.errors import InputError
from tensordrift.store import folders, sql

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
SELECT run_id, job FROM runs ANTI JOIN needed USING (run_id) LEFT JOIN nights USING (run_id)
WHERE epoch(runs.started_at) < ? ORDER BY runs.started_at
"""


def expired(store: Path, days: float, job: str | None = None) -> list[str]:
    """The runs older than so many days that can go: all, or only the nights of one job."""
    if not 0 <= days < math.inf:  # DuckDB holds every time to be less than NaN
        raise InputError(f"{days} is not a number of days to keep. Give 0 or more.")
    rows = sql.records(store, _EXPIRED, [datetime.now(UTC).timestamp() - days * 86_400])
    return [row["run_id"] for row in rows if job in (None, row["job"])]


def remove(store: Path, run_ids: Collection[str]) -> None:
    """Each run leaves as it came, by one rename, so that no query sees a part of it."""
    with folders.staging(store, folders.new_run_id(datetime.now(UTC))) as scratch:
        for run_id in run_ids:
            folders.run_folder(store, run_id).rename(scratch / run_id)
            for suffix in (".html", ".xml"):
                folders.report_file(store, run_id).with_suffix(suffix).unlink(missing_ok=True)
