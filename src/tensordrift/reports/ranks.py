"""Ranks side by side: in the terminal, and as Parquet, csv or xlsx."""

from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import pyarrow as pa

from tensordrift.reports.console import cell, show
from tensordrift.reports.saving import replacing
from tensordrift.reports.sheets import Marked, Sheet, write_csv, write_xlsx
from tensordrift.reports.terminal import show_table
from tensordrift.store import arrow, parquet, schema
from tensordrift.store.side_by_side import Key, SideBySide

SUFFIXES = (".xlsx", ".csv", ".parquet")
_KEYS = dict(zip(Key._fields, (schema.INT, schema.TEXT, schema.TEXT, schema.TEXT, schema.INT), strict=True))
_MOST_ROWS, _MOST_RANKS = 30, 8  # in the terminal


def write_ranks(view: SideBySide, path: Path) -> None:
    """A workbook has a sheet a metric. The other files hold one table after another, with the metric in a column."""
    header, suffix = [*_KEYS, *map(_heading, view.ranks)], path.suffix.lower()
    if suffix == ".xlsx":
        write_xlsx(path, [Sheet(metric, header, _rows(view, metric), frozen=3) for metric in view.metrics])
    elif suffix == ".csv":
        rows = ([metric, *row] for metric in view.metrics for row in _rows(view, metric))
        write_csv(path, chain([["metric", *header]], rows))
    else:
        with replacing(path) as partial:
            parquet.write([pa.concat_tables(_table(view, metric) for metric in view.metrics)], partial)


def print_ranks(view: SideBySide) -> None:
    """What fits on a screen. Rows in which a rank stands out, and those ranks, are kept first."""
    rows = _chosen([key.stands_out is not None for key in view.keys], _MOST_ROWS)
    keys = [view.keys[row] for row in rows]
    odd = list(dict.fromkeys(key.stands_out for key in keys if key.stands_out is not None))[:_MOST_RANKS]
    columns = _chosen([rank in odd for rank in view.ranks], _MOST_RANKS)
    varying = [field for field in ("step", "model") if len({getattr(key, field) for key in view.keys}) > 1]
    before, after = [*varying, "name"], ["groups"] * any(key.groups for key in keys)

    def line(metric: str, row: int, key: Key) -> list[Any]:
        cells = view.row(metric, row)
        marks = (" *" * (key.stands_out is not None and view.ranks[at] == key.stands_out) for at in columns)
        shown = [_brief(cells[at]) + mark for at, mark in zip(columns, marks, strict=True)]
        return [*(getattr(key, field) for field in before), *shown, *(getattr(key, field) for field in after)]

    header = [*before, *(_heading(view.ranks[at]) for at in columns), *after]
    for metric in view.metrics:
        show_table(metric, header, [line(metric, *both) for both in zip(rows, keys, strict=True)])
    show()
    if odd:
        show("* This rank stands out from the others.")
    if len(rows) < len(view.keys) or len(columns) < len(view.ranks):
        shown = f"{len(rows)} of {len(view.keys):,} tensors on {len(columns)} of {len(view.ranks):,} ranks"
        show(f"Shown: {shown}. Choose with --op, or write all with --out.")


def _chosen(preferred: Sequence[bool], most: int) -> list[int]:
    return sorted(sorted(range(len(preferred)), key=lambda at: not preferred[at])[:most])


def _brief(value: Any) -> str:
    return f"{value:.4g}" if isinstance(value, float) and abs(abs(value) - 1) > 0.01 else cell(value)[:24]


def _heading(rank: int | None) -> str:
    return "whole" if rank is None else f"rank{rank}"


def _rows(view: SideBySide, metric: str) -> Iterator[list[Any]]:
    columns = {rank: at for at, rank in enumerate(view.ranks)}
    for row, key in enumerate(view.keys):
        cells = view.row(metric, row)
        if key.stands_out is not None and isinstance(value := cells[columns[key.stands_out]], float):
            cells[columns[key.stands_out]] = Marked(value)
        yield [*key, *cells]


def _table(view: SideBySide, metric: str) -> pa.Table:
    keys = arrow.from_records({"metric": schema.TEXT} | _KEYS, [{"metric": metric, **k._asdict()} for k in view.keys])
    ranks = {_heading(rank): view.column(metric, at) for at, rank in enumerate(view.ranks)}
    return pa.table({name: keys[name] for name in keys.column_names} | ranks)
