"""The result table and the mapping table."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from tensordrift.compat.msaccucmp.lines import Line, Row
from tensordrift.pairing.fusion.table import Exclusion
from tensordrift.tensors.layouts import ND, plain
from tensordrift.vocabulary import Evidence, Status

KL = "KullbackLeiblerDivergence"
METRICS = {
    "CosineSimilarity": "cosine",
    "MaxAbsoluteError": "max_abs_err",
    "AccumulatedRelativeError": "sum_rel_err",
    "RelativeEuclideanDistance": "rel_l2",
    KL: "kl_divergence",
    "StandardDeviation": "target_std",
    "MeanAbsoluteError": "mean_abs_err",
    "RootMeanSquareError": "rmse",
    "MaxRelativeError": "max_rel_err",
    "MeanRelativeError": "mean_rel_err",
}
_NONE = "NaN"  # not computed; a result that is not a number is "nan"


class Columns(NamedTuple):
    metrics: Sequence[str]
    sequence: bool = False
    overflow: bool = False


def result_table(lines: Sequence[Line], columns: Columns) -> Iterator[list[Any]]:
    shown = {
        "OpSequence": columns.sequence,
        "OverFlow": columns.overflow,
        "Address": any(line.row["stored_shape"] is not None for line in lines),
        "Address ": any(line.row["golden_stored_shape"] is not None for line in lines),
    }
    # The golden's columns have the same names as the target's; here a space tells them apart.
    names = ["Index", "OpSequence", "OpType", "NPUDump", "DataType", "Address", "GroundTruth", "DataType ", "Address "]
    names = [name for name in (*names, "TensorIndex", "Shape", "OverFlow") if shown.get(name, True)]
    yield [*map(str.strip, names), *columns.metrics, "CompareFailReason"]
    for line in lines:
        cells = _of_op(line) | ({} if line.whole else _of_tensor(line.row))
        metrics = [_metric(line.row, name) if is_measured(line) else _NONE for name in columns.metrics]
        yield [*(_NONE if cells.get(name) is None else cells[name] for name in names), *metrics, _reason(line)]


def mapping_table(lines: Sequence[Line]) -> Iterator[list[Any]]:
    yield ["Index", "OpType", "NPUDump", "GroundTruth", "TensorIndex", "NPUDumpPath", "GroundTruthPath"]
    for line in lines:
        cells = [None if line.whole else line.row[name] for name in ("name", "path", "golden_path")]
        yield [line.group, line.row["op_type"], line.ours, line.theirs, *(cell or _NONE for cell in cells)]


def is_measured(line: Line) -> bool:
    return not line.whole and line.row["evidence"] == Evidence.VALUES


def _of_op(line: Line) -> dict[str, Any]:
    named = {"NPUDump": line.ours, "GroundTruth": line.theirs}
    return {"Index": line.group, "OpSequence": line.row["op_id"], "OpType": line.row["op_type"], **named}


def _of_tensor(row: Row) -> dict[str, Any]:
    ruled, measured = bool(row["relation"]), row["evidence"] == Evidence.VALUES
    shape = row["shape"] if row["stored_shape"] is None or (ruled and measured) else row["stored_shape"]
    if ruled and measured and plain(row["layout"] or "", shape) == plain(row["golden_layout"] or ND, shape) == ND:
        shape = [math.prod(shape)]
    ours, theirs = (_decoded(row[name]) if measured else None for name in ("dtype", "golden_dtype"))
    return {
        **{"DataType": ours if ruled else row["dtype"], "DataType ": theirs if ruled else row["golden_dtype"]},
        **{"Address": row["address"], "Address ": None if ruled else row["golden_address"]},
        "TensorIndex": row["name"],
        "Shape": None if shape is None else f"[{','.join(map(str, shape or [1]))}]",
        "OverFlow": {True: "YES", False: "NO"}.get(row["overflow"]),
    }


def _decoded(dtype: str) -> str:
    return "float32" if dtype == "bfloat16" else "float64" if "float8" in dtype else dtype


def _metric(row: Row, name: str) -> str:
    if name in row["custom"]:
        return row["custom"][name]["text"] or _NONE
    if row[METRICS[name]] is None:
        return _NONE
    if name != "StandardDeviation":
        return f"{row[METRICS[name]]:.6f}"
    sides = ([row[f"{side}_mean"], row[f"{side}_std"]] for side in ("target", "golden"))
    return ",".join("({:.3f};{:.3f})".format(*(0 if abs(value) < 0.001 else value for value in side)) for side in sides)


def _reason(line: Line) -> str:
    row = line.row
    if line.whole and row["status"] in (Status.ONLY_TARGET, Status.ONLY_GOLDEN):
        return f"the {'target' if row['exclusion'] == Exclusion.NO_DUMP else 'golden'} has no dump of {row['op']}"
    if not is_measured(line):
        return (
            f"the golden has no {row['origin']}"
            if row["status"] == Status.ONLY_TARGET and row["origin"]
            else row["reason"]
        )
    notes = [found["note"] for found in row["custom"].values() if found["note"]]
    if row["n_nonfinite_diff"]:
        notes.append(f"NaN or Inf is unmatched in {row['n_nonfinite_diff']:,} places; the errors are over the others")
    elif row["cosine"] is None:
        notes.append("one side is all zeros, so there is no cosine")
    return "; ".join(notes)
