"""One side's tensors that have values. One is often seen again: as the next op's input, or a module's output."""

from collections import defaultdict
from collections.abc import Hashable
from typing import NamedTuple

from tensordrift.formats.records import Op, Tensor, Trace
from tensordrift.tensors.gathered import Gathered
from tensordrift.tensors.views import View
from tensordrift.vocabulary import Phase, Role


class Sighting(NamedTuple):
    tensor: Tensor
    view: View
    op: Op
    time: int  # its place in the trace
    first: str  # the name under which these bytes are first seen
    is_weight: bool

    @property
    def name(self) -> str:
        return self.tensor.name

    @property
    def is_of_training(self) -> bool:
        """Whether it is a weight's gradient, or a part of its update."""
        return self.tensor.role is Role.GRADIENT or self.op.phase is Phase.UPDATE

    @property
    def is_activation(self) -> bool:
        """Whether it is made of real numbers that a pass computed, and hands on."""
        return not (self.is_weight or self.is_of_training) and "float" in self.view.dtype


class Sightings(dict[str, Sighting]):
    """By name, in the trace's order."""

    def __init__(self, trace: Trace) -> None:
        firsts: dict[Hashable, str] = {}
        self.of_first: dict[str, list[Sighting]] = defaultdict(list)
        for op in trace.ops:
            for tensor in op.tensors:
                if (view := tensor.view) and not (tensor.skip or tensor.damage or tensor.name in self):
                    is_weight = tensor.role is Role.PARAMETER or tensor.name in trace.weights
                    first = firsts.setdefault(_key(view), tensor.name)
                    self[tensor.name] = Sighting(tensor, view, op, len(self), first, is_weight)
                    self.of_first[first].append(self[tensor.name])

    @property
    def has_activations(self) -> bool:
        return not all(each.is_weight for each in self.values())

    def of_op(self, op: Op, *roles: Role) -> list[Sighting]:
        return [self[tensor.name] for tensor in op.tensors if tensor.role in roles and tensor.name in self]

    def results(self) -> list[Sighting]:
        """Return the real outputs of the last outermost op of the forward pass."""
        for each in reversed(self.values()):
            if _is_result(each) and each.op.is_placed and not each.op.parent and each.op.phase in (Phase.FORWARD, None):
                return list(filter(_is_result, self.of_op(each.op, Role.OUTPUT)))
        return []


def _is_result(each: Sighting) -> bool:
    return each.tensor.role is Role.OUTPUT and each.is_activation


def _key(view: View) -> Hashable:
    """Return what is equal for two views of the same bytes. Views of memory compare equal whatever they hold."""
    if isinstance(view, Gathered):
        return view.key or id(view)
    return view if next(view.paths(), None) else id(view)
