"""Sums over ranks. The operand is the inputs of all ranks of the group, one under another."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tensordrift.ops.calls import Call, require
from tensordrift.ops.computations import Computation, blockwise
from tensordrift.ops.formula import Formula
from tensordrift.ops.rounded import Values
from tensordrift.ops.spec import OpSpec, Trait

ALL_REDUCE = "Distributed.all_reduce"


def ring(parts: Values, count: int, divisor: int) -> Values:
    total = parts[:1]
    for rank in range(1, count):  # a ring rounds the sum at every rank
        total = total + parts[rank : rank + 1]
    return total / divisor


@dataclass(frozen=True)
class RankSum(Formula):
    count: int
    is_mean: bool

    @property
    def name(self) -> str:
        return f"{'mean' if self.is_mean else 'sum'} over {self.count} ranks"

    def forward(self, call: Call) -> Sequence[Computation]:
        how: Values = {"count": self.count, "divisor": self.count if self.is_mean else 1}
        return [blockwise(ring, [call.real("tensor")], call.result, whole=[0], work=1 + self.count // 16, **how)]

    def neighbours(self, call: Call) -> Iterator[Formula]:
        yield RankSum(self.count, not self.is_mean)


def _reduced(call: Call) -> Iterator[Formula]:
    require((how := str(call.setting("op", "SUM")).rpartition(".")[2].upper()) in ("SUM", "AVG"))
    yield RankSum(call.tensor("tensor").shape[0], how == "AVG")


SPECS = (OpSpec("reduction", Trait.CANCELS, ALL_REDUCE, signature="tensor op", formulas=_reduced),)
