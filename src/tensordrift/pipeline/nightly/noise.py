"""Earlier passing nights as the measure of noise.

They are the first ones against the golden, not the latest: a limit that followed the error would let it creep for ever.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa

from tensordrift.store import arrow, index, sql

_NIGHTS = "SELECT run_id FROM nights WHERE job = ? AND golden = ? AND verdict = 'pass' ORDER BY night LIMIT ?"
_KEY = ("step", "rank", "model", "name", "check_kind", "check_rank")
_NOISE = f"""
SELECT noise FROM tonight LEFT JOIN (
    SELECT {", ".join(_KEY)}, max(rel_l2) AS noise FROM tensors
    WHERE isfinite(rel_l2) GROUP BY ALL
) earlier ON {" AND ".join(f"tonight.{key} IS NOT DISTINCT FROM earlier.{key}" for key in _KEY)}
ORDER BY place
"""


def nights(store: Path, job: str, golden: str, count: int) -> list[str]:
    """Return the ids of the first `count` passing nights, or none while there are fewer."""
    found = [row["run_id"] for row in sql.records(store, _NIGHTS, [job, golden, count])] if count else []
    if found and not index.of_runs(store, found).run_ids.issuperset(found):  # one is damaged, and now left out
        return nights(store, job, golden, count)
    return found if len(found) == count else []


def with_noise_of(store: Path, run_ids: Sequence[str], tensors: pa.Table) -> pa.Table:
    """Return the rows, each with the largest error that it had in those nights."""
    with sql.connect(store, _NOISE, run_ids) as database:
        database.register("tonight", tensors.select(_KEY).append_column("place", pa.arange(0, len(tensors))))
        found: Any = database.sql(_NOISE).to_arrow_table()
    return arrow.with_columns(tensors, {"noise_rel_l2": found["noise"]})
