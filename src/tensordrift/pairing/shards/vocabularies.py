"""Megatron pads its vocabulary to a multiple of 128 x ranks, so two layouts of one model may differ in its length."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from tensordrift.errors import UnreadableError
from tensordrift.formats.records import Op, Tensor
from tensordrift.ops.lookup import is_api
from tensordrift.pairing.shards.placing import Case
from tensordrift.pairing.shards.probing import agree
from tensordrift.pairing.shards.sharded_tensors import ShardedTensor
from tensordrift.tensors import dtypes
from tensordrift.tensors.placements import Layout, Shard
from tensordrift.tensors.transforms import crop
from tensordrift.vocabulary import Phase, Role

_Ops = list[tuple[Op, list[Case]]]

_TABLES = (".word_embeddings.", ".output_layer.")
_MULTIPLE = 128  # for each rank
_SAMPLED = 4  # places along each other dim of the logits
_FLOAT32_NOISE = 16 * dtypes.round_off("float32")
_AFTER_LOSS = "it follows from a loss over a vocabulary that each side pads differently"


@dataclass(frozen=True)
class Padding:
    """The two lengths of the vocabulary, and the axis that cuts it."""

    target: int
    golden: int
    axis: str

    @classmethod
    def of(cls, ops: _Ops) -> "Padding | None":
        """Return the padding, if a table that is declared to be cut by rows has a few more on one side."""
        for case in (case for _, cases in ops for case in cases if case.golden and _is_table(case)):
            assert case.golden
            axis = next((axis for axis, how in (*case.fixed, *case.golden_fixed) if how == Shard(0)), None)
            sides = case.target, case.golden
            ours, theirs = (side.shape(side.effective(((axis or "", Shard(0)),))) for side in sides)
            if axis and ours and theirs and ours[1:] == theirs[1:] and not case.lost:
                ranks = max(side.grid.sizes.get(axis, 1) for side in sides)
                return cls(ours[0], theirs[0], axis) if 0 < abs(ours[0] - theirs[0]) < _MULTIPLE * ranks else None
        return None

    def removed(self, ops: _Ops, is_trained: bool, problems: list[str], notes: list[str]) -> _Ops:
        """Return the ops with the words that both sides have. If others bear on the loss, what follows is skipped."""
        dims = self._dims(ops)
        logits = [(op, case) for op, cases in ops for case in cases if id(case) in dims and not _is_table(case)]
        lengths = f"The target pads the vocabulary to {self.target:,} and the golden to {self.golden:,}"
        kept = _before_loss(ops, dims, is_trained) if logits and self._bears_on_loss(logits, dims) else ops
        if sum(len(cases) for _, cases in kept) < sum(len(cases) for _, cases in ops):
            problems.append(
                f"{lengths}, and the padding counts in the loss. So the loss, the gradients and any later steps were "
                "not compared. Pad both alike, with Megatron's --make-vocab-size-divisible-by."
            )
        else:
            notes.append(f"{lengths}. The first {min(self.target, self.golden):,} were compared.")
        return [(op, [self._cut(c, dims[id(c)]) if id(c) in dims else c for c in cases]) for op, cases in kept]

    def _dims(self, ops: _Ops) -> dict[int, int]:
        """Return the vocabulary's dim, by the identity of each case that has one."""
        found, sizes = {}, set()
        for op, cases in ops:
            for case in cases:
                if not (case.golden and (ours := case.target.lead.shape) and (theirs := case.golden.lead.shape)):
                    continue
                dims = [dim for dim in range(min(len(ours), len(theirs))) if self._spans(case, dim)]
                if dims and _TABLES[1] in op.name and op.phase is Phase.FORWARD and case.target.lead.slot == "output.0":
                    sizes.add(math.prod(ours))
                if dims and _is_table(case):
                    found[id(case)] = dims[0]
                elif dims and math.prod(ours) in sizes and not self._is_copied(case):
                    found[id(case)] = dims[-1]
        return found

    def _spans(self, case: Case, dim: int) -> bool:
        sides = (case.target, self.target), (case.golden, self.golden)
        return all(side and self._layout(side, dim, length) is not None for side, length in sides)

    def _is_copied(self, case: Case) -> bool:
        """Return whether the tensor only happens to have the shape of a shard of the logits."""
        if not case.golden or case.target.lead.shape != case.golden.lead.shape:
            return False
        lines = (side.along(self.axis) for side in (case.target, case.golden) if self.axis in side.grid.sizes)
        return all(agree(pieces) for pieces in lines if pieces)

    def _layout(self, side: ShardedTensor, dim: int, length: int) -> Layout | None:
        """Return the cut that makes this dim the vocabulary, which is none for gathered logits; or None."""
        held = (side.lead.shape or ())[dim]
        if held == length:
            return ()
        return ((self.axis, Shard(dim)),) if held * side.grid.sizes.get(self.axis, 1) == length else None

    def _cut(self, case: Case, dim: int) -> Case:
        assert case.golden
        target, fixed = self._shortened(case.target, case.fixed, dim, self.target)
        golden, golden_fixed = self._shortened(case.golden, case.golden_fixed, dim, self.golden)
        return replace(case, target=target, fixed=fixed, golden=golden, golden_fixed=golden_fixed)

    def _shortened(self, side: ShardedTensor, fixed: Layout, dim: int, length: int) -> tuple[ShardedTensor, Layout]:
        layout, pieces = self._layout(side, dim, length) or (), {}
        for rank, piece in side.pieces.items():
            start = side.grid.coordinates[rank][self.axis] * (side.lead.shape or ())[dim] if layout else 0
            pieces[rank] = _first(piece, dim, max(min(self.target, self.golden) - start, 0))
        return replace(side, pieces=pieces), (*layout, *(entry for entry in fixed if entry[0] != self.axis))

    def _bears_on_loss(self, logits: Sequence[tuple[Op, Case]], dims: dict[int, int]) -> bool:
        """Return whether the extra words take more of the probability than rounding hides.

        The gradient of the logits shows that best, as the loss may mask them. Without values, all words count alike.
        """
        firsts = {op.phase: case for op, case in reversed(logits) if not is_api(op.type)}
        measured = (
            self._share(firsts[p], dims[id(firsts[p])], p) for p in (Phase.BACKWARD, Phase.FORWARD) if p in firsts
        )
        shorter, longer = sorted((self.target, self.golden))
        share = next((each for each in measured if math.isfinite(each)), 1 - shorter / longer)
        sides = logits[0][1].target, logits[0][1].golden
        return share > max(_FLOAT32_NOISE, *(dtypes.round_off(side.lead.dtype) for side in sides if side))

    def _share(self, case: Case, dim: int, phase: Phase) -> float:
        """Return the extra words' share of the probability, in a few tokens; NaN if those do not tell."""
        shorter, longer = sorted((self.target, self.golden))
        side = case.target if self.target == longer else case.golden
        if not (side and (view := side.whole(self._layout(side, dim, longer) or ()).view)):
            return math.nan
        box = [slice(0 if at == dim else max(size - _SAMPLED, 0), size) for at, size in enumerate(view.shape)]
        try:
            values = np.moveaxis(np.asarray(view.read(tuple(box))).astype(float), dim, -1)
        except UnreadableError:  # measuring will meet it again, and report it
            return math.nan
        with np.errstate(all="ignore"):
            weights = np.abs(values) if phase is Phase.BACKWARD else np.exp(values - values.max(-1, keepdims=True))
            return float(weights[..., shorter:].sum() / weights.sum())


def _is_table(case: Case) -> bool:
    lead = case.target.lead
    return lead.slot.endswith("weight") and len(lead.shape or ()) == 2 and any(name in lead.name for name in _TABLES)


def _first(piece: Tensor, dim: int, count: int) -> Tensor:
    """Return the piece with at most so many items along a dim."""
    if not piece.shape or dim >= len(piece.shape) or piece.shape[dim] <= count:
        return piece
    shape = (*piece.shape[:dim], count, *piece.shape[dim + 1 :])
    view = piece.view and crop(piece.view, tuple([slice(0, size) for size in shape]))
    return piece._replace(shape=shape, view=view, statistics=None, checksum=None)


def _before_loss(ops: _Ops, dims: dict[int, int], is_trained: bool) -> _Ops:
    """Return the ops, in which the real numbers that follow from a loss are skipped. After an update, all do."""
    found, is_after = [], False

    def follows(op: Op, case: Case) -> bool:
        if is_trained or op.phase is Phase.BACKWARD:
            return True
        return is_after and case.target.lead.role is not Role.PARAMETER and (is_api(op.type) or id(case) not in dims)

    for op, cases in ops:
        own = [case for case in cases if id(case) in dims]
        is_after &= not (op.phase is Phase.FORWARD and any(map(_is_table, own)))  # the next micro-batch
        lost = {c.target.lead.name for c in cases if follows(op, c) and not dtypes.is_discrete(c.target.lead.dtype)}
        tensors = [t._replace(skip=_AFTER_LOSS, is_unwanted=True) if t.name in lost else t for t in op.tensors]
        found.append((op._replace(tensors=tensors), [case for case in cases if case.target.lead.name not in lost]))
        is_after |= not all(map(_is_table, own))
    return found
