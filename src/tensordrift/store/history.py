"""The views of `history.sql`, and the columns of the table of baselines."""

import re
from importlib.resources import files

from tensordrift.store.schema import TEXT, TIME

# A row a decision. `run_id` is NULL where a baseline was revoked.
BASELINES = {
    "job": TEXT,
    "decided_at": TIME,
    **dict.fromkeys(["decided_by", "why", "run_id", "path", "suite_golden", "decision_id"], TEXT),
}


def definitions() -> dict[str, str]:
    """The statement that creates each view. A view rests only on those before it."""
    script = files("tensordrift.store").joinpath("history.sql").read_text("utf-8")
    return {found[1]: found[0] for found in re.finditer(r"^CREATE VIEW (\w+) AS$.*?;$", script, re.M | re.S)}
