"""Finding the row that a user names in a stored run, which may be too large to load."""

import difflib
import math
from collections.abc import Mapping, Sequence
from pathlib import Path

from tensordrift.diagnosis.rows import Row
from tensordrift.errors import InputError
from tensordrift.store import sql
from tensordrift.vocabulary import Status

_THERE = "FROM tensors WHERE ($step IS NULL OR step = $step) AND ($rank IS NULL OR rank = $rank)"
_NAMED = f"""
SELECT step, rank, model, seq, name, golden_name, op, maker_op, status, rel_l2, local_ratio, check_kind
{_THERE} AND $name IN (name, golden_name, op, maker_op)
"""
_NAMES = f"SELECT name {_THERE} GROUP BY name ORDER BY NOT contains(name, $name), min((step, seq)), name LIMIT 20000"
_OF_RANK = "FROM tensors WHERE step = $step AND rank IS NOT DISTINCT FROM $rank"
_ROW = f"{_OF_RANK} AND model IS NOT DISTINCT FROM $model AND seq = $seq"
_AROUND = f"SELECT step, op, parent, role, shape {_OF_RANK} AND (op IN ($op, $parent) OR parent IN ($op, $parent))"


def chosen_row(store: Path, run_id: str, name: str, place: Mapping[str, int | None], wants_recomputed: bool) -> Row:
    """Return the row of that tensor or op. Among several, it is the earliest faulty one, or else the worst."""
    asked = {"name": name, "step": place.get("step"), "rank": place.get("rank")}
    named = sql.records(store, _NAMED, asked, [run_id])
    # A cross-check has the name of its tensor, or else one of its own, such as `samples`.
    rows = [row for row in named if not row["check_kind"]] or named
    blamed = [row for row in rows if row["maker_op"] == name and row["status"] == Status.FAULT]
    for column in ("name", "golden_name", "op"):
        if found := [row for row in rows if row[column] == name]:
            if wants_recomputed:
                found = [row for row in found if row["local_ratio"] is not None] or found
            elif blamed:  # a function with no partner shows in what it leads to
                found = blamed
            chosen = min(found, key=_urgency)
            key = {each: chosen[each] for each in ("step", "rank", "model", "seq")}
            return sql.records(store, _ROW, key, [run_id])[0]
    names = [row["name"] for row in sql.records(store, _NAMES, asked, [run_id])]
    near = [each for each in names if name in each][:3] or difflib.get_close_matches(name, names)
    where = "".join(f" in {column} {number}" for column, number in place.items() if number is not None)
    hint = f"Did you mean {' or '.join(near)}?" if near else "`tensordrift sql` lists the names in `tensors`."
    raise InputError(f"The run has no tensor or op named {name!r}{where}. {hint}")


def rows_around(store: Path, run_id: str, row: Row) -> Sequence[Row]:
    """Return the roles and shapes of the rows of the same module."""
    return sql.records(store, _AROUND, {key: row[key] for key in ("step", "rank", "op", "parent")}, [run_id])


def _urgency(row: Row) -> tuple[float, float]:
    error, step = row["rel_l2"], row["step"] if row["status"] == Status.FAULT else math.inf
    return step, 1 if error is None or math.isnan(error) else -error
