"""Stage 3: split the work by size. Small tensors are packed into batches; big ones are spread over several."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from tensordrift.pipeline import scratch
from tensordrift.pipeline.budget import Budget
from tensordrift.pipeline.pair import UnitPlan
from tensordrift.pipeline.run import Run

_OPENING = 1 << 20  # opening a pair of files takes about as long as reading this many bytes
_SMALLEST = 64 << 20  # a smaller batch costs more to hand out than it gains
_ROUNDS = 4  # batches a worker, so that all finish at about the same time
_MOST_BATCHES = 1000  # Prefect's server records some twenty tasks a second


class Piece(NamedTuple):
    """A run of chunks of one job."""

    unit: int
    job: int
    start: int
    stop: int
    bytes: int


@dataclass(frozen=True)
class Batch:
    """Pieces that one worker measures in one go. Their list is in a file."""

    folder: Path
    name: str
    bytes: int

    @classmethod
    def of(cls, folder: Path, name: str, pieces: Sequence[Piece]) -> "Batch":
        batch = cls(folder, name, sum(piece.bytes for piece in pieces))
        scratch.save(batch.file("pieces"), pieces)
        return batch

    def file(self, kind: str) -> Path:
        return self.folder / f"{kind}-{self.name}"


def split(run: Run, plans: Sequence[UnitPlan]) -> list[Batch]:
    """The KL divergence and plug-ins need all of a tensor in one worker, so with them none is cut."""
    whole = [
        Piece(plan.number, job, 0, chunks, size)
        for plan in plans
        for job, (_, size, chunks) in enumerate(scratch.load(plan.sizes).tolist())
    ]
    limit = batch_limit(sum(piece.bytes + _OPENING for piece in whole), run.budget)
    pieces = (
        whole if run.request.kl or run.request.plugins else (part for piece in whole for part in _cut(piece, limit))
    )
    return [Batch.of(plans[0].folder, str(number), packed) for number, packed in enumerate(_pack(pieces, limit), 1)]


def batch_limit(total: int, budget: Budget) -> int:
    """The bytes of one batch, and so the size from which a tensor is big: at most a worker's share of memory.

    Only a run that would need too many batches goes above that. It is safe, as workers read a chunk at a time.
    """
    balanced = max(total // (budget.slots * _ROUNDS), _SMALLEST)
    # Free memory wavers, and a rerun can resume only if it cuts the same batches.
    share = 1 << max(budget.per_worker.bit_length() - 1, 0)
    return max(min(balanced, share), total // _MOST_BATCHES, 1)


def _cut(piece: Piece, limit: int) -> Iterator[Piece]:
    if piece.bytes <= limit:
        yield piece
        return
    step = max(limit * piece.stop // piece.bytes, 1)
    for start in range(0, piece.stop, step):
        stop = min(start + step, piece.stop)
        size = piece.bytes * stop // piece.stop - piece.bytes * start // piece.stop
        yield Piece(piece.unit, piece.job, start, stop, size)


def _pack(pieces: Iterable[Piece], limit: int) -> Iterator[list[Piece]]:
    packed: list[Piece] = []
    weight = 0
    for piece in pieces:
        if packed and weight + piece.bytes > limit:
            yield packed
            packed, weight = [], 0
        packed.append(piece)
        weight += piece.bytes + _OPENING
    if packed:
        yield packed
