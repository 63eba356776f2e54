"""Leaving out what the user ignores: a row with both its sides, or a tensor of one side before it finds a partner."""

from collections.abc import Sequence
from dataclasses import replace

from tensordrift import patterns
from tensordrift.formats.records import Op, Tensor, Trace
from tensordrift.pairing.traces import OpPair
from tensordrift.vocabulary import IGNORED, Side


class Ignoring:
    """Patterns over the names of tensors and ops."""

    def __init__(self, ignore: Sequence[str]) -> None:
        self._ignore, self._used = ignore, set[str]()

    @property
    def idle(self) -> list[str]:
        """The patterns that have matched nothing yet."""
        return [pattern for pattern in self._ignore if pattern not in self._used]

    def of_rows(self, pairs: Sequence[OpPair]) -> Sequence[OpPair]:
        """Return the pairs, with the rows skipped in which either side matches."""
        return list(map(self._of_pair, pairs)) if self._ignore else pairs

    def of_side(self, trace: Trace, side: Side) -> Trace:
        """Return the trace, with its matching tensors skipped and kept from any partner."""
        return (
            replace(trace, ops=[self._of_op(op, f"ignored in the {side}: ") for op in trace.ops])
            if self._ignore
            else trace
        )

    def _of_pair(self, pair: OpPair) -> OpPair:
        of_op = self._rule_for(*(op.name for op in (pair.target, pair.golden) if op))
        tensors = [
            (ours and self._marked(ours, of_op), theirs and self._marked(theirs, of_op))
            for ours, theirs in pair.tensors
        ]
        return pair._replace(tensors=tensors)

    def _of_op(self, op: Op, apart: str) -> Op:
        """`apart` goes before a signature or a slot, so that the other side has none like it."""
        of_op = self._rule_for(op.name)
        marked = (self._marked(tensor, of_op) for tensor in op.tensors)
        tensors = [tensor._replace(slot=apart + tensor.slot) if tensor.is_unwanted else tensor for tensor in marked]
        is_whole = tensors and all(tensor.is_unwanted for tensor in tensors)
        return op._replace(tensors=tensors, signature=apart + op.signature if is_whole else op.signature)

    def _marked(self, tensor: Tensor, of_op: str | None) -> Tensor:
        rule = self._rule_for(tensor.name) or of_op
        return tensor._replace(skip=IGNORED + rule, damage=None, is_unwanted=True) if rule else tensor

    def _rule_for(self, *names: str) -> str | None:
        found = [pattern for pattern in self._ignore for name in names if patterns.matches(pattern, name)]
        self._used.update(found)
        return found[0] if found else None
