"""A stored run with its ranks side by side: a row a tensor, and a column a rank."""

import difflib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tensordrift.columns import flags, numbers
from tensordrift.errors import InputError
from tensordrift.formats.msprobe import result_columns
from tensordrift.formats.msprobe.result_columns import Mode
from tensordrift.pairing.parts import number_ranges
from tensordrift.store import arrow, schema, sql

_STANDS_OUT = 3  # times the median error of the other ranks
_OF_STATISTICS = ("max", "min", "mean", "norm")
_DIFFERENCES = [f"target_{name} - golden_{name}" for name in _OF_STATISTICS]
_CHANGES = [f"if(target_{s} = golden_{s}, 0, abs((target_{s} - golden_{s}) / golden_{s}))" for s in _OF_STATISTICS]
_NO_METRICS = ("step", "rank", "seq", "golden_step", "golden_rank", "op_seq", "peer_rank", "check_rank")
# By name, as SQL: our columns, and msprobe's. Its MaxRelativeErr has one meaning in each mode.
METRICS = {
    **{
        name: name
        for name, kind in schema.TENSORS.items()
        if kind in (schema.FLOAT, schema.INT) and name not in _NO_METRICS
    },
    **result_columns.TENSOR_METRICS,
    **dict(zip(result_columns.METRICS[Mode.STATISTICS], [*_DIFFERENCES, *_CHANGES], strict=True)),
    "MaxRelativeErr": f"if(rel_l2 IS NULL, {_CHANGES[0]}, max_rel_err)",
}

_OF_RUN = "FROM tensors WHERE run_id = '{run_id}'"
_CELLS = """
CREATE TEMP TABLE held AS  -- the rank-steps that the target has
SELECT DISTINCT (step, coalesce(rank, -1), coalesce(model, '')) {of_run} AND (dtype IS NOT NULL OR golden_name IS NULL);
CREATE TEMP TABLE cells AS
SELECT step, model, name, group_ranks, coalesce(rank, -1) AS rank, seq, coalesce(rel_l2, {norm}, {largest}) AS error,
       status IN ('fault', 'inherited', 'shape_mismatch') AS is_off, coalesce(target_value, status) AS word,
       (step, coalesce(rank, -1), coalesce(model, '')) IN (FROM held) AS is_held, {metrics}
{of_run} AND check_kind IS NULL AND {chosen};
CREATE TEMP TABLE keys AS
SELECT step, model, name, list(DISTINCT group_ranks) FILTER (group_ranks IS NOT NULL) AS groups,
       row_number() OVER (ORDER BY step, model, min(seq), name) - 1 AS "row"
FROM cells GROUP BY step, model, name
"""
_PLACED = """
SELECT "row", cells.* EXCLUDE (step, model, name, group_ranks) FROM cells JOIN keys
ON cells.name = keys.name AND cells.step = keys.step AND cells.model IS NOT DISTINCT FROM keys.model WHERE is_held
"""


class Choice(Protocol):
    @property
    def steps(self) -> Sequence[int]:
        """None listed: all."""

    @property
    def is_narrow(self) -> bool:
        """Whether `wants` may be false."""

    def wants(self, name: str) -> bool: ...

    def metrics(self, mode: Mode) -> Sequence[str]:
        """Return the columns to show, for a run that rests on values or on statistics."""


class Key(NamedTuple):
    step: int
    model: str | None
    name: str
    groups: str | None  # of a call between ranks, such as "0-3 | 4-7"
    stands_out: int | None  # the rank


@dataclass(frozen=True)
class SideBySide:
    keys: Sequence[Key]
    ranks: Sequence[int | None]  # None: rebuilt from the shards of all
    metrics: Sequence[str]
    places: NDArray[np.int64]  # for each key and rank, its row of `cells`; -1 where that rank lacks the tensor
    cells: pa.Table  # a column a metric, and `word`: a plain value or a status, for where there is no number

    def column(self, metric: str, at: int) -> pa.ChunkedArray:
        return self.cells[metric].take(pa.array(self.places[:, at], mask=self.places[:, at] < 0))

    def row(self, metric: str, at: int) -> list[Any]:
        places = pa.array(self.places[at], mask=self.places[at] < 0)
        values = self.cells[metric].take(places)
        if not values.null_count:
            return list(values.to_pylist())
        words = self.cells["word"].take(places).to_pylist()
        return [word if value is None else value for value, word in zip(values.to_pylist(), words, strict=True)]


def known_metric(name: str) -> str:
    spellings = {known.lower(): known for known in METRICS}
    if name in METRICS or name.strip().lower() in spellings:
        return name if name in METRICS else spellings[name.strip().lower()]
    [nearest] = difflib.get_close_matches(name.lower(), spellings, n=1, cutoff=0)
    hint = f"Did you mean {spellings[nearest]}?"
    raise InputError(f"There is no metric {name!r}. Give a column of numbers in `tensors`, or msprobe's. {hint}")


def side_by_side(store: Path, run_id: str, choice: Choice) -> SideBySide:
    of_run = _OF_RUN.format(run_id=run_id)
    with sql.connect(store, of_run) as database:
        [(measured,)] = database.execute(f"SELECT count(rel_l2) {of_run}").fetchall()
        names = choice.metrics(Mode.TENSOR if measured else Mode.STATISTICS)
        chosen = f"step IN ({', '.join(f'{step:d}' for step in choice.steps)})" if choice.steps else "true"
        if choice.is_narrow:
            known = database.execute(f"SELECT DISTINCT name {of_run}").fetchall()
            wanted = [name for (name,) in known if choice.wants(name)]
            database.register("wanted", arrow.table({"name": schema.TEXT}, {"name": wanted}))
            chosen += " AND name IN (FROM wanted)"
        listed = ", ".join(f"({METRICS[name]})::DOUBLE AS metric{at}" for at, name in enumerate(names))
        errors = {"norm": _CHANGES[3], "largest": _CHANGES[0]}
        database.execute(_CELLS.format(of_run=of_run, chosen=chosen, metrics=listed, **errors))
        rows = database.execute('FROM keys ORDER BY "row"').fetchall()
        cells = database.sql(_PLACED).to_arrow_table().combine_chunks()
    ranks, places = _placed(cells, len(rows))
    odd = _standing_out(places, numbers(cells["error"], -1), flags(cells["is_off"]))
    keys = [
        Key(
            step,
            model,
            name,
            " | ".join(map(number_ranges, sorted(groups or ()))) or None,
            ranks[at] if at >= 0 else None,
        )
        for (step, model, name, groups, _), at in zip(rows, odd.tolist(), strict=True)
    ]
    shown = {"word": cells["word"]} | {name: cells[f"metric{at}"] for at, name in enumerate(names)}
    return SideBySide(keys, ranks, names, places, pa.table(shown))


def _placed(cells: pa.Table, count: int) -> tuple[list[int | None], NDArray[np.int64]]:
    """Return the ranks, and the index of each row's cell on each, or -1. Of two with one name, the first counts."""
    row, rank, seq = (numbers(cells[name]).astype(np.int64) for name in ("row", "rank", "seq"))
    ranks, column = np.unique(rank, return_inverse=True)
    first = np.full((count, len(ranks)), np.iinfo(np.int64).max)
    np.minimum.at(first, (row, column), seq)
    kept, places = np.flatnonzero(first[row, column] == seq), np.full(first.shape, -1)
    places[row[kept], column[kept]] = kept
    return [None if number < 0 else number for number in ranks.tolist()], places


def _standing_out(places: NDArray[np.int64], errors: NDArray[np.float64], is_off: NDArray[np.bool_]) -> NDArray[Any]:
    """Return, for each row, the column of the rank that alone is judged off, or far more than the others; or -1."""
    found, off = np.full(len(places), -1), np.append(is_off, False)[places]
    for row in np.flatnonzero(off.any(axis=1) & ((places >= 0).sum(axis=1) > 1)):
        own = np.nan_to_num(errors[places[row]], nan=np.inf, posinf=np.inf)
        worst = int(np.argmax(np.where(off[row], own, -np.inf)))
        others = np.delete(own, worst)[np.delete(places[row], worst) >= 0]
        if off[row].sum() == 1 or own[worst] / _STANDS_OUT > max(np.sort(others)[len(others) // 2], 0):
            found[row] = worst
    return found
