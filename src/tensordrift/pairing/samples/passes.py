"""A trace cut into passes: each call of the model, with the ops that it ran and the inputs that it was given."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from tensordrift import patterns
from tensordrift.formats.records import Op, Tensor, Trace
from tensordrift.ops.lookup import is_api
from tensordrift.vocabulary import Phase, Role

_IDS = "input_ids"
_BESIDE_IDS = re.compile(
    r"(?:^|[./])(input_ids|attention_mask|position_ids|positions|seq_lens|cu_seqlens_q|cu_seqlens|rids|req_pool_indices)"
    r"(?:___.*)?$"
)
OF_WEIGHTS = ".parameters_grad"


@dataclass(eq=False)
class Pass:
    step: int
    rank: int
    number: int  # among those of its step and rank
    inputs: dict[str, Tensor]  # by the last word of their names
    ops: list[Op]  # forward, then backward


@dataclass
class Split:
    passes: list[Pass] = field(default_factory=list)
    of_weights: list[Op] = field(default_factory=list)  # their gradients and updates, which are of all passes
    others: list[Op] = field(default_factory=list)  # functions, and what belongs to no pass


def split(trace: Trace, step: int, rank: int, ignored: Sequence[str]) -> Split:
    """Return the trace's passes; none if it does not hold the model's inputs, or if a mapping ignores one of them."""
    found = _of_flat(trace, step, rank) or _of_modules(trace.ops, step, rank)
    names = (op.name for one in found.passes for op in one.ops if not op.parent and op.phase is Phase.FORWARD)
    return Split() if ignored and any(patterns.matches(each, name) for name in names for each in ignored) else found


def _of_modules(ops: Sequence[Op], step: int, rank: int) -> Split:
    """The model is the first outermost module that was given values. A loss that follows it is of its pass."""
    found, waiting, model = Split(), list[Op](), None
    for op in ops:
        if op.phase is Phase.UPDATE or op.signature.endswith(OF_WEIGHTS):
            found.of_weights.append(op)
        elif op.is_function or is_api(op.type) or op.phase is None:
            found.others.append(op)
        elif op.phase is Phase.FORWARD:
            waiting.append(op)
            if op.parent is None:
                inputs = {t.slot.rpartition(".")[2]: t for t in reversed(op.tensors) if t.role is Role.INPUT}
                has_values = any(tensor.view for tensor in inputs.values())
                model = model or (op.signature if has_values else None)
                if op.signature == model:
                    found.passes.append(Pass(step, rank, len(found.passes), dict(reversed(inputs.items())), waiting))
                elif found.passes:
                    found.passes[-1].ops += waiting
                else:
                    found.others += waiting
                waiting = []
    found.others += waiting
    if backward := [op for op in ops if op.forward and not (is_api(op.type) or op.signature.endswith(OF_WEIGHTS))]:
        owners = {op.name: each.ops for each in found.passes for op in each.ops}
        for op in backward:
            owners.get(op.forward or "", found.others).append(op)
    return found


def _of_flat(trace: Trace, step: int, rank: int) -> Split | None:
    """In SGLang's dumps and among loose files, each input is an op of its own."""
    if not trace.ops or trace.ops[-1].name.startswith(("Module.", "Cell.")):
        return None
    if not any(word == _IDS for op in trace.ops if _IDS in op.name for word, _ in _inputs(op)):
        return None
    found, ops, inputs = Split(), list[Op](), dict[str, Tensor]()
    for op in trace.ops:
        if any(each.role in (Role.PARAMETER, Role.GRADIENT) or each.name in trace.weights for each in op.tensors[:1]):
            found.of_weights.append(op)
            continue
        if (own := dict(_inputs(op))).keys() & inputs.keys():
            found.passes.append(Pass(step, rank, len(found.passes), inputs, ops))
            ops, inputs = [], {}
        inputs |= own
        ops.append(op)
    found.passes.append(Pass(step, rank, len(found.passes), inputs, ops))
    return found


def _inputs(op: Op) -> Iterator[tuple[str, Tensor]]:
    # A module's own arguments, as hooks dump them, are not the model's.
    if (
        len(op.tensors) == 1
        and ".inputs." not in op.name + op.tensors[0].name
        and (found := _BESIDE_IDS.search(op.name))
    ):
        yield found[1], op.tensors[0]
