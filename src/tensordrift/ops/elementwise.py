"""Elementwise arithmetic and functions."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tensordrift.ops.calls import Call, require
from tensordrift.ops.computations import Computation, blockwise
from tensordrift.ops.formula import Formula
from tensordrift.ops.rounded import Values, erf
from tensordrift.ops.spec import OpSpec, Trait
from tensordrift.tensors.taken import held
from tensordrift.tensors.transforms import reshape
from tensordrift.tensors.views import View


def add(a: Values, b: Values, alpha: Values = None) -> Values:
    return a + (b if alpha is None else alpha * b)


def subtract(a: Values, b: Values, alpha: Values = None) -> Values:
    return add(a, -b, alpha)


def subtract_from(a: Values, b: Values, alpha: Values) -> Values:
    return subtract(b, a, alpha)


def divide_into(a: Values, b: Values) -> Values:
    return b / a


def reciprocal(x: Values) -> Values:
    return 1 / x


def rsqrt(x: Values) -> Values:
    return 1 / np.sqrt(x)


def addcmul(x: Values, a: Values, b: Values, value: Values) -> Values:
    return add(x, a * b, value)


def addcdiv(x: Values, a: Values, b: Values, value: Values) -> Values:
    return add(x, a / b, value)


def lerp(start: Values, end: Values, weight: Values) -> Values:
    return start + weight * (end - start)


def clamp(x: Values, low: Values, high: Values) -> Values:
    x = x if low is None else np.maximum(x, low)
    return x if high is None else np.minimum(x, high)


@dataclass(frozen=True)
class Elementwise(Formula):
    label: str
    function: Callable[..., Values]
    operands: tuple[str, ...]
    required: int  # how many of them; the others may be None
    along_channels: bool = False  # the second operand has an item for each index of axis 1

    @property
    def name(self) -> str:
        return self.label

    def forward(self, call: Call) -> Sequence[Computation]:
        operands = [_as_view(call.arguments.get(name)) for name in self.operands]
        require(call.output == 0 and all(operands[: self.required]))
        if self.along_channels:
            operands[1] = reshape(call.tensor(self.operands[1]), (-1, *[1] * (len(call.result.shape) - 2)))
        return [blockwise(self.function, operands, call.result)]


def _as_view(value: object) -> View | None:
    if isinstance(value, int | float):
        return held(np.array(float(value)))
    if value is None or isinstance(value, View):
        return value
    raise ValueError("neither a number nor a tensor")


def guesses(call: Call) -> Iterator[Formula]:
    """Yield the arithmetic of two tensors, such as a residual sum or a learnt scale."""
    require(len(names := tuple(call.tensors)) == 2)
    is_vector = len(call.tensor(names[1]).shape) == 1 and len(call.result.shape) > 2
    for label, function in ("add", add), ("multiply", np.multiply), ("subtract", subtract), ("divide", np.divide):
        for along_channels in (False, True)[: 1 + is_vector]:
            yield Elementwise(label, function, names, 2, along_channels)


def _spec(
    family: str,
    traits: Trait,
    names: str,
    function: Callable[..., Values],
    signature: str = "input",
    optional: str = "",
) -> OpSpec:
    """The formula takes its name from the first of `names`."""
    operands = (*signature.split(), *optional.split())
    formula = Elementwise(names.split()[0], function, operands, len(signature.split()))
    found = guesses if signature == _TWO else None
    return OpSpec(family, traits, names, signature=" ".join(operands), formulas=lambda _: [formula], guesses=found)


_TWO, _THREE, _NONE = "input other", "input tensor1 tensor2", Trait.NONE
SPECS = (
    _spec("arithmetic", Trait.CANCELS, "add iadd radd addv2 biasadd", add, _TWO, "alpha"),
    _spec("arithmetic", Trait.CANCELS, "subtract sub isub", subtract, _TWO, "alpha"),
    _spec("arithmetic", Trait.CANCELS, "rsub", subtract_from, _TWO, "alpha"),
    _spec("arithmetic", _NONE, "multiply mul imul rmul", np.multiply, _TWO),
    _spec("arithmetic", _NONE, "divide div idiv truediv itruediv true_divide realdiv", np.divide, _TWO),
    _spec("arithmetic", _NONE, "rdiv rtruediv", divide_into, _TWO),
    _spec("arithmetic", _NONE, "addcmul", addcmul, _THREE, "value"),
    _spec("arithmetic", _NONE, "lerp", lerp, "input end weight"),
    _spec("optimizer", _NONE, "addcdiv", addcdiv, _THREE, "value"),
    _spec("elementwise", _NONE, "pow ipow", np.power, "input exponent"),
    _spec("elementwise", _NONE, "negative neg", np.negative),
    *(_spec("elementwise", _NONE, each.__name__, each) for each in (np.sqrt, np.square, np.log, np.log1p, np.expm1)),
    *(_spec("elementwise", _NONE, each.__name__, each) for each in (rsqrt, reciprocal, erf)),
    *(_spec("elementwise", Trait.AMPLIFIES, each.__name__, each) for each in (np.exp, np.sin, np.cos)),
    _spec("elementwise", Trait.KINKED, "abs absolute", np.absolute),
    *(_spec("elementwise", Trait.KINKED, each.__name__, each, _TWO) for each in (np.maximum, np.minimum)),
    _spec("elementwise", Trait.KINKED | Trait.SATURATES, "clamp clip", clamp, "input", "min max"),
    OpSpec("arithmetic", Trait.CANCELS, last_words="add sub", guesses=guesses),
    OpSpec("elementwise", Trait.AMPLIFIES, names="atanh arctanh tanhshrink logaddexp logcumsumexp", last_words="exp"),
    OpSpec("elementwise", Trait.KINKED | Trait.SATURATES, words="clamp clipbyvalue"),
    OpSpec("elementwise", Trait.KINKED, names="where max min", words="hardshrink"),
)
