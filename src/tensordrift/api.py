"""The Python interface."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from functools import cached_property
from typing import TYPE_CHECKING, Any

from tensordrift.files import StrPath
from tensordrift.pipeline import compare as pipeline
from tensordrift.pipeline.checkpoint import CheckpointRequest, check
from tensordrift.pipeline.request import Request
from tensordrift.reports.progress import no_progress
from tensordrift.reports.summary import Summary
from tensordrift.settings import with_flags
from tensordrift.store import parquet

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, kw_only=True)
class FirstFault:
    """The columns of `faults` that have these names."""

    step: int
    rank: int | None
    op: str | None
    tensor: str
    kind: str
    detail: str
    module: str | None
    source: str | None


class Result:
    """A stored run of `compare` or `checkpoint`. `verdict` is "pass", "fail" or "incomplete"; only a pass is true."""

    def __init__(self, summary: Summary) -> None:
        self.run_id: str = summary.run_id
        self.verdict: str = summary.verdict.value
        self.counts: dict[str, int] = summary.counts
        self.first_fault: FirstFault | None = None
        self.problems: list[str] = summary.problems
        self.notes: list[str] = summary.notes
        self._store = summary.store
        if fault := summary.first_fault:
            self.first_fault = FirstFault(**{field.name: getattr(fault, field.name) for field in fields(FirstFault)})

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
        why = self.problems[:1]
        if fault := self.first_fault:
            why = [f"{fault.op or fault.tensor} (step {fault.step}, rank {fault.rank})", fault.detail]
        return f"<Result {self.run_id} {': '.join([self.verdict, *why])}>"

    def _frame(self, table: str) -> "pd.DataFrame":
        frame: pd.DataFrame = parquet.read(self._store, self.run_id, table).to_pandas()
        return frame


def compare(
    target: StrPath,
    golden: StrPath,
    *,
    steps: int | Iterable[int] | None = None,
    ranks: int | Iterable[int] | None = None,
    mapping: StrPath | Iterable[StrPath] | None = None,
    noise_run: StrPath | None = None,
    shards: StrPath | None = None,
    fusion_rules: StrPath | None = None,
    quant_rules: StrPath | None = None,
    unfused_rules: StrPath | None = None,
    ops: str | int | Iterable[str | int] | None = None,
    pairs_only: bool = False,
    recompute: bool | None = None,
    kl: bool = False,
    plugins: StrPath | Iterable[StrPath] | None = None,
    save_converted: StrPath | None = None,
    config: StrPath | Mapping[str, Any] | None = None,
    name: str | None = None,
    labels: Mapping[str, str] | None = None,
    store: StrPath | None = None,
) -> Result:
    """Return the stored run of comparing two dumps, as `tensordrift compare --direct` does.

    The keywords are that command's flags. `config` is a YAML file of settings, or a mapping of the same shape.
    Raises InputError if it cannot run.
    """
    given: dict[str, Any] = locals() | {"config": with_flags(config, recompute=recompute)}
    del given["recompute"]
    return Result(pipeline.compare(Request.of(**given), no_progress))


def checkpoint(
    target: StrPath,
    golden: StrPath,
    *,
    mapping: StrPath | Iterable[StrPath] | None = None,
    aoa: StrPath | None = None,
    aoa_reverse: bool = False,
    keys_only: bool = False,
    config: StrPath | Mapping[str, Any] | None = None,
    name: str | None = None,
    labels: Mapping[str, str] | None = None,
    store: StrPath | None = None,
) -> Result:
    """Return the stored run of checking two checkpoints, as `tensordrift checkpoint --direct` does.

    The keywords are that command's flags. Raises InputError if it cannot run.
    """
    return Result(check(CheckpointRequest.checked(**locals()), no_progress))
