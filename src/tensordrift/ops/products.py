"""Products: linear layers, matrix products and einsum."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from string import ascii_uppercase

from tensordrift.ops.calls import Call, require
from tensordrift.ops.computations import Computation, Labelled, contraction
from tensordrift.ops.formula import Formula, Offer, summed_to
from tensordrift.ops.spec import OpSpec
from tensordrift.tensors.views import View

_LINEAR, _TRANSPOSED = "...k,nk->...n", "...k,kn->...n"
_BY_AXES = {(1, 1): "k,k->", (1, 2): "k,...kn->...n", (2, 1): "...mk,k->...m", (2, 2): "...mk,...kn->...mn"}


@dataclass(frozen=True)
class Product(Formula):
    """`alpha * einsum(equation, left, right) + beta * bias`. The fields name the call's operands."""

    equation: str
    left: str = "input"
    right: str = "weight"
    bias: str = "bias"
    alpha: float = 1
    beta: float = 1
    rounds_operands = True

    @property
    def name(self) -> str:
        return "linear" if self.equation in (_LINEAR, _TRANSPOSED) else "matmul"

    def __str__(self) -> str:
        factors = f" with alpha {self.alpha:g} and beta {self.beta:g}" * ((self.alpha, self.beta) != (1, 1))
        return {_LINEAR: "x @ weight.T", _TRANSPOSED: "x @ weight"}.get(self.equation, self.equation) + factors

    def forward(self, call: Call) -> Sequence[Computation]:
        require(call.output == 0)
        left, right, result = self._labelled(call, call.result)
        bias = call.optional(self.bias) if self.beta else None
        added = Labelled(bias, result.axes[len(result.axes) - len(bias.shape) :]) if bias else None
        return [contraction(left, right, result, added, self.alpha, self.beta)]

    def backward(self, call: Call, arriving: View, operand: str) -> Sequence[Computation]:
        left, right, output = self._labelled(call, arriving)
        if operand == self.left:
            return [contraction(output, right, Labelled(call.result, left.axes), alpha=self.alpha)]
        if operand == self.right:
            return [contraction(left, output, Labelled(call.result, right.axes), alpha=self.alpha)]
        require(operand == self.bias and self.beta == 1)
        return [summed_to(arriving, call.result, call.result.shape)]

    def _labelled(self, call: Call, output: View) -> list[Labelled]:
        """Return both factors and the output. The axes of an ellipsis get capitals, counted from its end."""
        views = call.real(self.left), call.real(self.right), output
        spans = zip(views, self.equation.replace("->", ",").split(","), strict=True)
        return [
            Labelled(view, axes.replace("...", ascii_uppercase[: len(view.shape) - len(axes) + 3][::-1]))
            for view, axes in spans
        ]


def _linear(_: Call) -> Iterator[Formula]:
    yield Product(_LINEAR)


def _matmul(call: Call, left: str = "input", right: str = "other", bias: str = "bias") -> Iterator[Formula]:
    axes = min(len(call.tensor(left).shape), 2), min(len(call.tensor(right).shape), 2)
    require(axes in _BY_AXES)
    alpha, beta = (call.number(name, 1) if call.is_api else 1 for name in ("alpha", "beta"))
    yield Product(_BY_AXES[axes], left, right, bias, alpha, beta)


def _mm(call: Call) -> Iterator[Formula]:
    return _matmul(call, right="mat2")


def _addmm(call: Call) -> Iterator[Formula]:
    return _matmul(call, "mat1", "mat2", "input")


def _baddbmm(call: Call) -> Iterator[Formula]:
    return _matmul(call, "batch1", "batch2", "input")


def einsum(call: Call) -> Iterator[Formula]:
    equation = str(call.setting("equation")).replace(" ", "")
    require("->" in equation and not ("..." in equation and equation != equation.lower()))
    yield Product(equation, "left", "right")


def linear_of_transposed(_: Call) -> Iterator[Formula]:
    """Yield the formula of Hugging Face's Conv1D."""
    yield Product(_TRANSPOSED)


def guesses(call: Call) -> Iterator[Formula]:
    transposes = [("mk", "kn"), ("mk", "nk"), ("km", "kn"), ("km", "nk")]
    if "weight" in call.tensors and len(call.tensor("weight").shape) == 2:
        yield from (Product(_LINEAR), Product(_TRANSPOSED))
        transposes = transposes[2:]
    if len(names := list(call.tensors)) in (2, 3):
        for left, right in transposes:
            yield Product(f"...{left},...{right}->...mn", names[0], names[1], (*names, "")[2])


def _spec(names: str, signature: str, formulas: Offer, classes: str = "") -> OpSpec:
    return OpSpec("product", names=names, classes=classes, signature=signature, formulas=formulas, guesses=guesses)


SPECS = (
    _spec("linear npu_linear dense", "input weight bias", _linear, "Linear NonDynamicallyQuantizableLinear"),
    _spec("matmul dot mv", "input other", _matmul),
    _spec("mm bmm", "input mat2", _mm),
    _spec("addmm", "input mat1 mat2 beta alpha", _addmm),
    _spec("baddbmm", "input batch1 batch2 beta alpha", _baddbmm),
    _spec("einsum", "equation left right", einsum),
    OpSpec("product", names="matmulv2 matmulv3 batchmatmul batchmatmulv2 batchmatmulv3", guesses=guesses),
    OpSpec("product", names="bilinear", words="linear matmul batchmatmul groupmatmul", guesses=guesses),
)
