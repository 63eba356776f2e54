"""Batches of work. Small tensors are packed into batches; big ones are spread over several."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from tensordrift.runtime import scratch
from tensordrift.runtime.budget import Budget
from tensordrift.runtime.plans import Plan

_OPENING = 128 << 10  # opening a pair of files takes about as long as reading this many bytes
_SMALLEST = 64 << 20  # a smaller batch costs more to hand out than it gains
_ROUNDS = 4  # batches a worker, so that all finish at about the same time
_WORTH_A_ROUND = 512 << 20  # a quarter of a second; for less, recording another task in Prefect costs more
_MOST_BATCHES = 1000  # Prefect's server records some twenty tasks a second

# A piece is the chunks from `start` to `stop` of one job.
_PIECE = np.dtype([(name, np.int64) for name in ("plan", "job", "start", "stop", "bytes")])
Pieces = NDArray[np.void]


@dataclass(frozen=True)
class Batch:
    """Pieces that one worker does in one go. Their list is in a file."""

    folder: Path
    name: str
    bytes: int

    @classmethod
    def of(cls, folder: Path, name: str, pieces: Pieces) -> "Batch":
        batch = cls(folder, name, sum(pieces["bytes"].tolist()))
        scratch.save(batch.file("pieces"), pieces)
        return batch

    def file(self, kind: str) -> Path:
        return self.folder / f"{kind}-{self.name}"

    def pieces(self) -> Pieces:
        pieces: Pieces = scratch.load(self.file("pieces"))
        return pieces


def make_batches(plans: Sequence[Plan], budget: Budget, may_cut: bool, opening: int = _OPENING) -> list[Batch]:
    """Return the plans' jobs in batches of about one size. Without `may_cut`, a big job stays whole."""
    whole = np.concatenate([np.zeros(0, _PIECE), *map(_whole, plans)])
    limit = batch_limit(sum(whole["bytes"].tolist()) + len(whole) * opening, budget)
    pieces = _with_big_ones_cut(whole, limit) if may_cut else whole
    return [
        Batch.of(plans[0].folder, str(number), packed) for number, packed in enumerate(_pack(pieces, limit, opening), 1)
    ]


def in_step(stages: Sequence[Sequence[Batch]]) -> list[Batch]:
    """Return several stages' batches in one order. Each follows those of the first that begin before its middle."""
    places: dict[Batch, float] = {}
    for number, batches in enumerate(stages):
        ends = np.cumsum([0.0, *(batch.bytes + 1 for batch in batches)])
        shares = ((ends[:-1] + ends[1:]) / 2 if number else ends[:-1]) / max(ends[-1], 1)
        places.update(zip(batches, shares.tolist(), strict=True))
    return sorted(places, key=places.__getitem__)


def batch_limit(total: int, budget: Budget) -> int:
    """Return the bytes of one batch, and so the size from which a tensor is big: at most a worker's share of memory.

    Only a run that would need too many batches goes above that. It is safe, as workers read a chunk at a time.
    """
    rounds = min(max(total // (budget.slots * _WORTH_A_ROUND), 1), _ROUNDS)
    balanced = max(total // (budget.slots * rounds), _SMALLEST)
    # Free memory wavers, and a rerun can resume only if it cuts the same batches.
    share = 1 << max(budget.per_worker.bit_length() - 1, 0)
    return max(min(balanced, share), total // _MOST_BATCHES, 1)


def _whole(plan: Plan) -> Pieces:
    sizes = plan.sizes()
    pieces = np.zeros(len(sizes), _PIECE)
    pieces["plan"], pieces["job"] = plan.number, np.arange(len(sizes))
    pieces["stop"], pieces["bytes"] = sizes["chunks"], sizes["bytes"]
    return pieces


def _with_big_ones_cut(whole: Pieces, limit: int) -> Pieces:
    is_big = whole["bytes"] > limit
    parts = [part for piece in whole[is_big].tolist() for part in _cut(piece, limit)]
    pieces: Pieces = np.concatenate([whole[~is_big], np.array(parts, _PIECE)])
    return pieces[np.lexsort((pieces["job"], pieces["plan"]))]


def _cut(piece: tuple[int, ...], limit: int) -> Iterator[tuple[int, ...]]:
    plan, job, _, chunks, size = piece
    step = max(limit * chunks // size, 1)
    for start in range(0, chunks, step):
        stop = min(start + step, chunks)
        yield plan, job, start, stop, size * stop // chunks - size * start // chunks


def _pack(pieces: Pieces, limit: int, opening: int) -> Iterator[Pieces]:
    before = np.cumsum(np.append(0.0, pieces["bytes"] + opening))
    start = 0
    while start < len(pieces):
        stop = max(int(np.searchsorted(before, before[start] + limit + opening, "right")) - 1, start + 1)
        yield pieces[start:stop]
        start = stop
