"""The Python interface."""

from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

from tensordrift.diagnosis.faults import Fault
from tensordrift.files import StrPath
from tensordrift.pipeline import direct
from tensordrift.pipeline.request import Request
from tensordrift.reports.summary import Summary
from tensordrift.store import parquet

if TYPE_CHECKING:
    import pandas as pd


class Result:
    """A stored run. `verdict` is "pass", "fail" or "incomplete"; only a pass is true in a condition."""

    def __init__(self, summary: Summary) -> None:
        self.run_id: str = summary.run_id
        self.verdict: str = summary.verdict.value
        self.counts: dict[str, int] = summary.counts
        self.first_fault: Fault | None = summary.first_fault
        self.problems: list[str] = summary.problems
        self._store = summary.store

    @cached_property
    def tensors(self) -> "pd.DataFrame":
        """A row for every tensor of either side. pandas shows both NULL and NaN as NaN; SQL tells them apart."""
        return self._frame("tensors")

    @cached_property
    def faults(self) -> "pd.DataFrame":
        """A row for every place where error is born, the first fault first."""
        return self._frame("faults")

    def __bool__(self) -> bool:
        return self.verdict == "pass"

    def __repr__(self) -> str:
        fault = self.first_fault
        why = f": {fault.op} (step {fault.step}, rank {fault.rank}): {fault.detail}" if fault else ""
        return f"<Result {self.run_id} {self.verdict}{why or ''.join(f': {text}' for text in self.problems[:1])}>"

    def _frame(self, table: str) -> "pd.DataFrame":
        frame: pd.DataFrame = parquet.read(self._store, self.run_id, table).to_pandas()
        return frame


def compare(
    target: StrPath,
    golden: StrPath,
    *,
    config: StrPath | Mapping[str, Any] | None = None,
    store: StrPath | None = None,
    name: str | None = None,
    labels: Mapping[str, str] | None = None,
    **options: Any,
) -> Result:
    """Compare two dumps as `tensordrift compare --direct` does, and store the run.

    `config` is a YAML file of settings, or a mapping of the same shape. `options` are the command's other flags, such
    as `noise_run`, `fusion_rules` and `kl`; `steps`, `ranks`, `ops`, `mapping` and `plugins` take one value or several.
    Raises InputError if it cannot run.
    """
    request = Request.of(target, golden, config=config, store=store, name=name, labels=labels, **options)
    return Result(direct.compare(request))
