"""Nights that made no run, because the job's command failed, it had no new dump, or it met an error."""

import json
from datetime import UTC, datetime
from pathlib import Path

from tensordrift.files import storable
from tensordrift.store import documents, folders


def record(
    store: Path,
    job: str,
    outcome: str,
    cause: str,
    commit: str | None = None,
    log: str | None = None,
    started_at: datetime | None = None,
) -> None:
    """Add a row to `missed_nights`. `log` is a name for `documents`, and `started_at` is by default now."""
    started_at = (started_at or datetime.now(UTC)).astimezone(UTC).replace(tzinfo=None)
    row = {"job": job, "started_at": started_at.isoformat(), "outcome": outcome, "cause": cause}
    stored = {key: text and storable(text) for key, text in (row | {"commit": commit, "log": log}).items()}
    documents.write(store, f"missed/{folders.new_run_id(started_at)}.json", json.dumps(stored))
