"""The table of `msprobe compare` for one rank: its columns, with our metrics and verdicts."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tensordrift.formats.msprobe import result_columns as columns
from tensordrift.formats.msprobe.listings import Listing, Listings
from tensordrift.formats.msprobe.result_columns import ABSENT, Mode
from tensordrift.vocabulary import Evidence, Status

Row = Mapping[str, Any]  # of `tensors`

NEEDED = ("step", "rank", "seq", "op", "role", "name", "golden_name", "dtype", "evidence", "status", "reason")
_UNSUPPORTED = "unsupported"
_UNMATCHED = Listing(statistics=(ABSENT,) * 4, file=ABSENT)
_RESULTS = {
    **dict.fromkeys((Status.FAULT, Status.SHAPE_MISMATCH), "error"),
    **dict.fromkeys((Status.INHERITED, Status.ONLY_TARGET, Status.UNREADABLE), "warning"),
}


@dataclass(frozen=True)
class RankResult:
    rows: Sequence[Row]  # those that the target has
    target: Listings
    golden: Listings
    stacks: Mapping[str, Sequence[Any]]  # by op
    details: Mapping[int, str]  # of the faults, by `seq`

    @property
    def mode(self) -> Mode:
        if any(row["evidence"] == Evidence.CHECKSUM for row in self.rows):
            return Mode.MD5
        return Mode.TENSOR if self.target.has_files and self.golden.has_files else Mode.STATISTICS

    def header(self) -> list[str]:
        mode = self.mode
        return [
            *columns.OF_SIDES,
            *columns.METRICS[mode],
            *columns.STATISTICS * (mode is not Mode.MD5),
            *(columns.GRADIENTS_AGREE, "Result", "Err_message"),
            *["NPU_Stack_Info"] * bool(self.stacks),
            *["Data_name"] * (mode is Mode.TENSOR),
        ]

    def lines(self) -> Iterator[list[Any]]:
        mode, op = self.mode, None
        for row in self.rows:
            ours = self.target.by_name.get(row["name"], Listing())
            theirs = self.golden.by_name.get(row["golden_name"], Listing()) if row["golden_name"] else _UNMATCHED
            stack = ABSENT if row["op"] == op else str(self.stacks.get(row["op"], ABSENT))
            op = row["op"]
            yield [
                *(row["name"], row["golden_name"] or ABSENT),
                *(cell for both in zip(ours[:3], theirs[:3], strict=True) for cell in both),
                *_metrics(mode, row, ours, theirs),
                *(map(spelled, (*ours.statistics, *theirs.statistics)) if mode is not Mode.MD5 else ()),
                ours.requires_grad == theirs.requires_grad,
                *self._verdict(row),
                *[stack] * bool(self.stacks),
                *[str([ours.file, theirs.file])] * (mode is Mode.TENSOR),
            ]

    def _verdict(self, row: Row) -> tuple[str, str]:
        result = _RESULTS.get(row["status"], "pass")
        why = ": ".join(filter(None, [result, row["status"], self.details.get(row["seq"]) or row["reason"]]))
        return result, json.dumps([why] * (result != "pass"), ensure_ascii=False)


def spelled(value: Any) -> Any:
    if isinstance(value, float) and not math.isfinite(value):
        return "Nan" if math.isnan(value) else str(value)
    return "None" if value is None else value


def _metrics(mode: Mode, row: Row, ours: Listing, theirs: Listing) -> Sequence[Any]:
    count = len(columns.METRICS[mode])
    if mode is Mode.MD5:
        return ours.checksum, theirs.checksum
    if mode is Mode.STATISTICS:
        if theirs is _UNMATCHED:
            return [ABSENT] * count
        differences, relative = zip(*map(_change, ours.statistics, theirs.statistics), strict=True)
        return *differences, *relative
    if row["status"] == Status.SHAPE_MISMATCH:
        return ["shape unmatched"] * count
    if row["n_nonfinite_diff"]:
        return [ABSENT] * count
    if not row["n"]:
        return [_UNSUPPORTED] * count
    return [spelled(math.nan if row[name] is None else row[name]) for name in columns.TENSOR_METRICS.values()]


def _change(target: Any, golden: Any) -> tuple[Any, Any]:
    """Return the difference in one statistic, and that as a percentage."""
    if str(target) == str(golden):
        return 0, 0
    if not all(type(value) is float or (type(value) is int and abs(value) < 1e308) for value in (target, golden)):
        return "Diff", "Diff"
    difference = target - golden
    if isinstance(difference, float) and not math.isfinite(difference):
        return spelled(difference), spelled(difference)
    return difference, f"{abs(difference / golden) * 100}%" if golden else "inf"
