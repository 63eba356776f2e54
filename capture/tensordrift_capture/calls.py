"""A module's call, and the manifest's ops that are made of it."""

from __future__ import annotations

from dataclasses import dataclass, field

from torch import nn

from .gradients import GradientWatch
from .naming import class_name
from .writer import Op, Stored


@dataclass(eq=False)
class Call:
    module: nn.Module
    stem: str  # Module.<path>.<Class>
    number: int  # among the calls of this module
    position: int  # among the starts of all calls
    parent: Call | None
    source: str | None
    is_recorded: bool
    hides: bool = False  # something inside it is not recorded
    head_width: int | None = None
    attributes: dict[str, object] | None = None
    inputs: dict[str, Stored] = field(default_factory=dict)
    state: dict[str, Stored] = field(default_factory=dict)
    inside: list[nn.Module] = field(default_factory=list)  # compiled or scripted: only their parameters are recorded
    watch: GradientWatch | None = None

    def name(self, phase: str) -> str:
        return f"{self.stem}.{phase}.{self.number}"

    def forward_op(self, outputs: dict[str, Stored]) -> Op:
        name = self.name("forward")
        tensors = [
            *entries(f"{name}.input", "input", self.inputs),
            *entries(f"{name}.parameters", "parameter", self.state),
            *entries(f"{name}.output", "output", outputs),
        ]
        op = self._op("forward", self.parent, tensors)
        return op if self.attributes is None or self.hides else {**op, "attributes": self.attributes}

    def backward_op(self, parent: Call | None) -> Op:
        assert self.watch is not None
        self.watch.settle()
        name = self.name("backward")
        arriving = entries(f"{name}.input", "input", self.watch.arriving)
        return self._op("backward", parent, [*arriving, *entries(f"{name}.output", "output", self.watch.produced)])

    def _op(self, phase: str, parent: Call | None, tensors: list[Stored]) -> Op:
        around = parent.name(phase) if parent else None
        found = make_op(self.name(phase), class_name(self.module), phase, tensors, around, self.source)
        return found | {key: value for key, value in (("hides", self.hides), ("head_width", self.head_width)) if value}


def make_op(
    name: str, kind: str, phase: str, tensors: list[Stored], parent: str | None = None, source: str | None = None
) -> Op:
    return {"name": name, "type": kind, "phase": phase, "parent": parent, "source": source, "tensors": tensors}


def entries(prefix: str, role: str, values: dict[str, Stored]) -> list[Stored]:
    return [{"name": f"{prefix}.{path}", "role": role, **stored} for path, stored in values.items() if stored]
