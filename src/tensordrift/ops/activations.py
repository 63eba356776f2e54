"""Activations, plain and gated. Each has a function, and its slope as a plain backward pass computes it."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tensordrift.ops.calls import Call, require
from tensordrift.ops.computations import Computation, blockwise
from tensordrift.ops.formula import Formula, Offer, same, spelled
from tensordrift.ops.rounded import Values, erf
from tensordrift.ops.spec import OpSpec, Trait
from tensordrift.tensors.boxes import whole
from tensordrift.tensors.transforms import crop, normal_axis
from tensordrift.tensors.views import View
from tensordrift.vocabulary import Kind

Function = Callable[..., Values]


def sigmoid(x: Values) -> Values:
    return 1 / (1 + np.exp(-x))


def sigmoid_slope(x: Values) -> Values:
    return (y := sigmoid(x)) * (1 - y)


def tanh_slope(x: Values) -> Values:
    return 1 - np.square(np.tanh(x))


def gelu(x: Values) -> Values:
    return x / 2 * (1 + erf(x / math.sqrt(2)))


def gelu_slope(x: Values) -> Values:
    return (1 + erf(x / math.sqrt(2))) / 2 + x * np.exp(x * x / -2) / math.sqrt(2 * math.pi)


def gelu_tanh(x: Values) -> Values:
    return x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))


def gelu_tanh_slope(x: Values) -> Values:
    bent = np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))
    return (1 + bent) / 2 + x / 2 * (1 - bent * bent) * math.sqrt(2 / math.pi) * (1 + 3 * 0.044715 * x * x)


def swish(x: Values, beta: float = 1) -> Values:
    return x * sigmoid(beta * x)


def swish_slope(x: Values, beta: float = 1) -> Values:
    return (gate := sigmoid(beta * x)) * (1 + beta * x * (1 - gate))


def leaky(x: Values, slope: float = 0) -> Values:
    return np.where(x > 0, x, slope * x) if slope else np.maximum(x, 0)


def leaky_slope(x: Values, slope: float = 0) -> Values:
    return np.where(x > 0, 1, slope)


def squared_relu(x: Values) -> Values:
    return np.square(np.maximum(x, 0))


def squared_relu_slope(x: Values) -> Values:
    return 2 * np.maximum(x, 0)


def clipped(x: Values, low: float, high: float) -> Values:
    return np.minimum(np.maximum(x, low), high)


def clipped_slope(x: Values, low: float, high: float) -> Values:
    return (x > low) & (x < high)


def hardsigmoid(x: Values) -> Values:
    return clipped(x + 3, 0, 6) / 6


def hardsigmoid_slope(x: Values) -> Values:
    return clipped_slope(x, -3, 3) / 6


def hardswish(x: Values) -> Values:
    return x * hardsigmoid(x)


def hardswish_slope(x: Values) -> Values:
    return np.where(clipped_slope(x, -3, 3), x / 3 + 0.5, x >= 3)


def elu(x: Values, alpha: float) -> Values:
    return np.where(x > 0, x, alpha * np.expm1(x))


def elu_slope(x: Values, alpha: float) -> Values:
    return np.where(x > 0, 1, elu(x, alpha) + alpha)


def softplus(x: Values, beta: float = 1, threshold: float = 20) -> Values:
    return np.where(beta * x > threshold, x, np.logaddexp(beta * x, 0) / beta)


def softplus_slope(x: Values, beta: float = 1, threshold: float = 20) -> Values:
    return np.where(beta * x > threshold, 1, sigmoid(beta * x))


def mish(x: Values) -> Values:
    return x * np.tanh(softplus(x))


def mish_slope(x: Values) -> Values:
    return np.tanh(softplus(x)) + x * tanh_slope(softplus(x)) * sigmoid(x)


def unit_slope(x: Values) -> Values:
    return 1


def applied(x: Values, *factors: Values, activation: Function, numbers: Sequence[float]) -> Values:
    y = activation(x, *numbers)
    for factor in factors:
        y = y * factor
    return y


@dataclass(frozen=True)
class Activation(Formula):
    label: str
    function: Function
    slope: Function
    numbers: tuple[float, ...] = ()
    is_tunable: bool = False  # its name says nothing of its numbers

    @property
    def name(self) -> str:
        return self.label

    def has_guessed_number(self, call: Call) -> bool:
        return self.is_tunable

    def __str__(self) -> str:
        return f"{self.label}({', '.join(map(spelled, self.numbers))})" if self.is_tunable else self.label

    def forward(self, call: Call) -> Sequence[Computation]:
        require(call.output == 0)
        return [self.times(self.function, call.result, call.real("input"))]

    def backward(self, call: Call, arriving: View, operand: str) -> Sequence[Computation]:
        require(operand == "input")
        return [self.times(self.slope, call.result, call.real("input"), arriving)]

    def times(self, function: Function, result: View, *operands: View) -> Computation:
        """Return the function of the first operand, times the others."""
        return blockwise(applied, operands, result, activation=function, numbers=self.numbers)

    def neighbours(self, call: Call) -> Iterator[Formula]:
        return (replace(LEAKY_RELU, numbers=(slope,)) for slope in _SLOPES)

    def against(self, right: Formula, whose: str) -> tuple[Kind, str]:
        if (self, right) == (GELU_TANH, GELU):
            return Kind.FORMULA, f"computes GELU's tanh form; {whose} the exact one"
        return super().against(right, whose)


@dataclass(frozen=True)
class Gated(Formula):
    """An activation of one half of the input times the other half; or of the input times another operand."""

    activation: Activation
    axis: int = -1
    gate: int = 0  # the half that is activated
    other: str = ""

    @property
    def name(self) -> str:
        return f"gated {self.activation.name}"

    def __str__(self) -> str:
        return f"{self.name}, its gate {('first', 'second')[self.gate]}"

    def forward(self, call: Call) -> Sequence[Computation]:
        require(call.output == 0)
        return [self.activation.times(self.activation.function, call.result, *self._operands(call))]

    def backward(self, call: Call, arriving: View, operand: str) -> Sequence[Computation]:
        (gate, up), own = self._operands(call), self.activation
        if self.other:
            is_gate = operand == ("input", self.other)[self.gate]
            of_gate, of_up = (call.result, None) if is_gate else (None, call.result)
        else:
            of_gate, of_up = self._halves(call.result)
        parts = (own.slope, of_gate, (gate, up, arriving)), (own.function, of_up, (gate, arriving))
        return [own.times(function, result, *operands) for function, result, operands in parts if result]

    def _operands(self, call: Call) -> Sequence[View]:
        if self.other:
            return (call.real("input"), call.real(self.other))[:: 1 - 2 * self.gate]
        return self._halves(call.real("input"))

    def _halves(self, view: View) -> Sequence[View]:
        axis, box = normal_axis(self.axis, view.shape), whole(view.shape)
        half, odd = divmod(view.shape[axis], 2)
        require(not odd)
        halves = [crop(view, (*box[:axis], slice(at, at + half), *box[axis + 1 :])) for at in (0, half)]
        return halves[:: 1 - 2 * self.gate]


IDENTITY = Activation("identity", same, unit_slope)
RELU = Activation("ReLU", leaky, leaky_slope)
RELU6 = Activation("ReLU6", clipped, clipped_slope, (0, 6))
SQUARED_RELU = Activation("squared ReLU", squared_relu, squared_relu_slope)
LEAKY_RELU = Activation("leaky ReLU", leaky, leaky_slope, (0.01,), is_tunable=True)
GELU = Activation("the exact GELU", gelu, gelu_slope)
GELU_TANH = Activation("GELU's tanh form", gelu_tanh, gelu_tanh_slope)
QUICK_GELU = Activation("GELU's sigmoid form", swish, swish_slope, (1.702,))
SILU = Activation("SiLU", swish, swish_slope)
MISH = Activation("Mish", mish, mish_slope)
HARDSWISH = Activation("hard swish", hardswish, hardswish_slope)
SIGMOID = Activation("sigmoid", sigmoid, sigmoid_slope)
HARDSIGMOID = Activation("hard sigmoid", hardsigmoid, hardsigmoid_slope)
TANH = Activation("tanh", np.tanh, tanh_slope)
HARDTANH = Activation("hard tanh", clipped, clipped_slope, (-1, 1), is_tunable=True)
ELU = Activation("ELU", elu, elu_slope, (1,), is_tunable=True)
SOFTPLUS = Activation("softplus", softplus, softplus_slope, (1, 20), is_tunable=True)

_PLAIN = (IDENTITY, GELU, GELU_TANH, SILU, RELU, QUICK_GELU, SQUARED_RELU, RELU6, LEAKY_RELU, MISH, HARDSWISH)
_PLAIN += (SIGMOID, HARDSIGMOID, TANH, HARDTANH, ELU, SOFTPLUS)  # type: ignore[assignment]
_GATES = (SILU, GELU, GELU_TANH, SIGMOID, RELU)
_SLOPES = (0.1, 0.2, 0.02, 0.05, 0.25, 0.3)


def guesses(call: Call) -> Iterator[Formula]:
    shape, output = call.real("input").shape, (call.arriving or call.result).shape
    others = [name for name, view in call.tensors.items() if name != "input" and view.shape == shape]
    if output == shape:
        yield from (Gated(each, gate=at, other=name) for name in others[:1] for each in _GATES for at in (0, 1))
        yield from _PLAIN
        yield from LEAKY_RELU.neighbours(call)
    elif 2 * math.prod(output) == math.prod(shape):
        yield from itertools.starmap(Gated, itertools.product(_GATES, (-1, 1), (0, 1)))


def _just(*formulas: Formula) -> Offer:
    return lambda _: formulas


def _tuned(activation: Activation, *names: str) -> Offer:
    return lambda call: [replace(activation, numbers=tuple(map(call.number, names, activation.numbers)))]


def _gelu(call: Call) -> Sequence[Formula]:
    if not (call.is_api or call.has("approximate")):
        return GELU, GELU_TANH
    return [GELU_TANH if call.get("approximate") == "tanh" else GELU]


def _dropout(call: Call) -> Sequence[Formula]:
    require(not call.setting("training", True) or call.number("p", 0.5) == 0)
    return [IDENTITY]


def _glu(activation: Activation, gate: int) -> Offer:
    return lambda call: [Gated(activation, call.integers("dim", 1, -1)[0], gate)]


def _geglu(call: Call) -> Sequence[Formula]:
    gate = 0 if call.setting("activate_left") else 1
    return [Gated(each, call.integers("dim", 1, -1)[0], gate) for each in (GELU_TANH, GELU)]


def _spec(traits: Trait, names: str, classes: str, formulas: Offer, settings: str = "") -> OpSpec:
    signature = f"input {settings} inplace"
    return OpSpec("activation", traits, names, classes=classes, signature=signature, formulas=formulas, guesses=guesses)


_SMOOTH, _KINKED = Trait.NONE, Trait.KINKED
SQUASHES = Trait.AMPLIFIES | Trait.SATURATES
_TANH_FORMS = "NewGELUActivation FastGELUActivation AccurateGELUActivation GELUTanh PytorchGELUTanh"
SPECS = (
    _spec(_KINKED, "relu", "ReLU", _just(RELU)),
    _spec(_KINKED, "relu6", "ReLU6", _just(RELU6)),
    _spec(_KINKED, "leaky_relu", "LeakyReLU", _tuned(LEAKY_RELU, "negative_slope"), "negative_slope"),
    _spec(_KINKED, "hardswish", "Hardswish", _just(HARDSWISH)),
    _spec(_KINKED, "", "ReLUSquaredActivation", _just(SQUARED_RELU)),
    _spec(_SMOOTH, "gelu npu_gelu", "GELU", _gelu, "approximate"),
    _spec(_SMOOTH, "", "GELUActivation", _just(GELU)),
    _spec(_SMOOTH, "", _TANH_FORMS, _just(GELU_TANH)),
    _spec(_SMOOTH, "npu_fast_gelu fast_gelu", "QuickGELUActivation", _just(QUICK_GELU)),
    _spec(_SMOOTH, "silu npu_silu", "SiLU SiLUActivation", _just(SILU)),
    _spec(_SMOOTH, "mish npu_mish", "Mish MishActivation", _just(MISH)),
    _spec(_SMOOTH, "npu_swiglu", "", _glu(SILU, 0), "dim"),
    _spec(_SMOOTH, "npu_geglu", "", _geglu, "dim approximate activate_left"),
    _spec(_SMOOTH, "glu", "GLU", _glu(SIGMOID, 1), "dim"),
    _spec(_SMOOTH, "elu", "ELU", _tuned(ELU, "alpha"), "alpha"),
    _spec(_SMOOTH, "softplus", "Softplus", _tuned(SOFTPLUS, "beta", "threshold"), "beta threshold"),
    _spec(SQUASHES, "sigmoid", "Sigmoid", _just(SIGMOID)),
    _spec(SQUASHES, "tanh", "Tanh", _just(TANH)),
    _spec(SQUASHES | Trait.KINKED, "hardsigmoid", "Hardsigmoid", _just(HARDSIGMOID)),
    _spec(SQUASHES | Trait.KINKED, "hardtanh", "Hardtanh", _tuned(HARDTANH, "min_val", "max_val"), "min_val max_val"),
    OpSpec(
        "dropout",
        names="Functional.dropout",
        classes="Dropout",
        signature="input p training inplace",
        formulas=_dropout,
    ),
    OpSpec("activation", _KINKED, words="relu prelu rrelu hardswish", guesses=guesses),
    OpSpec("activation", _SMOOTH, words="gelu silu swish hswish mish", guesses=guesses),
    OpSpec("activation", SQUASHES, words="tanh sigmoid logsigmoid hsigmoid", guesses=guesses),
    OpSpec("activation", SQUASHES | Trait.KINKED, words="hardtanh hardsigmoid", guesses=guesses),
)
