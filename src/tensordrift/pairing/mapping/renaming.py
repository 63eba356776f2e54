"""Renamings: each gives the target's ops the signatures and slots that the golden uses. Names stay as they were."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache

from tensordrift import patterns
from tensordrift.formats.records import Op, Tensor
from tensordrift.pairing.mapping.entries import Rename
from tensordrift.vocabulary import Phase, Role
from tensordrift.yaml_files import Strict

_MODULE = re.compile(
    r"Module\.(?P<cell>.+)\.(?P<phase>forward|backward|parameters_grad|reduced_grad|update)", re.DOTALL
)
_Positions = tuple[int | str, ...]


class Renaming(ABC):
    @abstractmethod
    def __call__(self, target: Sequence[Op], golden: Sequence[Op]) -> Sequence[Op]: ...

    def idle(self, target: Sequence[Op], renamed: Sequence[Op]) -> list[str]:
        """Return, in words, what of it changed none of the target's ops."""
        return ["a whole file of msprobe's"] if target == renamed else []


@dataclass(frozen=True)
class ByPatterns(Renaming):
    """Our own rules, each applied in turn."""

    rules: Sequence[Rename]

    def __call__(self, target: Sequence[Op], golden: Sequence[Op]) -> Sequence[Op]:
        @cache
        def renamed(signature: str) -> str:
            for rule in self.rules:
                signature = _substitute(rule, signature)
            return signature

        return [op._replace(signature=renamed(op.signature)) for op in target]

    def idle(self, target: Sequence[Op], renamed: Sequence[Op]) -> list[str]:
        signatures, found = {op.signature for op in target}, []
        for rule in self.rules:
            if any(map(patterns.whole_parts(rule.target).search, signatures)):
                signatures = {_substitute(rule, signature) for signature in signatures}
            else:
                found.append(f"rename {rule.target!r}")
        return found


def _substitute(rule: Rename, name: str) -> str:
    # A pattern that ends in * runs to the end of the name.
    pattern = patterns.whole_parts(rule.target)
    if rule.target.endswith("*"):
        pattern = re.compile(pattern.pattern + r"\Z", pattern.flags)
    renamed = pattern.sub(lambda found: patterns.fill(rule.golden, found.groupdict()), name)
    return renamed if rule.golden else re.sub(r"([./])[./]", r"\1", renamed).strip("./")


@dataclass(frozen=True)
class ByCell(Renaming):
    """msprobe's cell mapping: a module's `<path>.<Class>` is replaced whole, or else piece by piece."""

    texts: Mapping[str, str]

    def __call__(self, target: Sequence[Op], golden: Sequence[Op]) -> Sequence[Op]:
        @cache
        def renamed(signature: str) -> str:
            found = _MODULE.fullmatch(signature)
            if not found:
                return self.texts.get(signature, signature)
            cell = self.texts.get(found["cell"])
            if cell is None:
                cell = found["cell"]
                for old, new in self.texts.items():
                    cell = cell.replace(old, new, 1)
            return f"Module.{cell}.{found['phase']}"

        return [op._replace(signature=renamed(op.signature)) for op in target]


@dataclass(frozen=True)
class ByLayer(Renaming):
    """msprobe's layer mapping: for each class of the target, what the golden calls its children. `Cell` is the root."""

    children: Mapping[str, Mapping[str, str]]

    def __call__(self, target: Sequence[Op], golden: Sequence[Op]) -> Sequence[Op]:
        ours, theirs = _classes(target), _classes(golden)

        @cache
        def renamed(signature: str) -> str:
            found = _MODULE.fullmatch(signature)
            if not found:
                return signature
            path, _, kind = found["cell"].rpartition(".")
            path = self._path(path.split("."), ours)
            return ".".join(filter(None, ["Module", path, theirs.get(path, kind), found["phase"]]))

        return [op._replace(signature=renamed(op.signature)) for op in target]

    def _path(self, parts: list[str], classes: Mapping[str, str]) -> str:
        renamed, at = [], 0
        while at < len(parts):
            names = self.children.get(classes.get(".".join(parts[:at]), "") if at else "Cell", {})
            # A child's name can have dots, as in `layers.0`: take the longest that is listed.
            stop = next((end for end in range(len(parts), at, -1) if ".".join(parts[at:end]) in names), at + 1)
            child = ".".join(parts[at:stop])
            renamed.append(names.get(child, child))
            at = stop
        return ".".join(renamed)


def _classes(ops: Sequence[Op]) -> dict[str, str]:
    cells = (found["cell"].rpartition(".") for op in ops if (found := _MODULE.fullmatch(op.signature)))
    return {path: kind for path, _, kind in cells}


class ApiEntry(Strict):
    ms_api: str
    pt_api: str
    ms_args: _Positions | None = None
    pt_args: _Positions | None = None
    ms_outputs: _Positions | None = None
    pt_outputs: _Positions | None = None
    ms_parameters: _Positions | None = None
    pt_parameters: _Positions | None = None
    ms_parameters_grad: _Positions | None = None
    pt_parameters_grad: _Positions | None = None

    def positions(self, section: str) -> dict[str, str] | None:
        """Return the golden's position for each of the target's; None where the entry lists none."""
        ours, theirs = getattr(self, f"ms_{section}") or (), getattr(self, f"pt_{section}") or ()
        if len(ours) != len(theirs):
            raise ValueError(f"{self.ms_api}: ms_{section} and pt_{section} must be equally long")
        return dict(zip(map(str, ours), map(str, theirs), strict=True)) or None


@dataclass(frozen=True)
class ByApi(Renaming):
    """msprobe's API mapping: an API's other name, and which of its arguments and outputs go together."""

    entries: Sequence[ApiEntry]

    def __call__(self, target: Sequence[Op], golden: Sequence[Op]) -> Sequence[Op]:
        entries = {entry.ms_api: entry for entry in self.entries}
        return [_as_api(op, entries[op.type]) if op.type in entries else op for op in target]


def _as_api(op: Op, entry: ApiEntry) -> Op:
    inputs, outputs = entry.positions("args"), entry.positions("outputs")
    if op.phase is Phase.BACKWARD:  # gradients arrive for the outputs, and are produced for the arguments
        inputs, outputs = outputs, inputs
    tensors = [_moved(tensor, inputs if tensor.role is Role.INPUT else outputs) for tensor in op.tensors]
    return op._replace(signature=f"{entry.pt_api}.{op.phase}", tensors=tensors)


def _moved(tensor: Tensor, positions: Mapping[str, str] | None) -> Tensor:
    if positions is None:
        return tensor
    section, position, *rest = [*tensor.slot.split("."), ""]
    if position not in positions:
        return tensor._replace(slot=f"unlisted {tensor.slot}")
    return tensor._replace(slot=".".join([section, positions[position], *rest[:-1]]))
