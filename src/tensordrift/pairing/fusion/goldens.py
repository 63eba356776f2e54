"""The golden's tensors, as the rules ask for them, and a reason for each that they never ask for."""

from collections.abc import Collection

from tensordrift.formats.ascend.names import file_key
from tensordrift.formats.ascend.reading import placed_in
from tensordrift.formats.records import Op, Tensor, Trace
from tensordrift.pairing.fusion import quantisation
from tensordrift.pairing.fusion.graph import Edge, Graph, Source
from tensordrift.pairing.fusion.table import unchosen
from tensordrift.pairing.traces import OpPair
from tensordrift.vocabulary import Role


def number_of(tensor: Tensor, position: int) -> int:
    """Which input or output of its op a tensor is."""
    last = tensor.slot.rpartition(".")[2]
    return int(last) if last.isdecimal() else position


class Goldens:
    def __init__(self, trace: Trace, graph: Graph) -> None:
        self.placed = placed_in(trace)
        self.is_quantised = quantisation.is_marked(op.name for op in trace.ops)
        self._ops = trace.ops
        self._outputs = {
            Edge(file_key(op.name), number_of(tensor, position)): tensor
            for op in trace.ops
            for position, tensor in enumerate(tensor for tensor in op.tensors if tensor.role is Role.OUTPUT)
        }
        self._taken: set[str] = set()
        nodes = sorted(graph.nodes, key=lambda node: node.runs)
        self._holders = {file_key(original): node for node in nodes for original in node.originals}

    def take(self, source: Source | None) -> Tensor | None:
        origin = source and source.origin
        found = self._outputs.get(Edge(file_key(origin.op), origin.output)) if origin else None
        if found:
            self._taken.add(found.name)
        return found

    def lack(self, source: Source | None) -> str | None:
        """Why a tensor has no golden by nature, if so."""
        if source is None:
            return "the rules name no op that produces it"
        if not source.output.origin:
            return "the compiler made it: the rules give it no origin in the framework"
        holder = self._holders.get(file_key(source.output.origin))
        if source.node.is_constant and holder and holder.runs:
            return f"a constant that the compiler derived from {source.output.origin}"
        return None

    def leftovers(self, chosen: Collection[int], rows: Collection[str]) -> list[OpPair]:
        """`rows` are the names of the target's. A device's input, or inserted op, needs no second row of its name."""
        found = []
        for op in self._ops:
            inserted = file_key(op.name) not in self._holders and bool(self.placed)
            left = [tensor for tensor in op.tensors if tensor.name not in self._taken]
            left = [t for t in left if t.damage or t.name not in rows or (t.role is Role.OUTPUT and not inserted)]
            if left:
                found.append(OpPair(None, op, [(None, self._skipped(op, tensor, chosen)) for tensor in left]))
        return found

    def _skipped(self, op: Op, tensor: Tensor, chosen: Collection[int]) -> Tensor | None:
        holder = self._holders.get(file_key(op.name))
        if holder and holder.group not in chosen:
            return unchosen(tensor)
        if tensor.role is not Role.OUTPUT:
            reason = "an input: under rules, the golden is the output that produced it"
        elif holder is None:
            reason = "no op of the compiled graph stands for it"
        elif holder.is_constant:
            reason = "a constant that no dump holds as an input"
        else:
            reason = f"fused into {holder.name}"
        return tensor._replace(skip=tensor.skip or reason)
