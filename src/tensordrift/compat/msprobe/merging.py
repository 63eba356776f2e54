"""The workbook of `msprobe merge_result`, from the cells that an import kept as msprobe wrote them."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

import pyarrow as pa

from tensordrift.columns import among, codes
from tensordrift.errors import InputError
from tensordrift.formats.msprobe import result_columns as columns
from tensordrift.formats.msprobe.result_columns import Mode
from tensordrift.reports.sheets import Sheet, write_xlsx

Cells = Mapping[str, str]
_NO_NUMBER = (columns.ABSENT, "unsupported", "Nan")


def write_merged(rows: pa.Table, selects: Callable[[str], bool], indexes: Sequence[str], out: Path) -> Path:
    """Return the workbook written from a run's `msprobe_rows`. A rank in another mode than most has an empty column."""
    if len(rows["step"].unique()) > 1:
        raise InputError("merge_result takes the results of one step. Give -i one step's folder.")
    ranks = sorted(rows["rank"].unique().to_pylist())
    modes = dict(zip(rows["rank"].to_pylist(), rows["mode"].to_pylist(), strict=True))
    mode = Mode(Counter(modes.values()).most_common(1)[0][0])
    rows = rows.filter(among(rows["mode"], mode))
    titles = _titles(indexes, mode, dict(rows["cells"][0].as_py()))
    wanted = [name for name in codes(rows["name"])[1] if selects(name)]
    if not wanted:
        raise InputError("No row of the results is selected. Change the file's `api`.")
    table: dict[str, dict[int, Cells]] = {name: {} for name in wanted}
    for row in rows.select(["name", "rank", "cells"]).filter(among(rows["name"], *wanted)).to_pylist():
        table[row["name"]].setdefault(row["rank"], dict(row["cells"]))

    def sheet(title: str) -> Sheet:
        lines = ([name, *(_cell(held.get(rank, {}), title, mode) for rank in ranks)] for name, held in table.items())
        return Sheet(title, [columns.NAME, *(f"rank{rank}" for rank in ranks)], lines, frozen=1)

    path = out / f"multi_ranks_compare_merge_{datetime.now():%Y%m%d%H%M%S}.xlsx"
    write_xlsx(path, map(sheet, titles))
    return path


def _titles(indexes: Sequence[str], mode: Mode, cells: Cells) -> list[str]:
    known = {name.lower(): name for name in (*columns.METRICS[mode], columns.GRADIENTS_AGREE) if name in cells}
    for index in indexes:
        if index.lower() not in known:
            raise InputError(
                f"compare_index: results in {mode} mode have no {index!r}. Choose from: {', '.join(known.values())}."
            )
    return list(dict.fromkeys(known[index.lower()] for index in indexes or known))


def _cell(cells: Cells, title: str, mode: Mode) -> Any:
    text = cells.get(title)
    if text is None or mode is Mode.MD5:
        return text
    if title == columns.GRADIENTS_AGREE:
        return {"true": True, "1": True, "false": False, "0": False}.get(text.lower(), text)
    # This shows the group of a call between ranks. Release 1.2.1, which has no requires_grad, does not do it.
    if text in _NO_NUMBER and columns.GRADIENTS_AGREE in cells:
        return f"NPU:{cells['NPU max']}  Bench:{cells['Bench max']}"
    try:
        number = float(text)
    except ValueError:
        return text
    if mode is Mode.STATISTICS and title in columns.PERCENTAGES:  # these are text
        return f"{number * 100:.15g}%" if 0 < number < math.inf else text  # a spreadsheet made it a fraction
    return number if math.isfinite(number) else text
