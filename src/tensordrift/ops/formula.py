"""The form of a reference formula."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tensordrift.ops.calls import Call, require
from tensordrift.ops.computations import Blockwise, Computation, blockwise
from tensordrift.tensors.transforms import permute, reshape
from tensordrift.tensors.views import View
from tensordrift.vocabulary import Kind


class Formula(ABC):
    """One thing that an op may compute, with every setting fixed. It raises ValueError for a call that cannot fit."""

    @property
    @abstractmethod
    def name(self) -> str:
        """Its words in `tensors.formula`, such as "layer norm"."""

    @property
    def family(self) -> type:
        return type(self)

    @property
    def rounds_operands(self) -> bool:
        """Whether it multiplies matrices, and so may round its operands first, as autocast and TF32 do."""
        return False

    def has_guessed_number(self, call: Call) -> bool:
        """Return whether a near miss could lie in a setting, such as an epsilon, that the call does not record."""
        return False

    @abstractmethod
    def forward(self, call: Call) -> Sequence[Computation]:
        """Return the computations that together give the call's result."""

    def backward(self, call: Call, arriving: View, operand: str) -> Sequence[Computation]:
        """Return the computations that together give the gradient of an operand, which is the call's result."""
        raise ValueError("it has no gradient here")

    def neighbours(self, call: Call) -> Iterable["Formula"]:
        """Return what a faulty kernel might compute in its place, beside the guesses of the catalogue."""
        return ()

    def against(self, right: "Formula", whose: str) -> tuple[Kind, str]:
        """Return the kind and the cause of a fault that computes this, where `whose` computes `right`."""
        return Kind.FORMULA, f"computes {self}; {whose} {right}"

    def __str__(self) -> str:
        return self.name


Offer = Callable[[Call], Iterable[Formula]]


@dataclass(frozen=True)
class Gradient(Formula):
    """The gradient of one operand of a formula."""

    of: Formula
    operand: str
    transposed: bool = False  # as autograd holds that of a linear layer's weight

    @property
    def name(self) -> str:
        return self.of.name

    @property
    def family(self) -> type:
        return self.of.family

    @property
    def rounds_operands(self) -> bool:
        return self.of.rounds_operands

    def has_guessed_number(self, call: Call) -> bool:
        return self.of.has_guessed_number(call)

    def forward(self, call: Call) -> Sequence[Computation]:
        result = permute(call.result, (1, 0)) if self.transposed else call.result
        require(result.shape == call.real(self.operand).shape)
        assert call.arriving is not None
        return self.of.backward(call._replace(result=result), call.arriving, self.operand)

    def neighbours(self, call: Call) -> Iterable[Formula]:
        return (replace(self, of=other) for other in self.of.neighbours(call))

    def against(self, right: Formula, whose: str) -> tuple[Kind, str]:
        return self.of.against(right.of if isinstance(right, Gradient) else right, whose)


def same(x: Any) -> Any:
    return x


def summed_to(terms: View, gradient: View, shape: Sequence[int]) -> Blockwise:
    """Return the gradient of a bias of this shape: the sum of those that arrive, over the axes that it lacks."""
    spread = (1,) * (len(terms.shape) - len(shape)) + tuple(shape)
    summed = [axis for axis, size in enumerate(spread) if size == 1]
    return blockwise(same, [terms], reshape(gradient, spread), summed=summed)


def spelled(number: float) -> str:
    """Return a number as people write it: 1e-5, and not 1e-05 or 0.00001."""
    mantissa, _, exponent = f"{number:.2e}".partition("e")  # Inf has none
    return f"{float(mantissa):g}e{int(exponent)}" if int(exponent or 0) < -2 else f"{number:.4g}"
