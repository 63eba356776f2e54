"""Pairing under `--mapping auto`, and saving what it learnt."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields, replace

import yaml

from tensordrift.formats.records import Trace
from tensordrift.pairing.mapping.across import pair_across
from tensordrift.pairing.mapping.loading import load_mapping
from tensordrift.pairing.mapping.mapped import NameMapping
from tensordrift.pairing.traces import Paired
from tensordrift.pairing.values.learning import Learnt, learn
from tensordrift.vocabulary import AUTO, Role

_BY_NAME = 0.98  # of the outputs: then both sides are the same code
_NO_VALUES = "--mapping auto needs the values of both sides, and a dump has none. Tensors were paired by their names."
_HEADER = """\
# The rules that were learnt from the values. Check them against the models, and give this file to --mapping from
# then on. Take it from a run that passes: after a fault, rules may be wrong or missing.
by_name: false
tensors:
"""


@dataclass
class AutoMapping(NameMapping):
    """The user's rules come first. If they and the names leave little unpaired, nothing is learnt."""

    def _paired(self, target: Trace, golden: Trace, idle: list[str]) -> Paired:
        if not all(any(tensor.view for op in side.ops for tensor in op.tensors) for side in (target, golden)):
            paired = super()._paired(target, golden, idle)
            return replace(paired, notes=[*paired.notes, _NO_VALUES])
        unused: list[str] = []
        if self.by_name and _is_enough(paired := super()._paired(target, golden, unused), target):
            idle += unused
            return paired
        learnt = learn(target, golden)
        paired = pair_across(target, golden, [*self.tensors, *learnt.mapping.tensors], self.ignore, unused)
        idle += [each for each in unused if any(repr(rule.target.name[0]) in each for rule in self.tensors)]
        return replace(paired, notes=[*paired.notes, *learnt.notes], learnt=learnt)


def load(paths: Sequence[str]) -> NameMapping:
    """Return the mapping of these files, among which may be the word auto."""
    mapping = load_mapping(path for path in paths if path != AUTO)
    return AutoMapping(*(getattr(mapping, each.name) for each in fields(mapping))) if AUTO in paths else mapping


def as_yaml(steps: Iterable[Learnt]) -> str:
    """Return a mapping file with the rules of all steps and ranks."""

    def spelled(source: object) -> str:
        listed = yaml.safe_dump([source], default_flow_style=True, allow_unicode=True, sort_keys=False, width=math.inf)
        return listed.strip()[1:-1]

    rules = (rule for step in steps for rule in step.rules)
    lines = (f"  - target: {spelled(rule['target'])}\n    golden: {spelled(rule['golden'])}\n" for rule in rules)
    return _HEADER + "".join(dict.fromkeys(lines))


def _is_enough(paired: Paired, target: Trace) -> bool:
    """Return whether names pair nearly all outputs, and most in their shapes. Weights alone may hide another layout."""
    pairs = [pair for op in paired.ops for pair in op.tensors if not any(each and each.skip for each in pair)]
    outputs = [
        (t, g)
        for t, g in pairs
        if (own := t or g) and own.role is Role.OUTPUT and own.name not in target.weights and own.shape is not None
    ]
    both = [(t.shape, g.shape) for t, g in outputs if t and g]
    reshaped = sum(t != g and math.prod(t or ()) == math.prod(g or ()) for t, g in both)
    return len(both) - reshaped > _BY_NAME * len(outputs)
