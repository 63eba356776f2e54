"""Telling which tensors are logits or log-probabilities."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tensordrift import patterns
from tensordrift.formats.records import Op, Tensor
from tensordrift.ops import lookup
from tensordrift.pairing.traces import OpPair
from tensordrift.tensors.boxes import squeezed
from tensordrift.vocabulary import Phase, Role

LOG_PROBABILITIES = re.compile(r"(?i)log_?prob(abilitie)?s?([^a-z]|$)|logps")
_LOGITS = re.compile(r"(?i)(^|[./_])(?<!router_)(?<!gate_)(?<!attn_)(?<!attention_)logits([._][0-9]+)?(___.*)?$")
_HEADS = re.compile(r"(^|[./]|__)(lm_head|embed_out|output_layer)(\.\w+\.forward\.\d+\.output\.0|\.output(\.0)?)?$")

Found = tuple[int, Tensor, Tensor]  # a row, with the target's tensor and the golden's


@dataclass(frozen=True)
class Recogniser:
    declared: tuple[str, ...] = ()  # patterns

    def among(self, pairs: Sequence[OpPair]) -> list[Found]:
        """Return the declared rows; or else those named so, a head's, or results as wide as the vocabulary."""
        rows = list(_of_floats(pairs))
        if self.declared:
            return [
                row for _, row in rows if any(patterns.matches(p, each.name) for p in self.declared for each in row[1:])
            ]
        rows = [(op, row) for op, row in rows if 0 < len(row[1].shape or ()) <= 3]
        named = [row for op, row in rows if not op.parent and any(_is_named(each.name) for each in row[1:])]
        if found := named or [row for _, row in rows if "_" in row[1].name and _HEADS.search(row[1].name)]:
            return found
        tables = (
            t for op, _ in rows if lookup.is_a(op.type, "embedding") for t in op.tensors if t.role is Role.PARAMETER
        )
        words = {table.shape[0] for table in tables if table.shape and table.shape[0] != table.shape[-1]}
        return [row for op, row in rows if not op.parent and _takes_ids(op) and (row[1].shape or (0,))[-1] in words]


def _is_named(name: str) -> bool:
    return "log" in name.lower() and bool(_LOGITS.search(name) or LOG_PROBABILITIES.search(name.rpartition("/")[2]))


def _takes_ids(op: Op) -> bool:
    return not lookup.is_a(op.type, "embedding") and any(
        t.role is Role.INPUT and "int" in (t.dtype or "") for t in op.tensors
    )


def _of_floats(pairs: Sequence[OpPair]) -> Iterator[tuple[Op, Found]]:
    """Yield the forward outputs of which both sides have the values."""
    first = 0
    for pair in pairs:
        if (op := pair.target) and op.phase in (Phase.FORWARD, None) and not lookup.is_api(op.type):
            for row, (ours, theirs) in enumerate(pair.tensors, first):
                if not (ours and theirs and ours.view and theirs.view and ours.role is Role.OUTPUT):
                    continue
                is_real = "float" in ours.view.dtype and "float" in theirs.view.dtype and 0 not in ours.view.shape
                if is_real and not (ours.skip or theirs.skip or ours.check):
                    yield from [(op, (row, ours, theirs))] * (squeezed(ours.view.shape) == squeezed(theirs.view.shape))
        first += len(pair.tensors)
