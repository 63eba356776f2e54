"""Rows of the `op_mapping` table: where each of a graph's tensors lay, and why the rules leave some out."""

from enum import StrEnum
from typing import Any

from tensordrift.formats.ascend.reading import Placed
from tensordrift.formats.records import Tensor

TABLE = "op_mapping"


class Exclusion(StrEnum):
    UNCHOSEN = "unchosen"
    INNER_NODE = "inner_node"
    L1_MEMBER = "l1_member"
    QUANT_PAIR = "quant_pair"
    QUANT_EDGE = "quant_edge"
    NO_DUMP = "no_dump"


REASONS = {
    Exclusion.UNCHOSEN: "not chosen by --op",
    Exclusion.INNER_NODE: "an inner node: the framework has no such tensor",
    Exclusion.L1_MEMBER: "inside an L1 fusion, of which the first and the last op are compared",
    Exclusion.QUANT_PAIR: "of an op that works on quantised codes, between a quantising op and a dequantising one",
    Exclusion.QUANT_EDGE: "quantised codes, as a quantising op gives them or a dequantising op takes them",
}


def unchosen(tensor: Tensor | None) -> Tensor | None:
    return tensor and tensor._replace(skip=REASONS[Exclusion.UNCHOSEN], damage=None, is_unwanted=True)


def whereabouts(tensor: Tensor | None, placed: Placed | None, prefix: str = "") -> dict[str, Any]:
    found: dict[str, Any] = {"path": next(tensor.view.paths(), None)} if tensor and tensor.view else {}
    if placed:
        address = placed.address if placed.address < 1 << 63 else None
        found |= {"layout": placed.laid.layout, "stored_shape": placed.laid.view.shape, "address": address}
    return {prefix + name: value for name, value in found.items()}
