"""Pairing under a mapping."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from tensordrift.formats.records import Trace
from tensordrift.pairing.mapping.across import pair_across
from tensordrift.pairing.mapping.entries import Padding, TensorRule
from tensordrift.pairing.mapping.ignoring import Ignoring
from tensordrift.pairing.mapping.padding import without_padding
from tensordrift.pairing.mapping.rearranging import rearrange
from tensordrift.pairing.mapping.renaming import Renaming
from tensordrift.pairing.mapping.suggestions import suggest
from tensordrift.pairing.traces import Paired, pair_traces
from tensordrift.vocabulary import Side

_SHOWN = 3


@dataclass
class NameMapping:
    """The rules of all the user's mapping files. It is a Pairing; with no rules, it pairs by name."""

    renamings: list[Renaming] = field(default_factory=list)
    tensors: list[TensorRule] = field(default_factory=list)
    padding: list[Padding] = field(default_factory=list)
    ignore: list[str] = field(default_factory=list)
    ignore_target: list[str] = field(default_factory=list)
    ignore_golden: list[str] = field(default_factory=list)
    by_name: bool = True

    def __call__(self, target: Trace, golden: Trace) -> Paired:
        idle, problems = list[str](), list[str]()
        for renaming in self.renamings:
            renamed = renaming(target.ops, golden.ops)
            idle += renaming.idle(target.ops, renamed)
            target = replace(target, ops=renamed)
        ours, theirs, both = map(Ignoring, (self.ignore_target, self.ignore_golden, self.ignore))
        paired = self._paired(ours.of_side(target, Side.TARGET), theirs.of_side(golden, Side.GOLDEN), idle)
        ops = paired.ops
        for rule in self.padding:
            ops = without_padding(ops, rule, problems)
        ops = both.of_rows(ops)
        idle += [f"ignore {pattern!r}" for each in (ours, theirs, both) for pattern in each.idle]
        suggested = [] if paired.is_across else suggest(ops, has_mapping=self != NameMapping())
        notes = [*paired.notes, *_idle_note(idle), *suggested]
        return replace(paired, ops=ops, notes=notes, problems=[*paired.problems, *problems])

    def _paired(self, target: Trace, golden: Trace, idle: list[str]) -> Paired:
        if not self.by_name:
            return pair_across(target, golden, self.tensors, self.ignore, idle)
        paired = pair_traces(target, golden)
        return replace(paired, ops=rearrange(paired.ops, self.tensors, idle)) if self.tensors else paired


def _idle_note(idle: Sequence[str]) -> list[str]:
    more = f", and {len(idle) - _SHOWN:,} more" if len(idle) > _SHOWN else ""
    return [f"In some step or rank, this of the mapping matched nothing: {', '.join(idle[:_SHOWN])}{more}."] * bool(
        idle
    )
