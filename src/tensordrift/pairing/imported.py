"""The pairs that msprobe has already made and measured, from its result files."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import islice

from tensordrift.formats.msprobe import result_columns as columns
from tensordrift.formats.msprobe.result_columns import Mode
from tensordrift.formats.msprobe.results import Results, Row, number, relative_error
from tensordrift.formats.records import Tensor, Trace
from tensordrift.pairing.traces import OpPair, Paired


@dataclass(frozen=True, kw_only=True)
class MeasuredPairs(Paired):
    metrics: Mapping[str, Sequence[float | None]]  # columns of `tensors`, an item a pair


def no_trace() -> Trace:
    """The golden's side of a result, which `pair_results` finds in the target's."""
    return Trace([], ordered=False)


def pair_results(results: Trace, _golden: Trace) -> Paired:
    assert isinstance(results, Results)
    goldens = iter(results.goldens)
    ops = [OpPair(op, None, list(zip(op.tensors, islice(goldens, len(op.tensors)), strict=True))) for op in results.ops]
    kept = [*columns.METRICS[results.mode], "NPU max", "Bench max", columns.GRADIENTS_AGREE, *columns.VERDICTS]
    kept = [name for name in kept if name in results.rows[0]]
    records = [
        {"seq": seq, "name": row[columns.NAME], "mode": results.mode, "cells": [(name, row[name]) for name in kept]}
        for seq, row in enumerate(results.rows)
    ]
    return MeasuredPairs(ops, results.ordered, tables={"msprobe_rows": records}, metrics=_metrics(results))


def _metrics(results: Results) -> dict[str, Sequence[float | None]]:
    if results.mode is not Mode.TENSOR:
        return {}
    both = list(zip(results.rows, results.goldens, strict=True))
    return {
        **{ours: [number(row.get(theirs)) for row, _ in both] for theirs, ours in columns.TENSOR_METRICS.items()},
        "rel_l2": [_rel_l2(row, golden) for row, golden in both],
    }


def _rel_l2(row: Row, golden: Tensor | None) -> float | None:
    if golden is None or golden.statistics is None:
        return None
    # NaNs that lie in other places leave both sides the same statistics.
    if row["Cosine"] == columns.ABSENT and math.isnan(golden.statistics.max or 0.0):
        return math.inf
    return relative_error(row, golden.statistics)
