"""What the diagnosis needs of a graph: for each op, the compared ops that feed it, and its precision."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from tensordrift.formats.records import Op
from tensordrift.pairing.fusion import quantisation
from tensordrift.pairing.fusion.graph import Graph, Node


class Observed(NamedTuple):
    compared: bool  # any of an op's outputs
    rounds: bool  # it takes or gives codes, and so carries the error of rounding to them


def follow_edges(graph: Graph, observed: Mapping[str, Observed]) -> tuple[dict[str, Op], list[Node]]:
    """An op for each node; and the nodes whose faults could not show, as nothing at or after them is compared.

    An op with no compared output is followed further back, and the roundings on the way add up as noise does.
    """
    ops: dict[str, Op] = {}
    roundings: dict[str, int] = {}
    for node in graph.nodes:
        producers, before = list[str](), 0
        for name in (edge.op for edge in node.inputs if edge.op in ops):
            if observed[name].compared:
                producers.append(name)
            else:
                producers += ops[name].producers
                before = max(before, roundings[name])
        count = roundings[node.name] = before + (observed[node.name].rounds or node.quantises)
        ops[node.name] = Op(node.name, node.name, (), node.type)._replace(
            producers=tuple(dict.fromkeys(producers)),
            originals=() if node.originals == (node.name,) else tuple(dict.fromkeys(node.originals)),
            round_off=quantisation.ROUND_OFF * math.sqrt(count) if count else None,
        )
    seen = {name for name, outputs in observed.items() if outputs.compared}
    for node in reversed(graph.nodes):
        if node.name in seen:
            seen.update(edge.op for edge in node.inputs)
    return ops, [node for node in graph.nodes if node.name not in seen]
