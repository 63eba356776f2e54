"""The views of `history.sql`, and the two tables beneath them that are not part of every run."""

import re
from importlib.resources import files
from typing import TYPE_CHECKING

import duckdb

from tensordrift.store.schema import BOOL, FLOAT, TEXT, TIME

if TYPE_CHECKING:
    import pyarrow as pa

# A row a decision. `run_id` is NULL where a baseline was revoked.
BASELINES = {
    "job": TEXT,
    "decided_at": TIME,
    **dict.fromkeys(["decided_by", "why", "run_id", "path", "suite_golden", "decision_id"], TEXT),
}

# A night's tensors, summed up by op when it is stored, so that history never reads the tensors of every night.
OP_ERRORS = {"run_id": TEXT, "op": TEXT, "rel_l2": FLOAT, "limit_rel_l2": FLOAT, "faulty": BOOL, "agrees": BOOL}
_OP_ERRORS = """
SELECT run_id, op,
       max(rel_l2) FILTER (role <> 'input') AS rel_l2,
       arg_max(limit_rel_l2, rel_l2) FILTER (role <> 'input') AS limit_rel_l2,
       bool_or(status IN ('fault', 'shape_mismatch')) AS faulty,
       coalesce(bool_and(status IN ('identical', 'ok')) FILTER (status <> 'skipped'), false) AS agrees
FROM tensors GROUP BY run_id, op ORDER BY op
"""


def op_errors(tensors: "pa.Table") -> "pa.Table":
    with duckdb.connect() as database:
        return database.register("tensors", tensors).sql(_OP_ERRORS).to_arrow_table()


def definitions() -> dict[str, str]:
    """The statement that creates each view. A view rests only on those before it."""
    script = files("tensordrift.store").joinpath("history.sql").read_text("utf-8")
    return {found[1]: found[0] for found in re.finditer(r"^CREATE VIEW (\w+) AS$.*?;$", script, re.M | re.S)}
