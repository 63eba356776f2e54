"""What the report draws, summarised in SQL so that its size does not depend on the run's."""

from pathlib import Path
from typing import Any

from duckdb import DuckDBPyConnection

from tensordrift.store import sql

Columns = dict[str, list[Any]]

POINTS = 1200  # along execution order
CELLS = 240, 64  # of the heat map: ops, ranks
NIGHTS = 60
ROWS = 5000

# `place` counts ops through the steps and models. `gravity` orders rows, so that a summary keeps the one that matters.
_RUN = """
CREATE TEMP TABLE run AS
WITH own AS (
    SELECT step, rank, coalesce(model, '') AS model, seq, coalesce(op_seq, seq) AS op_seq, op, name, role, status,
           reason, failed_check, allowance, rel_l2, limit_rel_l2, cosine, max_abs_err, dtype, shape, ordered,
           local_ratio, if(local_ratio IS NULL, NULL, local_rel_l2) AS local_rel_l2, formula
    FROM tensors
), parts AS (
    SELECT step, model, sum(max(op_seq) + 1) OVER (ORDER BY step, model) - max(op_seq) - 1 AS start
    FROM own GROUP BY step, model
)
SELECT *, (start + op_seq)::BIGINT AS place,
       CASE WHEN status IN ('fault', 'shape_mismatch') THEN 4 WHEN status = 'unreadable' THEN 3
            WHEN status = 'inherited' THEN 2 WHEN status IN ('ok', 'identical') THEN 1 ELSE 0 END AS gravity
FROM own JOIN parts USING (step, model)
"""
_SIZE = "SELECT coalesce(max(place), 0) + 1, count(*), bool_or(ordered) FROM run"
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
SELECT step, rank, name, status, failed_check, allowance, rel_l2, limit_rel_l2, local_rel_l2, local_ratio, cosine,
       max_abs_err, dtype, shape, reason
FROM run WHERE rowid IN (
    SELECT id FROM (
        SELECT unnest(ids) AS id, generate_subscripts(ids, 1) AS turn, status FROM (
            SELECT status, arg_min(rowid, (if(gravity = 4, 0, -coalesce(rel_l2, 0)), place, rank, seq), {ROWS}) AS ids
            FROM run GROUP BY status
        )
    ) ORDER BY turn, status LIMIT {ROWS}
) ORDER BY gravity DESC, place, rank, seq
"""
_TREND = f"""
SELECT run_id, strftime(started_at, '%Y-%m-%d %H:%M') AS started_at, verdict, max(rel_l2) AS largest,
       exp(avg(ln(if(rel_l2 > 0 AND isfinite(rel_l2), rel_l2, NULL)))) AS typical,
       max(rel_l2) FILTER (op = $op) AS of_op
FROM (
    SELECT earlier.* FROM nights this JOIN nights earlier USING (job)
    WHERE this.run_id = $run AND earlier.night BETWEEN this.night - {NIGHTS - 1} AND this.night
) shown LEFT JOIN op_errors USING (run_id)
GROUP BY night, run_id, shown.started_at, verdict ORDER BY night
"""


# An output that was joined from several ranks stands in the heat map as a whole, and as each rank's part.
_PARTS = """
CREATE TEMP TABLE cells AS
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


def figures(store: Path, run_id: str, faulty_op: str | None) -> dict[str, Any]:
    with sql.connect(store, _TREND) as database:
        trend = _columns(database, _TREND, {"run": run_id, "op": faulty_op})
    with sql.connect(store, _RUN + _PARTS + _TOKENS, [run_id]) as database:
        database.execute(_RUN).execute(_PARTS)
        [(places, rows, ordered)] = database.execute(_SIZE).fetchall()
        widths = {"order": -(-places // POINTS), "heat": -(-places // CELLS[0])}
        return {
            "places": places,
            "rows": rows,
            "ordered": ordered,
            "widths": widths,
            "steps": _columns(database, _STEPS),
            "order": _columns(database, _ORDER, {"width": widths["order"]}),
            "own": _columns(database, _OWN, {"width": widths["order"]}),
            "heat": _columns(database, _HEAT, {"width": widths["heat"], "bands": CELLS[1]}),
            "tokens": _columns(database, _TOKENS, {"points": CELLS[0]}),
            "trend": trend,
            "table": _columns(database, _TABLE),
        }


def _columns(database: DuckDBPyConnection, query: str, parameters: dict[str, Any] | None = None) -> Columns:
    cursor = database.execute(query, parameters)
    rows = cursor.fetchall()
    return {column[0]: [row[at] for row in rows] for at, column in enumerate(cursor.description)}
