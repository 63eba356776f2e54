"""Wording that the terminal and Markdown summaries share."""

import re
from typing import Any

from tensordrift.diagnosis.faults import Fault
from tensordrift.reports.console import counted
from tensordrift.reports.summary import Summary

WORST_HEADER = ("step", "rank", "status", "rel_l2", "cosine", "max_abs_err", "name")
_TO_ORDER = "Number one side's files as they are written, as in 007_attn."


def headline(summary: Summary) -> str:
    if summary.fault_count:
        return counted(summary.fault_count, "fault") + ("; which came first is not known" if summary.rival else "")
    if summary.problems:
        return f"no fault found, but not everything was {'compared' if summary.golden else 'checked'}"
    if summary.left_out and (count := sum(summary.left_out.wanted.values())) > sum(summary.evidence.values()):
        return f"no fault found, but {count:,} of {sum(summary.counts.values()):,} tensors were left out"
    return "the target agrees with the golden" if summary.golden else "no NaN, and no recomputed op is off"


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
        "Kind": fault.kind,
        "Evidence": fault.detail,
        "Tensor": fault.tensor if fault.tensor != fault.op else None,
        "Inside": fault.module,
        "Source": fault.source,
        "Order": rival and f"{rival} is off too, and may have been computed earlier. {_TO_ORDER}",
    }
    return [(label, value) for label, value in facts.items() if value]


def run_facts(summary: Summary) -> list[tuple[str, str]]:
    by_evidence = {f"by {word}": count for word, count in summary.evidence.items()}
    excused = [("Allowances", _tally(summary.excused))] if summary.excused else []
    compared = [("Compared", _tally(by_evidence))] if summary.golden else []
    recomputed = [("Recomputed", str(summary.coverage))] if summary.coverage else []
    left_out = [("Left out", str(summary.left_out))] if summary.left_out else []
    logits = [("Logits", summary.distributions)] if summary.distributions else []
    return [*logits, ("Tensors", _tally(summary.counts)), *compared, *left_out, *recomputed, *summary.grids, *excused]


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
    return [[row[name] for name in WORST_HEADER] for row in summary.worst]


def _tally(counts: dict[str, int]) -> str:
    return ", ".join(f"{count:,} {word}" for word, count in counts.items()) or "nothing"
