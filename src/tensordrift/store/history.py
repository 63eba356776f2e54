"""The views of `history.sql`, and the table `op_errors` beneath them."""

import re
from functools import cache
from importlib.resources import files
from typing import TYPE_CHECKING

import duckdb

if TYPE_CHECKING:
    import pyarrow as pa

OP_COLUMNS = ("run_id", "op", "role", "status", "rel_l2", "limit_rel_l2")  # of `tensors`, that `op_errors` is made of
_OP_ERRORS = """
SELECT run_id, op,
       max(rel_l2) FILTER (role <> 'input') AS rel_l2,
       arg_max(limit_rel_l2, rel_l2) FILTER (role <> 'input') AS limit_rel_l2,
       bool_or(status IN ('fault', 'shape_mismatch')) AS faulty,
       coalesce(bool_and(status IN ('identical', 'ok')) FILTER (status <> 'skipped'), false) AS agrees
FROM tensors GROUP BY run_id, op ORDER BY op
"""


def op_errors(tensors: "pa.Table | pa.RecordBatchReader") -> "pa.Table":
    with _database().cursor() as database:
        return database.register("tensors", tensors).sql(_OP_ERRORS).to_arrow_table()


@cache
def _database() -> duckdb.DuckDBPyConnection:
    """Return a database that is started once. It has no threads of its own, which a fork would lose."""
    return duckdb.connect(config={"threads": 1})


@cache
def definitions() -> dict[str, str]:
    """The statement that creates each view. A view rests only on those before it."""
    script = files("tensordrift.store").joinpath("history.sql").read_text("utf-8")
    return {found[1]: found[0] for found in re.finditer(r"^CREATE VIEW (\w+) AS$.*?;$", script, re.M | re.S)}
