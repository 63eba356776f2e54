"""Jobs for recomputing: each result of an op, with the op's operands as they were dumped."""

import json
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

from tensordrift.formats.records import Op, Tensor
from tensordrift.ops import lookup
from tensordrift.ops.calls import Call
from tensordrift.pairing.traces import Dumped, OpPair
from tensordrift.tensors import dtypes
from tensordrift.tensors.views import View
from tensordrift.vocabulary import Phase, Role

_OF_MODULE, _OF_KERNEL = "input target", "input weight bias running_mean running_var"  # the first arguments
_OUTPUTS = "0", "1"  # a rotary embedding has two


class OpJob(NamedTuple):
    place: tuple[int, int]  # the plan and the row of the result
    result: View
    calls: Mapping[int | None, Call]  # the target's, by rank in a sharded run
    golden: Call | None

    @property
    def views(self) -> list[View]:
        calls = filter(None, (*self.calls.values(), self.golden))
        held = [each for call in calls for each in (*call.arguments.values(), call.arriving, call.result)]
        return [each for each in held if isinstance(each, View)]

    @property
    def bytes(self) -> int:
        return sum(view.nbytes for view in self.views)


def op_jobs(plan: int, pairs: Sequence[OpPair], target: Dumped, golden: Dumped) -> Iterator[OpJob]:
    """Yield a job for each row that holds the values of a result which some formula could give."""
    if not any(tensor.view for op in target.ops for tensor in op.tensors):
        return
    ours, theirs = _Calls(target), _Calls(golden)
    for row, (tensor, partner) in enumerate(each for pair in pairs for each in pair.tensors):
        if tensor and not (tensor.check or tensor.is_unwanted) and (calls := ours.of(tensor.name)):
            goldens = list(theirs.of(partner.name).values()) if partner else []
            yield OpJob((plan, row), next(iter(calls.values())).result, calls, goldens[0] if goldens else None)


class _Calls:
    """Finds the call behind a result, by the result's name."""

    def __init__(self, dumped: Dumped) -> None:
        self._pieces = dumped.pieces
        self._ops = {op.name: op for op in dumped.ops}
        passes = [op for op in dumped.ops if op.phase is not Phase.UPDATE and not op.hides]
        enclosing, self._computed = set[str | None](), defaultdict[str | None, list[Tensor]](list)
        for op in (op for op in dumped.ops if op.phase is not Phase.BACKWARD and not lookup.is_api(op.type)):
            if lookup.is_a(op.type, "parametrisation") and op.tensors and len(words := op.name.split(".")) > 4:
                # As under weight_norm, it computes a parameter of the module around it.
                self._computed[op.parent].append(op.tensors[-1]._replace(slot=f"parameters.{words[-4]}"))
            else:
                enclosing.add(op.parent)
        ops = [op for op in passes if _may_have_formula(op.type) and (op.forward or op.name) not in enclosing]
        self._results = {t.name: (op, t) for op in ops for t in op.tensors if t.role in (Role.OUTPUT, Role.GRADIENT)}
        self._arriving = {op.forward: t for op in ops if op.forward for t in op.tensors if t.slot == "input.0"}
        self._calls = Counter(op.signature for op in ops)
        self._gradients = Counter(t.statistics or t.view for _, t in self._results.values() if t.role is Role.GRADIENT)

    def of(self, name: str) -> dict[int | None, Call]:
        """Return the call on each rank that has it; or none, if the dump lacks any of their values."""
        if name not in self._results:
            return {}
        op, result = self._results[name]
        ranks: Sequence[int | None] = [None] if self._pieces is None else list(self._pieces.get(name, ()))
        calls = {rank: call for rank in ranks if (call := self._call(op, result, rank))}
        return calls if len(calls) == len(ranks) else {}

    def _call(self, op: Op, result: Tensor, rank: int | None) -> Call | None:
        def own(tensor: Tensor | None) -> Tensor | None:
            return tensor if self._pieces is None or not tensor else self._pieces.get(tensor.name, {}).get(rank or 0)

        forward, view = self._ops.get(op.forward or "") if op.phase is Phase.BACKWARD else op, _real(own(result))
        if not (forward and forward.type and view and op.communication is None and op.round_off is None):
            return None
        tensors = [tensor for tensor in map(own, forward.tensors) if tensor and tensor.role is not Role.OUTPUT]
        tensors += [
            found._replace(slot=each.slot, role=Role.PARAMETER)
            for each in self._computed.get(forward.name, ())
            if (found := own(each))
        ]
        if (arguments := _arguments(tensors)) is None:
            return None
        attributes = dict(forward.attributes or {}) | ({"sharded": True} if any(t.cuts for t in tensors) else {})
        key = result.slot.removeprefix("output.").removesuffix(".0" * (result.role is Role.GRADIENT))
        call = Call(forward.type, arguments, view, attributes=attributes)
        if op.phase is Phase.BACKWARD:
            if not (arriving := _real(own(self._arriving.get(forward.name)))):
                return None
            is_tied = self._gradients[result.statistics or result.view] > 1
            is_reused = result.role is Role.GRADIENT and (is_tied or self._calls[forward.signature] > 1)
            call = call._replace(is_reused=is_reused, arriving=arriving, operand=None if call.is_api else key)
        elif key not in _OUTPUTS:
            return None
        elif output := int(key):
            call = call._replace(output=output)
        parameters = (t for t in tensors if t.role is Role.PARAMETER and t.view and not t.skip)
        return _named(call, forward, [tensor.slot.partition(".")[2] for tensor in parameters])


@lru_cache(maxsize=4096)
def _may_have_formula(op_type: str | None) -> bool:
    """Return whether the op is a class, which is known by what it computes, or an API of the catalogue."""
    return bool(op_type) and (not lookup.is_api(op_type) or any(s.formulas or s.guesses for s in lookup.specs(op_type)))


def _named(call: Call, op: Op, parameters: Sequence[str]) -> Call:
    """Return the call with its operands under the names that formulas know."""
    if call.is_api:
        spec = lookup.named(call.type)
        return call.named(spec.signature.split() if spec and spec.formulas else _OF_KERNEL.split())
    if op.phase is None:
        return call.named(_OF_KERNEL.split())._replace(attributes={"class": "a graph's"})
    names = dict(zip("01", _OF_MODULE.split(), strict=True))
    inputs = [name for name in call.tensors if name not in parameters]
    if inputs and not {"0", "input"} & {*inputs}:
        names[inputs[0]] = "input"
    # A class of the user's may call its parameters anything, such as gamma and beta. But weight_g is no weight.
    others = [name for name in parameters if name not in (*_OF_KERNEL.split(), "inv_freq") and call.tensors[name].shape]
    if "weight" not in parameters and not any(name.startswith("weight_") for name in others):
        names |= zip(others, ("weight", "bias")[: 1 + ("bias" not in parameters)], strict=False)
    return call.renamed(names)


def _real(tensor: Tensor | None) -> View | None:
    view = tensor.view if tensor and not tensor.skip else None
    return view if view and "float" in view.dtype and math.prod(view.shape) else None


def _arguments(tensors: Sequence[Tensor]) -> dict[str, Any] | None:
    """Return the inputs and parameters by their keys, or None if one has no values. A list of numbers is a tuple."""
    found: dict[str, Any] = {}
    lists = defaultdict(list)
    for tensor in tensors:
        key = tensor.slot.partition(".")[2]
        head, _, position = key.rpartition(".")
        if tensor.damage or (tensor.shape is not None and not tensor.skip and not _is_usable(tensor.view)):
            return None
        if tensor.skip and tensor.identity is not None:  # a capture's operand that may not all be written
            return None
        if tensor.skip:
            continue
        if tensor.view is None and head and position.isdecimal():
            lists[head].append(_value(tensor))
        else:
            found[key] = tensor.view or _value(tensor)
    return found | {key: tuple(items) for key, items in lists.items()}


def _is_usable(view: View | None) -> bool:
    return bool(view and math.prod(view.shape) and ("float" in view.dtype or dtypes.is_discrete(view.dtype)))


def _value(tensor: Tensor) -> Any:
    """Return a plain value from its text."""
    text = tensor.scalar
    if text is None or tensor.dtype == "str":
        return text
    with suppress(ValueError, RecursionError):
        value = float(text) if tensor.dtype == "float" else json.loads(text.lower())
        return tuple(value) if isinstance(value, list) else value
    return text
