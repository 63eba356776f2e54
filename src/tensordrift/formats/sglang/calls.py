"""From the values of one step and rank to ops. What hooks dumped of one call of a module is one op."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from tensordrift.formats.records import Op, Tensor
from tensordrift.formats.sglang.values import Value, repeated
from tensordrift.vocabulary import Phase, Role

_HOOK = "non_intrusive__"
_HOOKED = re.compile(rf"{_HOOK}(?:(?P<module>.*)\.)?(?:inputs(?P<input>\..+)|output(?P<output>\..+)?)")
_MODEL_INPUTS = ("input_ids", "positions", "position_ids", "seq_lens", "cu_seqlens_q", "cu_seqlens_kv", "qkv_format")


def role_of(name: str) -> Role:
    if hooked := _HOOKED.fullmatch(name):
        return Role.INPUT if hooked["input"] else Role.OUTPUT
    if name.startswith(("param__", "grad__param__")):
        return Role.PARAMETER if name.startswith("param__") else Role.GRADIENT
    return Role.INPUT if name in _MODEL_INPUTS else Role.OUTPUT


def type_of(path: str) -> str | None:
    """Dumps give no class. The last word of a module's path, such as self_attn or topk, says much the same."""
    return next((word for word in reversed(path.split(".")) if word and not word.isdigit()), None)


@dataclass
class _Call:
    op: Op
    tensors: dict[str, Tensor] = field(default_factory=dict)  # by slot
    returned: bool = False


class Calls:
    """Takes the values in the order in which they were dumped."""

    def __init__(self) -> None:
        self._ops: list[Op] = []
        self._open: list[_Call] = []  # the outermost first
        self._seen: Counter[str] = Counter()

    def add(self, value: Value, tensors: Sequence[Tensor]) -> None:
        """The slots of `tensors` are their keys inside the value."""
        if not (hooked := _HOOKED.fullmatch(value.name)):
            op = self._begin(value.name + value.tags, value.name)
            if value.name.startswith("grad__"):
                op = op._replace(phase=Phase.BACKWARD, parent=None)
            elif role_of(value.name) is not Role.OUTPUT:
                op = op._replace(parent=None)
            self._ops.append(op._replace(tensors=tensors))
            return
        slot = f"input{hooked['input']}" if hooked["input"] else f"output{hooked['output'] or '.0'}"
        call = self._call_of(hooked["module"] or "", slot)
        call.returned = not hooked["input"]
        for tensor in tensors:
            place = f"{slot}.{tensor.slot}".removesuffix(".")
            call.tensors[place] = tensor._replace(slot=place)

    def finish(self) -> list[Op]:
        """The ops in order of completion."""
        self._close(0)
        return self._ops

    def _call_of(self, module: str, slot: str) -> _Call:
        """The tags of a call's inputs and outputs can differ, so only the module's path tells whose a value is."""
        depth = next((at for at, call in enumerate(self._open) if call.op.signature == _HOOK + module), None)
        if depth is not None:
            call = self._open[depth]
            is_new = slot in call.tensors or (slot.startswith("input") and call.returned)
            self._close(depth + (not is_new))  # with the calls inside it that returned nothing
            if not is_new:
                return call
        call = _Call(self._begin(_HOOK + module, module))
        self._open.append(call)
        return call

    def _begin(self, signature: str, path: str) -> Op:
        if self._open and self._open[-1].returned:
            self._close(len(self._open) - 1)
        name, parent = repeated(signature, self._seen[signature]), self._open[-1].op.name if self._open else None
        self._seen[signature] += 1
        return Op(name, signature, (), type_of(path), Phase.FORWARD, parent)

    def _close(self, depth: int) -> None:
        while len(self._open) > depth:
            call = self._open.pop()
            self._ops.append(call.op._replace(tensors=list(call.tensors.values())))
