"""A stored run as the lines of msaccucmp's tables: which tensors get one, in which order, and under which names."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tensordrift.pairing.fusion.table import TABLE, Exclusion
from tensordrift.store import parquet
from tensordrift.vocabulary import Status

Row = dict[str, Any]  # of `tensors` and `op_mapping` together, with the plug-ins' results under "custom"
Place = tuple[int, int | None, str | None]  # step, rank, model


class Line(NamedTuple):
    group: int
    ours: str  # the NPUDump column
    theirs: str  # GroundTruth
    row: Row
    whole: bool = False  # it stands for an op of which nothing was compared


def stored_rows(store: Path, run_id: str) -> dict[Place, list[Row]]:
    def records(table: str) -> list[Row]:
        return parquet.read(store, run_id, table).to_pylist() if table in parquet.stored_tables(store, run_id) else []

    def key(row: Row) -> tuple[Any, ...]:
        return row["step"], row["rank"], row["model"], row["seq"]

    tensors: dict[tuple[Any, ...], Row] = {key(row): row | {"custom": {}} for row in records("tensors")}
    for row in records("custom_metrics"):
        tensors[key(row)]["custom"][row["metric"]] = row
    return _grouped((tensors[key(row)] | row for row in records(TABLE)), lambda row: key(row)[:3])


def result_lines(rows: Sequence[Row]) -> Iterator[Line]:
    return _lines(rows, _compared) if rows[0]["relation"] else _unruled_lines(rows)


def mapping_lines(rows: Sequence[Row]) -> Iterator[Line]:
    def every(op: Sequence[Row], _group: Sequence[Row]) -> list[tuple[Row, bool]]:
        return [(row, False) for row in op] if _has_dump(op) else [(op[0], True)]

    return _lines(rows, every)


def _lines(
    rows: Sequence[Row], chosen: Callable[[Sequence[Row], Sequence[Row]], list[tuple[Row, bool]]]
) -> Iterator[Line]:
    for number, group in sorted(_grouped(rows, lambda row: row["op_group"]).items()):
        ops = list(_grouped(group, lambda row: row["op"]).values())
        clusters = _grouped((op[0] for op in ops), lambda row: tuple(row["originals"]))
        ours = ",".join(row["op"] for cluster in clusters.values() for row in cluster)
        theirs = ",".join(name for originals in clusters for name in originals) or "*"
        for op in ops:
            yield from (Line(number, ours, theirs, *found) for found in chosen(op, group))


def _compared(op: Sequence[Row], group: Sequence[Row]) -> list[tuple[Row, bool]]:
    exclusions = {row["exclusion"] for row in op}
    if exclusions == {Exclusion.NO_DUMP}:
        return [(op[0], True)] if op[0] is group[0] and not _has_dump(group) else []
    if exclusions == {Exclusion.QUANT_EDGE} and _has_dump(op):
        return [(op[0], True)]
    return [(row, False) for row in op if not row["exclusion"] or row["status"] == Status.UNREADABLE]


def _unruled_lines(rows: Sequence[Row]) -> Iterator[Line]:
    """Yield a line for each of the target's ops, then for those that only the golden has."""
    ops = sorted(
        _grouped(rows, lambda row: row["op_group"]).values(), key=lambda op: op[0]["exclusion"] == Exclusion.NO_DUMP
    )
    for number, op in enumerate(ops):
        ours, [theirs] = "*" if op[0]["exclusion"] == Exclusion.NO_DUMP else op[0]["op"], op[0]["originals"] or ["*"]
        if "*" in (ours, theirs):
            yield Line(number, ours, theirs, op[0] | {"op_type": None}, True)
        else:
            yield from (Line(number, ours, theirs, row) for row in op)


def _has_dump(rows: Iterable[Row]) -> bool:
    return any(row["path"] or row["status"] == Status.UNREADABLE for row in rows)


def _grouped(rows: Iterable[Row], key: Callable[[Row], Hashable]) -> dict[Any, list[Row]]:
    found = defaultdict(list)
    for row in rows:
        found[key(row)].append(row)
    return found
