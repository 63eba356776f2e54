"""msprobe's op names. They are parsed from the right, since a module's path can hold any word."""

from functools import lru_cache
from typing import NamedTuple

from tensordrift.vocabulary import Phase

_PHASES = {"forward": Phase.FORWARD, "backward": Phase.BACKWARD, "parameters_grad": Phase.BACKWARD}
_PHASES |= {"reduced_grad": Phase.UPDATE, "update": Phase.UPDATE}  # only captures have these
# The families in which MindSpore mirrors PyTorch, name for name.
_TORCH_FAMILIES = {"Mint": "Torch", "MintFunctional": "Functional", "MintDistributed": "Distributed"}


class OpName(NamedTuple):
    signature: str
    type: str | None  # a module's class, or an API with its family: "Linear", "Torch.addmm"
    phase: Phase | None
    forward: str  # the name of the forward op of the same call
    holds_gradients: bool = False
    is_api: bool = False


@lru_cache(maxsize=1 << 16)  # both sides, and every rank, have much the same names
def parse_name(name: str) -> OpName:
    """`<Family>.<api>.<n>.<phase>`, or `Module.<path>.<Class>.<phase>.<n>`."""
    if name.endswith(".parameters_grad"):  # releases before 26 leave out the counter
        name += ".0"
    head, before, last = ("..." + name).rsplit(".", 2)
    head = head[3:]
    if last in _PHASES and before.isdecimal():
        family, dot, api = head.partition(".")
        return OpName(
            f"{_TORCH_FAMILIES.get(family, family)}{dot}{api}.{last}",
            head,
            _PHASES[last],
            f"{head}.{before}.forward",
            is_api=True,
        )
    if before in _PHASES and last.isdecimal():
        # MindSpore calls a module a cell.
        signature = f"{'Module' + head[4:] if head.startswith('Cell.') else head}.{before}"
        kind = head.rpartition(".")[2]
        return OpName(signature, kind, _PHASES[before], f"{head}.forward.{last}", before == "parameters_grad")
    return OpName(name, None, None, name)
