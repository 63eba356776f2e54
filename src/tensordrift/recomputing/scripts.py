"""A script that computes one op again with NumPy alone, and the arrays that it reads."""

import inspect
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib.resources import files
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np
from jinja2 import Environment, StrictUndefined

from tensordrift.ops import rounded
from tensordrift.ops.computations import Blockwise, Computation, Contraction, Labelled
from tensordrift.recomputing.measuring import Bound, bind
from tensordrift.tensors.boxes import Box
from tensordrift.tensors.taken import Held
from tensordrift.tensors.transforms import Derived
from tensordrift.tensors.views import Array, View

# What the script has in the place of the functions that also carry rounding errors.
_STAND_INS = {
    "erf": "erf = np.vectorize(math.erf)",
    "kept_wide": "kept_wide = np.asarray",
    "value_of": "value_of = np.asarray",
}


class Script(NamedTuple):
    text: str
    arrays: Mapping[str, View]  # by the names of their files, less ".npy"


@dataclass(frozen=True)
class _Operand(Derived):
    name: str

    def read(self, box: Box) -> Array:
        return self.source.read(box)

    def spelled(self, save: Callable[[View], str]) -> str:
        return f'load("{self.name}")'


def script(name: str, bound: Bound, rounding: float) -> Script:
    """Return the script for the result `name`. It holds the dump's texts only as quoted strings."""
    writer, call = _Writer(), bound.call
    operands = {key: writer.named(key, view) for key, view in call.tensors.items()}
    arriving = call.arriving and writer.named("arriving_gradient", call.arriving)
    call = call._replace(
        arguments={**call.arguments, **operands}, arriving=arriving, result=writer.named("result", call.result)
    )
    described = {key: f"{view.dtype} {list(view.shape)}" for key, view in writer.arrays.items()}
    # A sum over ranks has operands that the call itself lacks.
    parts = again.parts if (again := bind(bound.formula, call)) and again.terms == bound.terms else bound.parts
    lines = list(map(writer.part, parts))
    settings = {key: value for key, value in (*call.attributes.items(), *call.arguments.items()) if key not in operands}
    template = files(__package__).joinpath("reproduce.py.jinja").read_text("utf-8")
    environment = Environment(undefined=StrictUndefined, trim_blocks=True, keep_trailing_newline=True)
    environment.filters["quoted"] = lambda text: ascii(str(text))
    facts = {"Result": name, "Op": call.type, "Formula": bound.formula, "Settings": settings, **described}
    text = environment.from_string(template).render(
        facts=facts, functions=writer.functions.values(), parts=lines, rounding=rounding
    )
    return Script(text, writer.arrays)


class _Writer:
    def __init__(self) -> None:
        self.arrays: dict[str, View] = {}
        self.functions: dict[str, str] = {}
        self._constants: dict[object, str] = {}

    def named(self, key: str, view: View) -> View:
        name = re.sub(r"[^a-z0-9]", "_", key.lower())[:40]
        name = f"{name}_{len(self.arrays)}" if name in self.arrays or not name[:1].isalpha() else name
        self.arrays[name] = view
        return _Operand(view.dtype, view.shape, view, name)

    def part(self, work: Computation) -> tuple[str, str]:
        """Return the expressions of a part's observed values, and of the right ones."""
        if isinstance(work, Contraction):
            return self._view(work.observed.view), self._product(work)
        return self._view(work.observed), self._blockwise(work)

    def _product(self, work: Contraction) -> str:
        axes, factors = work.observed.axes, f"{self._view(work.left.view)}, {self._view(work.right.view)}"
        equation = ascii(f"{work.left.axes},{work.right.axes}->{axes}")
        text = f"{work.alpha} * " * (work.alpha != 1) + f"np.einsum({equation}, {factors}, optimize=True)"
        if work.bias:
            text += " + " + f"{work.beta} * " * (work.beta != 1) + self._broadcast(work.bias, work)
        return text

    def _broadcast(self, bias: Labelled, work: Contraction) -> str:
        shape = tuple(work.sizes[axis] if axis in bias.axes else 1 for axis in work.observed.axes)
        return f"{self._view(bias.view)}.reshape({shape})"

    def _blockwise(self, work: Blockwise) -> str:
        operands = [self._view(view) if view else "None" for view in work.operands]
        settings = [f"{key}={self._value(value)}" for key, value in work.settings.items()]
        text = f"{self._value(work.function)}({', '.join([*operands, *settings])})"
        return f"{text}.sum({work.summed}, keepdims=True)" if work.summed else text

    def _view(self, view: View) -> str:
        return view.spelled(self._constant)

    def _constant(self, view: View) -> str:
        """Return the expression of an array that the formula makes, such as the index of a convolution's windows."""
        key = (view.shape, view.values.tobytes()) if isinstance(view, Held) else id(view)
        if key not in self._constants:
            self._constants[key] = self._view(self.named("constant", view))
        return self._constants[key]

    def _value(self, value: Any) -> str:
        if isinstance(value, np.ufunc):
            return f"np.{value.__name__}"
        if not isinstance(value, FunctionType):
            return repr(value)
        if (name := value.__name__) not in self.functions:
            is_own = value.__module__ != rounded.__name__
            self.functions[name] = inspect.getsource(value).strip() if is_own else _STAND_INS[name]
            for used in value.__code__.co_names if is_own else ():
                if isinstance(function := value.__globals__.get(used), FunctionType):
                    self._value(function)
        return name
