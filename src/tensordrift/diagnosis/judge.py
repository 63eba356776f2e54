"""Judging a run: each tensor against a bound from its dtype."""

from typing import Any

import pyarrow as pa

from tensordrift.diagnosis import completeness
from tensordrift.diagnosis.faults import Fault, Judgement
from tensordrift.metrics.masks import is_mask
from tensordrift.settings import Rules
from tensordrift.tensors import dtypes
from tensordrift.vocabulary import JUDGED, Evidence, Status


def judge(tensors: pa.Table, rules: Rules) -> Judgement:
    statuses, reasons, faults = [], [], []
    for row in tensors.to_pylist():
        status, reason = _judge_row(row, rules) if row["status"] in (None, *JUDGED) else (row["status"], row["reason"])
        statuses.append(status)
        reasons.append(reason)
        if status in (Status.FAULT, Status.SHAPE_MISMATCH):
            kind = "unexplained" if status == Status.FAULT else "shape"
            place = row["source"], row["parent"], row["model"], row["seq"]
            faults.append(Fault(row["step"], row["rank"], row["op"], row["name"], kind, reason or "", *place))
    faults.sort(key=lambda fault: (fault.step, fault.seq))
    judged = pa.array(statuses, pa.string())
    tensors = tensors.set_column(tensors.schema.get_field_index("status"), "status", judged)
    problems = completeness.problems(tensors, rules.max_unpaired)
    return Judgement(judged, pa.array(reasons, pa.string()), faults, problems, [])


def _judge_row(row: dict[str, Any], rules: Rules) -> tuple[Status, str | None]:
    if row["evidence"] in (Evidence.SCALAR, Evidence.CHECKSUM):
        target, golden = (row[f"{side}_value"] or row[f"{side}_checksum"] for side in ("target", "golden"))
        if target == golden:
            return Status.IDENTICAL, None
        if row["dtype"] == row["golden_dtype"] == "float" and is_mask(float(target), float(golden), 0, 0):
            return Status.OK, "both are masks"
        return Status.FAULT, f"{target} against {golden}"
    if row["n_diff"] == 0:
        return Status.IDENTICAL, None
    limit = rules.margin * max(dtypes.round_off(row["dtype"]), dtypes.round_off(row["golden_dtype"]))
    if row["evidence"] == Evidence.STATISTICS:
        target, golden = (row[f"{side}_norm"] or row[f"{side}_max"] or 0.0 for side in ("target", "golden"))
        error = 0.0 if target == golden else abs(target - golden) / max(abs(target), abs(golden))
    else:
        error = row["rel_l2"]
    return (Status.OK, None) if error <= limit else (Status.FAULT, f"{error:.2%} off; the limit is {limit:.2%}")
