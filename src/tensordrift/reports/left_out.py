"""How many tensors of a run were not compared, and why."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from tensordrift.reports.console import counted
from tensordrift.vocabulary import IGNORED, NO_DATA, Status

_OTHERS_SHOWN = 2
_UNPAIRED = {Status.ONLY_TARGET: "that only the target has", Status.ONLY_GOLDEN: "that only the golden has"}


@dataclass(frozen=True)
class LeftOut:
    wanted: dict[str, int]  # by cause: tensors that could have been compared
    by_rule: dict[str, int]  # by reason: those that hold nothing to compare, such as None or a fused op's inner tensor

    def __str__(self) -> str:
        parts = [f"{counted(count, 'tensor')} {cause}" for cause, count in self.wanted.items()]
        if self.by_rule:
            commonest = [reason for reason, _ in Counter(self.by_rule).most_common(_OTHERS_SHOWN)]
            reasons = "; ".join([*commonest, *["and other reasons"] * (len(self.by_rule) > _OTHERS_SHOWN)])
            parts.append(f"{counted(sum(self.by_rule.values()), 'tensor')} with nothing to compare ({reasons})")
        return ", ".join(parts)


def left_out(statuses: Mapping[str, int], skipped: Mapping[str | None, int]) -> LeftOut | None:
    """Return what a judged run left out, or None if nothing. `skipped` counts the rows of that status by reason.

    What cannot be read is a problem, and told as one.
    """
    wanted, by_rule = Counter[str](), Counter[str]()
    for reason, count in skipped.items():
        if reason and reason.startswith(IGNORED):
            wanted["ignored by the mapping"] += count
        elif reason in NO_DATA:
            wanted["skipped for lack of data"] += count
        else:
            by_rule[reason or ""] += count
    wanted.update({_UNPAIRED[Status(status)]: count for status, count in statuses.items() if status in _UNPAIRED})
    return LeftOut(wanted, by_rule) if wanted or by_rule else None
