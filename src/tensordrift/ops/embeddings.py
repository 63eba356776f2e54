"""Embeddings: rows of a table."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tensordrift.ops.calls import Call, require
from tensordrift.ops.computations import Computation, blockwise
from tensordrift.ops.formula import Formula, spelled
from tensordrift.ops.rounded import Values
from tensordrift.ops.spec import OpSpec
from tensordrift.tensors import dtypes
from tensordrift.tensors.taken import held, take


def scaled(rows: Values, scale: Values) -> Values:
    return rows if scale is None else rows * scale


@dataclass(frozen=True)
class Embedding(Formula):
    scale: float = 1
    name = "embedding"

    def __str__(self) -> str:
        return "a plain lookup" if self.scale == 1 else f"a lookup times {spelled(self.scale)}"

    def forward(self, call: Call) -> Sequence[Computation]:
        indices, table = call.tensor("input"), call.real("weight")
        require(call.output == 0 and dtypes.is_discrete(indices.dtype) and indices.shape and len(table.shape) == 2)
        require(call.result.shape == (*indices.shape, table.shape[1]))
        index = indices.read_all().astype(np.int64)
        require(index.min() >= 0 and index.max() < table.shape[0])
        scale = None if self.scale == 1 else held(np.array(self.scale))
        return [blockwise(scaled, [take(table, 0, index), scale], call.result)]


def _plain(call: Call) -> Iterator[Formula]:
    require(call.get("max_norm") is None)
    yield Embedding()


def guesses(call: Call) -> Iterator[Formula]:
    require(dtypes.is_discrete(call.tensor("input").dtype))
    yield from (Embedding(), Embedding(math.sqrt(call.tensor("weight").shape[-1])))


SPECS = (
    OpSpec(
        "embedding",
        names="Functional.embedding",
        classes="Embedding",
        signature="input weight padding_idx max_norm norm_type scale_grad_by_freq sparse",
        formulas=_plain,
        guesses=guesses,
    ),
)
