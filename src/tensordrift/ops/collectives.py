"""Calls between ranks. The operand of a sum is the inputs of all ranks of the group, one under another."""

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


def _spec(family: str, apis: str, signature: str, buffers: str = "", traits: Trait = Trait.NONE) -> OpSpec:
    names = " ".join(f"Distributed.{api}" for api in apis.split())
    return OpSpec(family, traits, names, signature=signature, buffers=buffers)


SPECS = (
    OpSpec("reduction", Trait.CANCELS, ALL_REDUCE, signature="tensor op group async_op", formulas=_reduced),
    _spec("reduction", "reduce", "tensor dst op group async_op", traits=Trait.CANCELS),
    _spec("send", "send isend", "tensor dst group tag"),
    _spec("recv", "recv irecv", "tensor src group tag", "tensor"),
    # Where a record does not say which transfers are sends, any may be a buffer.
    OpSpec("collective", names="batch_isend_irecv", signature="p2p_op_list", buffers="*inputs"),
    _spec("collective", "broadcast", "tensor src group async_op", "tensor"),
    _spec("collective", "scatter", "tensor scatter_list src group async_op", "tensor"),
    _spec("collective", "gather", "tensor gather_list dst group async_op", "gather_list"),
    _spec("collective", "all_gather", "tensor_list tensor group async_op", "tensor_list"),
    _spec(
        "collective",
        "all_gather_into_tensor _all_gather_base",
        "output_tensor input_tensor group async_op",
        "output_tensor",
    ),
    _spec("collective", "all_to_all", "output_tensor_list input_tensor_list group async_op", "output_tensor_list"),
    _spec(
        "collective",
        "all_to_all_single",
        "output input output_split_sizes input_split_sizes group async_op",
        "output",
    ),
    _spec("collective", "reduce_scatter", "output input_list op group async_op", "output", Trait.CANCELS),
    _spec(
        "collective",
        "reduce_scatter_tensor _reduce_scatter_base",
        "output input op group async_op",
        "output",
        Trait.CANCELS,
    ),
)
