"""Pairing under a mapping."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from tensordrift import patterns
from tensordrift.formats.records import Tensor, Trace
from tensordrift.pairing.mapping.entries import Padding, TensorRule
from tensordrift.pairing.mapping.padding import without_padding
from tensordrift.pairing.mapping.rearranging import rearrange
from tensordrift.pairing.mapping.renaming import Renaming
from tensordrift.pairing.mapping.suggestions import suggest
from tensordrift.pairing.traces import OpPair, Paired, pair_traces


@dataclass
class NameMapping:
    """The rules of all the user's mapping files. It is a Pairing; with no rules, it pairs by name."""

    renamings: list[Renaming] = field(default_factory=list)
    tensors: list[TensorRule] = field(default_factory=list)
    padding: list[Padding] = field(default_factory=list)
    ignore: list[str] = field(default_factory=list)

    def __call__(self, target: Trace, golden: Trace) -> Paired:
        for renaming in self.renamings:
            target = replace(target, ops=renaming(target.ops, golden.ops))
        paired = pair_traces(target, golden)
        ops = paired.ops
        notes: list[str] = []
        problems: list[str] = []
        if self.tensors:
            ops = rearrange(ops, self.tensors, notes)
        for rule in self.padding:
            ops = without_padding(ops, rule, problems)
        if self.ignore:
            ops = [_ignoring(op, self.ignore) for op in ops]
        return replace(paired, ops=ops, notes=[*suggest(ops), *notes], problems=problems)


def _ignoring(pair: OpPair, ignore: Sequence[str]) -> OpPair:
    """Return the pair with its ignored tensors skipped. A pattern may name a tensor or its op, on either side."""

    def rule_for(*names: str) -> str | None:
        return next((pattern for pattern in ignore for name in names if patterns.matches(pattern, name)), None)

    of_op = rule_for(*(op.name for op in (pair.target, pair.golden) if op))

    def marked(tensor: Tensor | None) -> Tensor | None:
        rule = tensor and (of_op or rule_for(tensor.name))
        if not (tensor and rule):
            return tensor
        return tensor._replace(skip=f"ignored by the mapping: {rule}", damage=None, is_unwanted=True)

    return pair._replace(tensors=[(marked(target), marked(golden)) for target, golden in pair.tensors])
