"""Rotary embedding: the tables of cosines and sines, and the rotation by them."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tensordrift.ops.calls import Call, require
from tensordrift.ops.computations import Computation, blockwise
from tensordrift.ops.formula import Formula
from tensordrift.ops.rounded import Values
from tensordrift.ops.spec import OpSpec
from tensordrift.tensors import dtypes
from tensordrift.tensors.taken import held, take
from tensordrift.tensors.transforms import reshape
from tensordrift.tensors.views import Array, View


def rotated(x: Values, partner: Values, sign: Values, cos: Values, sin: Values) -> Values:
    return x * cos + np.where(sign, partner, -partner) * sin


def table(positions: Values, frequencies: Values, wave: Values, scale: float) -> Values:
    return wave(positions * frequencies) * scale


def _pairs(width: int, interleaved: bool) -> Array:
    """Return the number of the pair that each channel belongs to."""
    require(width % 2 == 0)
    return np.arange(width) // 2 if interleaved else np.arange(width) % (width // 2)


@dataclass(frozen=True)
class Rotation(Formula):
    interleaved: bool = False
    inputs: tuple[str, ...] = ("input",)  # one for each output
    cos: str = "cos"
    sin: str = "sin"
    heads: int | None = None  # the axis of the input that the tables lack, if they do not broadcast as they are
    name = "rotary embedding"

    def __str__(self) -> str:
        return f"a rotation of {'neighbouring channels' if self.interleaved else 'the two halves'}"

    def forward(self, call: Call) -> Sequence[Computation]:
        x = call.real(self.inputs[call.output])
        width, channels = x.shape[-1], np.arange(x.shape[-1])
        partners = channels ^ 1 if self.interleaved else (channels + width // 2) % width
        cos, sin = (self._spread(call.real(name), width) for name in (self.cos, self.sin))
        operands = x, take(x, len(x.shape) - 1, partners), held(partners < channels), cos, sin
        return [blockwise(rotated, operands, call.result)]

    def neighbours(self, call: Call) -> Iterator[Formula]:
        yield replace(self, interleaved=not self.interleaved)

    def _spread(self, view: View, width: int) -> View:
        pairs = _pairs(width, self.interleaved)
        if 2 * view.shape[-1] == width:
            view = take(view, len(view.shape) - 1, pairs)
        if self.heads is None:
            return view
        return reshape(view, (*view.shape[: self.heads + 1], 1, *view.shape[self.heads + 1 :]))


@dataclass(frozen=True)
class Table(Formula):
    """The cosines, and then the sines, of each position times each frequency."""

    positions: str
    scale: float
    interleaved: bool
    name = "rotary table"

    def has_guessed_number(self, call: Call) -> bool:
        return True

    def __str__(self) -> str:
        return f"a table for {'neighbouring channels' if self.interleaved else 'two halves'}, times {self.scale:.4g}"

    def forward(self, call: Call) -> Sequence[Computation]:
        positions, frequencies = call.tensor(self.positions), call.real("inv_freq")
        if call.result.shape[-1] != frequencies.shape[0]:
            frequencies = take(frequencies, 0, _pairs(call.result.shape[-1], self.interleaved))
        operands = reshape(positions, (*positions.shape, 1)), frequencies
        return [blockwise(table, operands, call.result, wave=(np.cos, np.sin)[call.output], scale=self.scale)]


def _rotary_mul(call: Call) -> Iterator[Formula]:
    require((mode := call.setting("rotary_mode", "half")) in ("half", "interleave"))
    yield Rotation(mode == "interleave", cos="r1", sin="r2")


def _of_query_and_key(call: Call) -> Iterator[Formula]:
    require((mode := call.setting("rotary_mode", "half")) in ("half", "interleave"))
    yield Rotation(mode == "interleave", ("query", "key"))


def guesses(call: Call) -> Iterator[Formula]:
    if "inv_freq" in call.tensors:
        scale = recorded if isinstance(recorded := call.get("attention_scaling"), float) else 1.0
        for name in (name for name, view in call.tensors.items() if dtypes.is_discrete(view.dtype)):
            yield from (Table(name, scale, interleaved) for interleaved in (False, True))
        return
    *inputs, cos, sin = (name for name, view in call.tensors.items() if not dtypes.is_discrete(view.dtype))
    require(len(inputs) in (1, 2) and call.tensor(cos).shape == call.tensor(sin).shape)
    for interleaved, heads in itertools.product((False, True), (None, -3, -2)):
        yield Rotation(interleaved, tuple(inputs), cos, sin, heads)


SPECS = (
    OpSpec("rotary", names="npu_rotary_mul", signature="input r1 r2 rotary_mode", formulas=_rotary_mul),
    OpSpec(
        "rotary",
        names="npu_apply_rotary_pos_emb",
        signature="query key cos sin layout rotary_mode",
        formulas=_of_query_and_key,
    ),
    OpSpec("rotary", words="rotary rope", guesses=guesses),
)
