"""The advisor's summary."""

from collections.abc import Sequence

from tensordrift.compat.msaccucmp.lines import Line
from tensordrift.compat.msaccucmp.results import is_measured
from tensordrift.ops.lookup import is_a
from tensordrift.vocabulary import Status

_LEAST_COSINE = 0.99
_GLOBAL = "Global Consistency"


def advice(lines: Sequence[Line]) -> str:
    kind, line, text = _detect(lines)
    if any(line.row["status"] in (Status.UNREADABLE, Status.ONLY_GOLDEN) for line in lines):
        text += " Some dumps are missing or damaged, so the comparison is incomplete."
    return f"Detection Type: {kind}\nOperator Index: {line.group if line else 'NA'}\nExpert Advice: {text}\n"


def _detect(lines: Sequence[Line]) -> tuple[str, Line | None, str]:
    for line in lines:
        if line.row["overflow"]:
            return "FP16 Overflow", line, f"{line.row['name']} reaches the limit of float16. Cure that first."
    lines = [line for line in lines if is_measured(line) or line.row["status"] == Status.SHAPE_MISMATCH]
    # A cosine is blind to a wrong scale, which the diagnosis is not.
    bad = [line for line in lines if _is_off(line)] or [line for line in lines if line.row["status"] == Status.FAULT]
    for line in bad:
        if is_a(line.row["op_type"], "graph input"):
            return "Input Inconsistent", line, f"The input {line.row['op']} differs. Feed both runs the same data."
    if not bad:
        return _GLOBAL, None, "Every compared tensor agrees. If results still differ, look at the post-processing."
    reach = "reaches the output" if bad[-1] is lines[-1] else "stays inside the network"
    return _GLOBAL, bad[0], f"The error first shows in {bad[0].row['name']}, and {reach}. Look at that op."


def _is_off(line: Line) -> bool:
    """Return whether the cosine is too low, NaN or missing."""
    return line.row["cosine"] is None or not line.row["cosine"] >= _LEAST_COSINE
