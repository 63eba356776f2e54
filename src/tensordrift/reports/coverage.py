"""How much of a run was recomputed, and how large a fault could hide in the rest."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from tensordrift.columns import among, flags, numbers
from tensordrift.diagnosis.arrays import changes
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


def coverage(tensors: pa.Table) -> Coverage | None:
    """Return the coverage of a judged run; or None if it has no ops, as a checkpoint has not."""
    results = tensors.select(COLUMNS).filter(among(tensors["role"], Role.OUTPUT, Role.GRADIENT))
    if not len(results) or results["op_seq"].null_count:
        return None
    starts = np.flatnonzero(changes(*(numbers(results[name], -1) for name in ("step", "rank", "op_seq"))))
    is_recomputed = flags(results["local_ratio"].is_valid())
    limits = np.fmax.reduceat(np.where(is_recomputed, np.nan, numbers(results["limit_rel_l2"])), starts)
    limits = limits[limits > 0]
    sizes = (float(np.median(limits)), float(limits.max())) if len(limits) else (None, None)
    return Coverage(len(starts), int(np.logical_or.reduceat(is_recomputed, starts).sum()), *sizes)
