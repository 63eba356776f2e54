"""What the report draws, summarised in SQL so that its size does not depend on the run's."""

from pathlib import Path
from typing import Any

from duckdb import DuckDBPyConnection

from tensordrift.diagnosis.faults import Fault
from tensordrift.store import sql

Columns = dict[str, list[Any]]

POINTS = 1200  # along execution order
CELLS = 240, 64  # of the heat map: ops, ranks
NIGHTS = 60
ROWS = 5000
OPS = 20_000  # of the tree

# `place` counts ops through the steps and models. `gravity` orders rows, so that a summary keeps the one that matters.
# They are views, so that no query holds the rows of a large run.
_RUN = """
CREATE TEMP VIEW own AS
SELECT step, rank, coalesce(model, '') AS model, seq, coalesce(op_seq, seq) AS op_seq, op, name, role, status,
       reason, failed_check, allowance, rel_l2, limit_rel_l2, cosine, max_abs_err, dtype, shape, ordered,
       local_ratio, if(local_ratio IS NULL, NULL, local_rel_l2) AS local_rel_l2, formula, parent
FROM tensors;
CREATE TEMP TABLE starts AS
SELECT step, model, sum(max(op_seq) + 1) OVER (ORDER BY step, model) - max(op_seq) - 1 AS start
FROM own GROUP BY step, model;
CREATE TEMP VIEW run AS
SELECT *, (start + op_seq)::BIGINT AS place,
       CASE WHEN status IN ('fault', 'shape_mismatch') THEN 4 WHEN status = 'unreadable' THEN 3
            WHEN status = 'inherited' THEN 2 WHEN status IN ('ok', 'identical') THEN 1 ELSE 0 END AS gravity
FROM own JOIN starts USING (step, model)
"""
_SIZE = "SELECT coalesce(max(place), 0) + 1, count(*), count(DISTINCT coalesce(op, name)), bool_or(ordered) FROM run"
_WORST = "(gravity, coalesce(rel_l2, -1), -seq)"
_ORDER = f"""
SELECT unnest(arg_max({{place: place, step: step, rank: rank, name: name, status: status, error: rel_l2,
                        "limit": limit_rel_l2}}, {_WORST}))
FROM run WHERE (rel_l2 IS NOT NULL AND role IS DISTINCT FROM 'input') OR gravity = 4
GROUP BY place // $width ORDER BY min(place)
"""
_OWN = """
SELECT unnest(arg_max({place: place, step: step, rank: rank, name: name, formula: formula, error: local_rel_l2,
                       ratio: local_ratio, is_fault: failed_check IS NOT DISTINCT FROM 'local_error'},
                      (failed_check IS NOT DISTINCT FROM 'local_error', local_rel_l2, -seq)))
FROM run WHERE local_ratio IS NOT NULL GROUP BY place // $width ORDER BY min(place)
"""
_HEAT = f"""
SELECT place // $width AS "column", band, min(rank) AS first_rank,
       unnest(arg_max({{step: step, rank: rank, op: op, status: status, error: rel_l2}}, {_WORST}))
FROM cells JOIN (
    SELECT rank AS known, if(rank IS NULL, 0, ntile($bands) OVER (PARTITION BY rank IS NULL ORDER BY rank)) AS band
    FROM (SELECT DISTINCT rank FROM cells)
) ON rank IS NOT DISTINCT FROM known
WHERE role IS DISTINCT FROM 'input' OR gravity >= 3
GROUP BY "column", band ORDER BY band, "column"
"""
_STEPS = "SELECT step, min(place) AS place FROM run GROUP BY step ORDER BY step"
# Every status gets its share of the rows: the earliest faults, and the largest errors of the others.
_TABLE = f"""
SELECT * EXCLUDE (gravity, place, seq) FROM (
    SELECT unnest(row) FROM (
        SELECT unnest(rows) AS row, generate_subscripts(rows, 1) AS turn, status FROM (
            SELECT status, arg_min(
                struct_pack(step, rank, name, status, failed_check, allowance, rel_l2, limit_rel_l2, local_rel_l2,
                            local_ratio, cosine, max_abs_err, dtype, shape, reason, gravity, place, seq),
                (if(gravity = 4, 0, -coalesce(rel_l2, 0)), place, rank, seq), {ROWS}
            ) AS rows
            FROM run GROUP BY status
        )
    ) ORDER BY turn, status LIMIT {ROWS}
) ORDER BY gravity DESC, place, rank, seq
"""
# An op stands for all its steps and ranks. Of too many, the faulty and unreadable are kept, then the nearest.
_TREE = """
WITH ops AS (
    SELECT coalesce(op, name) AS op, min(parent) AS parent, min(place) AS place,
           max(grade) AS gravity, arg_max(status, grade) AS status,
           max(rel_l2) FILTER (role IS DISTINCT FROM 'input' OR gravity = 4) AS error,
           bool_or(gravity = 4)::INT AS faults, coalesce(bool_or(name = $tensor), false) AS has_first
    FROM (SELECT *, list_position(['skipped', 'identical', 'ok', 'only_golden', 'only_target', 'inherited',
                                   'unreadable', 'shape_mismatch', 'fault'], status) AS grade FROM run)
    GROUP BY 1
)
SELECT * EXCLUDE (place) FROM (
    FROM ops ORDER BY has_first DESC, greatest(gravity, 6) DESC,
        abs(place - (SELECT min(place) FROM ops WHERE has_first)), gravity DESC, error DESC, place LIMIT $most
) ORDER BY place, op
"""
# A fault in a tensor that was joined from shards may name a rank, which the tensor has not.
_MAPS = """
SELECT position, maps.name, shape, limit_rel_l2 AS "limit", sum(n) < list_product(shape) AS is_sample,
       row_axis, max(row_stop) AS height, max(row_stop - row_start) AS row_step,
       column_axis, max(column_stop) AS width, max(column_stop - column_start) AS column_step,
       list([row_start, column_start, n_nan, n_inf, maps.rel_l2, maps.max_abs_err]
            ORDER BY row_start, column_start) AS cells
FROM (SELECT * REPLACE (coalesce(model, '') AS model) FROM error_maps) maps
JOIN run ON (run.step, run.rank, run.model, run.seq) IS NOT DISTINCT FROM (maps.step, maps.rank, maps.model, maps.seq)
JOIN faults ON (faults.step, coalesce(faults.model, ''), faults.seq) = (maps.step, maps.model, maps.seq)
    AND (maps.rank IS NULL OR faults.rank = maps.rank)
GROUP BY position, maps.name, shape, limit_rel_l2, row_axis, column_axis ORDER BY position, height DESC, row_axis
"""
_TREND = """
SELECT run_id, strftime(started_at, '%Y-%m-%d %H:%M') AS started_at, verdict, max(rel_l2) AS largest,
       exp(avg(ln(if(rel_l2 > 0 AND isfinite(rel_l2), rel_l2, NULL)))) AS typical,
       max(rel_l2) FILTER (op = $op) AS of_op
FROM nights shown LEFT JOIN op_errors USING (run_id)
GROUP BY night, run_id, shown.started_at, verdict ORDER BY night
"""


# An output that was joined from several ranks stands in the heat map as a whole, and as each rank's part.
_PARTS = """
CREATE TEMP VIEW cells AS
WITH parts AS (SELECT step, coalesce(model, '') AS model, seq, rank, rel_l2 FROM rank_errors)
SELECT place, step, seq, op, role, parts.rank, parts.rel_l2, least(gravity, 2) AS gravity,
       if(gravity > 2, 'part of a fault', status) AS status
FROM run JOIN parts USING (step, model, seq) WHERE run.rank IS NULL
UNION ALL BY NAME SELECT place, step, seq, op, role, rank, rel_l2, gravity, status FROM run
"""
_TOKENS = """
SELECT min(position) AS position, max(position) AS last, count(*) AS tokens, avg(kl) AS kl, max(kl) AS worst_kl,
       avg(abs(logprob_gap)) AS gap, count_if(NOT top_agrees)::BIGINT AS flips
FROM tokens GROUP BY position // (SELECT max(position) // $points + 1 FROM tokens) ORDER BY min(position)
"""


def figures(store: Path, run_id: str, fault: Fault | None) -> dict[str, Any]:
    with sql.connect(store, _TREND, sql.recent_nights(store, run_id, NIGHTS)) as database:
        trend = _columns(database, _TREND, {"op": fault and fault.op})
    with sql.connect(store, _RUN + _PARTS + _TOKENS + _MAPS, [run_id]) as database:
        database.execute(_RUN).execute(_PARTS)
        [(places, rows, ops, ordered)] = database.execute(_SIZE).fetchall()
        widths = {"order": -(-places // POINTS), "heat": -(-places // CELLS[0])}
        return {
            "places": places,
            "rows": rows,
            "ops": ops,
            "ordered": ordered,
            "widths": widths,
            "steps": _columns(database, _STEPS),
            "order": _columns(database, _ORDER, {"width": widths["order"]}),
            "own": _columns(database, _OWN, {"width": widths["order"]}),
            "heat": _columns(database, _HEAT, {"width": widths["heat"], "bands": CELLS[1]}),
            "tokens": _columns(database, _TOKENS, {"points": CELLS[0]}),
            "tree": _columns(database, _TREE, {"tensor": fault and fault.tensor, "most": OPS}),
            "maps": _columns(database, _MAPS),
            "trend": trend,
            "table": _columns(database, _TABLE),
        }


def _columns(database: DuckDBPyConnection, query: str, parameters: dict[str, Any] | None = None) -> Columns:
    cursor = database.execute(query, parameters)
    rows = cursor.fetchall()
    return {column[0]: [row[at] for row in rows] for at, column in enumerate(cursor.description)}
