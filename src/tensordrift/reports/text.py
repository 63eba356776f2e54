"""Wording that the terminal and Markdown summaries share."""

import re
from typing import Any

from tensordrift.diagnosis.faults import Fault
from tensordrift.diagnosis.verdict.wording import percent
from tensordrift.reports.console import counted
from tensordrift.reports.summary import Summary
from tensordrift.vocabulary import Evidence, Kind, Status

WORST_TITLE = "Tensors with the largest errors"
WORST_HEADER = ("step", "rank", "relative L2 error", "cosine", "max abs error", "finding", "tensor")
_STATUSES: dict[str, str] = {
    Status.IDENTICAL: "identical",
    Status.OK: "within tolerance",
    Status.FAULT: "wrong where a fault begins",
    Status.INHERITED: "affected by an earlier error",
    Status.SHAPE_MISMATCH: "of another shape",
    Status.ONLY_TARGET: "only in the target",
    Status.ONLY_GOLDEN: "only in the golden",
    Status.SKIPPED: "skipped",
    Status.UNREADABLE: "unreadable",
}
_EVIDENCE: dict[str, str] = {
    Evidence.VALUES: "element by element",
    Evidence.STATISTICS: "by statistics only",
    Evidence.CHECKSUM: "by checksum only",
    Evidence.SCALAR: "as plain values, such as an op's arguments",
    Evidence.SHAPE: "by shape only",
    Evidence.IMPORTED: "by msprobe's metrics",
    Evidence.FORMULA: "only with the op's formula",
}
_KINDS: dict[str, str] = {
    Kind.SCALED: "the values are multiplied by a constant factor",
    Kind.OFFSET: "a constant is added to the values",
    Kind.CONSTANT: "all elements have the same value",
    Kind.TRANSPOSED: "the values are right, but two axes are swapped",
    Kind.REORDERED: "the values are right, but in another order",
    Kind.LOCALISED: "only some rows, channels or elements are wrong",
    Kind.NONFINITE: "NaN or Inf first appears here",
    Kind.PARAMETER: "a weight differs",
    Kind.ARGUMENT: "an argument of the op differs",
    Kind.INPUTS_DIFFER: "the two runs were given different inputs",
    Kind.SHAPE: "the shapes differ",
    Kind.REPLICA_DRIFT: "copies of a tensor that should be equal differ",
    Kind.MISSING_REDUCTION: "the ranks' partial results were not added up",
    Kind.MISSING: "the target lacks a key of the golden",
    Kind.UNEXPECTED: "the target has a key that the golden lacks",
    Kind.PRECISION: "the op computes in too low a precision",
    Kind.FORMULA: "the op computes a different formula",
    Kind.OPTIMIZER: "the weights were updated wrongly",
    Kind.UNEXPLAINED: "the error fits no known pattern",
}
_TO_ORDER = "Number one side's files as they are written, as in 007_attn."


def headline(summary: Summary) -> str:
    if summary.fault_count:
        return counted(summary.fault_count, "fault") + ("; which came first is not known" if summary.rival else "")
    if summary.problems:
        return f"no fault found, but not everything was {'compared' if summary.golden else 'checked'}"
    if summary.left_out and (count := sum(summary.left_out.wanted.values())) > sum(summary.evidence.values()):
        return f"no fault found, but {count:,} of {sum(summary.counts.values()):,} tensors were left out"
    if not summary.golden:
        return "there is no NaN, and every op that was recomputed is right"
    return "the target agrees with the golden" + ", as far as its quantisation allows" * bool(summary.grids)


def findings(summary: Summary) -> list[tuple[str, str]]:
    """The first fault, and what else keeps the run from passing."""
    fault = _fault_facts(summary.first_fault, summary.rival) if summary.first_fault else []
    return [*fault, *(("Incomplete", problem) for problem in summary.problems)]


def _place(fault: Fault) -> str:
    rank = "" if fault.rank is None else f", rank {fault.rank}"
    return f"step {fault.step}{rank}" + (f", model {fault.model}" if fault.model else "")


def _fault_facts(fault: Fault, rival: str | None) -> list[tuple[str, str]]:
    facts = {
        "A fault" if rival else "First fault": f"{fault.op or 'no op is to blame'}  ({_place(fault)})",
        "Kind": f"{fault.kind} ({_KINDS[fault.kind]})",
        "Evidence": fault.detail,
        "Tensor": fault.tensor if fault.tensor != fault.op else None,
        "Inside": fault.module,
        "Source": fault.source,
        "Order": rival and f"{rival} is off too, and may have been computed earlier. {_TO_ORDER}",
    }
    return [(label, value) for label, value in facts.items() if value]


def run_facts(summary: Summary) -> list[tuple[str, str]]:
    """Return what was compared and how, as labelled lines."""
    statuses = ", ".join(f"{count:,} {_STATUSES[status]}" for status, count in summary.counts.items())
    ways = "; ".join(f"{counted(count, 'tensor')} {_EVIDENCE[way]}" for way, count in summary.evidence.items())
    facts = {
        "Logits": summary.distributions,
        "Tensors": f"{sum(summary.counts.values()):,} in all: {statuses}" if statuses else "none",
        "Compared": summary.golden and (ways or "nothing"),
        "Left out": summary.left_out,
        "Recomputed": summary.coverage,
        "Blind spot": _blind_spot(summary),
        **dict(summary.grids),
        "Allowances": _allowances(summary.excused),
    }
    return [(label, str(value)) for label, value in facts.items() if value]


def _blind_spot(summary: Summary) -> str | None:
    """Return how large a fault could have been missed. After a fault, the limits only reflect its size."""
    found = summary.coverage
    if summary.fault_count or not found or found.typical_limit is None or found.largest_limit is None:
        return None
    sizes = f"{percent(found.typical_limit)} in a typical op, and {percent(found.largest_limit)} in the worst case"
    return f"in outputs that were not recomputed, random error would pass up to {sizes}"


def _allowances(excused: dict[str, int]) -> str | None:
    causes = ", ".join(f"{name} ({counted(count, 'tensor')})" for name, count in excused.items())
    return f"larger errors were accepted where they have a known, harmless cause: {causes}" if excused else None


def paths(summary: Summary) -> list[tuple[str, str]]:
    return [("Target", summary.target), *([("Golden", summary.golden)] if summary.golden else [])]


def short_commit(commit: str) -> str:
    """Return the start of a hash, or else the whole text, which may be a tag."""
    return commit[:10] if re.fullmatch("[0-9a-f]{40,64}", commit) else commit


def commit_range(last_good: str | None, first_bad: str | None) -> str | None:
    """Return where a failure began, as a range that `git log` takes if there is one."""
    if not first_bad:
        return None
    if not last_good:
        return f"{short_commit(first_bad)} or earlier: no good commit is known"
    if last_good == first_bad:
        return f"{short_commit(first_bad)}, which also passed: something else has changed"
    return f"{short_commit(last_good)}..{short_commit(first_bad)} (last good..first bad)"


def worst_rows(summary: Summary) -> list[list[Any]]:
    return [
        [
            *(row["step"], row["rank"], percent(row["rel_l2"]), row["cosine"], row["max_abs_err"]),
            *(_STATUSES[row["status"]], row["name"]),
        ]
        for row in summary.worst
    ]
