"""How much of a run was recomputed, and how large a fault could hide in the rest."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from tensordrift.columns import among, flags, numbers
from tensordrift.diagnosis.arrays import Numbers, changes, narrow
from tensordrift.vocabulary import Role

COLUMNS = ("step", "rank", "op_seq", "role", "local_ratio", "limit_rel_l2")  # of `tensors`, that it is made from


@dataclass(frozen=True)
class Coverage:
    ops: int  # that have a result
    recomputed: int
    typical_limit: float | None  # of the other ops' results, against the golden
    largest_limit: float | None

    def __str__(self) -> str:
        return f"{self.recomputed:,} of {self.ops:,} ops were checked by computing them again from their inputs"


class Covered:
    """The ops of a judged run, whose rows are added a piece at a time."""

    def __init__(self) -> None:
        self._ops = self._recomputed = 0
        self._limits: list[Numbers] = []
        self._last = np.zeros((0, 5))  # the results of the last op, which may go on in the next piece

    def add(self, tensors: pa.Table) -> None:
        results = tensors.select(COLUMNS).filter(among(tensors["role"], Role.OUTPUT, Role.GRADIENT))
        if len(results) and not results["op_seq"].null_count:
            places = (numbers(results[name], -1) for name in ("step", "rank", "op_seq"))
            own = np.column_stack([*places, flags(results["local_ratio"].is_valid()), numbers(results["limit_rel_l2"])])
            rows = np.concatenate([self._last, own])
            last = np.flatnonzero(changes(*rows.T[:3]))[-1]
            self._count(rows[:last])
            self._last = rows[last:].copy()

    def coverage(self) -> Coverage | None:
        """Return the coverage; or None if the run has no ops, as a checkpoint has not."""
        self._count(self._last)
        self._last = self._last[:0]
        if not self._ops:
            return None
        limits = np.concatenate(self._limits)
        sizes = (float(np.median(limits, overwrite_input=True)), float(limits.max())) if len(limits) else (None, None)
        return Coverage(self._ops, self._recomputed, *sizes)

    def _count(self, rows: Numbers) -> None:
        if len(rows):
            starts, is_recomputed = np.flatnonzero(changes(*rows.T[:3])), rows[:, 3] > 0
            limits = np.fmax.reduceat(np.where(is_recomputed, np.nan, rows[:, 4]), starts)
            self._ops += len(starts)
            self._recomputed += int(np.logical_or.reduceat(is_recomputed, starts).sum())
            self._limits.append(narrow(limits[limits > 0]))
