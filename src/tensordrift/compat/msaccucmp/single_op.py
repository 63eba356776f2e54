"""One tensor, element by element."""

import math
import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tensordrift.compat.msaccucmp.lines import Line
from tensordrift.formats.writing import encoding, write_chunks
from tensordrift.tensors.boxes import Chunks
from tensordrift.tensors.views import Array, View

_INDEX, _ABSOLUTE, _RELATIVE = 0, 3, 4  # rows of the arrays that `_elements` gives
_CHUNK = 1 << 16


class Detail(NamedTuple):
    top: int
    rows_a_file: int | None  # None: no files of every element


def write_detail(out: Path, line: Line, target: View, golden: View, detail: Detail) -> None:
    stem = re.sub(r"[/:\0]", "_", line.row["name"])[-200:]
    shape = (*target.shape, *[1] * (4 - len(target.shape)))
    axes = {4: "N C H W", 5: "N C D H W"}.get(len(shape), "ND")

    def write_rows(name: str, rows: Iterator[str]) -> None:
        with (out / f"{stem}_{name}.csv").open("w") as file:
            file.writelines(chain([f"Index,{axes},NPUDump,GroundTruth,AbsoluteError,RelativeError\n"], rows))

    (out / f"{stem}.npy").unlink(missing_ok=True)
    write_chunks(out / f"{stem}.npy", target, encoding("npy", target, stem), range(Chunks.of(target.shape).count))
    worst, least = {_ABSOLUTE: np.empty((5, 0)), _RELATIVE: np.empty((5, 0))}, np.full(5, np.inf)
    for elements in _elements(target, golden):
        least = np.minimum(least, _finite(elements).min(axis=1, initial=np.inf))
        for measure, kept in worst.items():
            both = np.hstack([kept, elements])
            worst[measure] = both[:, np.argsort(-_finite(both[measure]), kind="stable")[: detail.top]]
    summary = {"TotalCount": math.prod(shape), "NPUDump": line.row["op"], "GroundTruth": line.theirs.replace(",", " ")}
    summary["Format"] = axes
    for measure, word in ((_ABSOLUTE, "Absolute"), (_RELATIVE, "Relative")):
        write_rows(f"{word.lower()}_error_topn", _rows(worst[measure], shape))
        summary[f"Min{word}Error"] = f"{_finite(least[measure]):.6f}"
        summary[f"Max{word}Error"] = f"{_finite(worst[measure][measure]).max(initial=0):.6f}"
    (out / f"{stem}_summary.txt").write_text("".join(f"{key}:{value}\n" for key, value in summary.items()), "utf-8")
    if detail.rows_a_file:
        rows = (row for elements in _elements(target, golden) for row in _rows(elements, shape))
        for first in range(0, math.prod(shape), detail.rows_a_file):
            write_rows(str(first), islice(rows, detail.rows_a_file))


def _elements(target: View, golden: View) -> Iterator[Array]:
    """Yield, for each chunk, the flat index, both values, and the absolute and relative error, in float64."""
    for box, start in Chunks.of(target.shape, _CHUNK):
        t, g = (view.read(box).ravel() for view in (target, golden))
        with np.errstate(all="ignore"):
            t, g = (x.astype(np.complex128 if x.dtype.kind == "c" else np.float64) for x in (t, g))
            error = abs(t - g)
            yield np.stack([np.arange(start, start + t.size), t.real, g.real, error, error / np.abs(g)])


def _rows(elements: Array, shape: tuple[int, ...]) -> Iterator[str]:
    indexes = elements[_INDEX].astype(np.int64)
    places = np.column_stack(np.unravel_index(indexes, shape)).tolist() if indexes.size else []
    for index, place, (t, g, error, share) in zip(indexes.tolist(), places, elements[1:].T.tolist(), strict=True):
        relative = f"{share:.6f}\t" if math.isfinite(share) else "-"
        yield f"{index},{' '.join(map(str, place))},{t:.6f}\t,{g:.6f}\t,{error:.6f}\t,{relative}\n"


def _finite(values: Array) -> Array:
    return np.nan_to_num(values, nan=0, posinf=0, neginf=0)
