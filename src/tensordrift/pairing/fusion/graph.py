"""A compiled graph: its ops, the original ops inside each, and the groups that they form."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import NamedTuple

from tensordrift.ops.lookup import is_a
from tensordrift.ops.spec import Trait
from tensordrift.tensors.boxes import Shape


class Relation(StrEnum):
    """Of original ops to compiled ones."""

    ONE_TO_ONE = "one_to_one"
    MANY_TO_ONE = "many_to_one"
    ONE_TO_MANY = "one_to_many"
    MANY_TO_MANY = "many_to_many"
    L1 = "l1"


class Edge(NamedTuple):
    op: str
    output: int

    def __str__(self) -> str:
        return f"{self.op}:output:{self.output}"


@dataclass(frozen=True, slots=True)
class Output:
    origin: str = ""  # the original op whose tensor this is
    origin_output: int | None = None  # None: that of the same number
    layout: str | None = None  # of the original's tensor
    shape: Shape | None = None
    dtype: str = ""
    codes: str | None = None  # if it holds quantised codes, its origin in the quantised model


@dataclass(frozen=True, slots=True)
class Node:
    name: str
    type: str
    id: int
    inputs: tuple[Edge, ...]
    outputs: tuple[Output, ...]
    originals: tuple[str, ...]  # none, if the compiler inserted it
    fused: bool = False  # the rules list its originals
    multiop: bool = False
    l1: str = ""
    no_task: bool = False
    quantises: bool = False
    dequantises: bool = False
    in_pair: bool = False  # it takes codes and gives codes, between a quantising op and a dequantising one
    group: int = 0

    @property
    def is_inner(self) -> bool:
        return self.multiop and not any(output.origin for output in self.outputs)

    @property
    def is_constant(self) -> bool:
        return is_a(self.type, "constant")

    @property
    def runs(self) -> bool:
        return not (self.no_task or is_a(self.type, Trait.NO_KERNEL))

    @property
    def passes_through(self) -> bool:
        """Whether it changes only the dtype or the layout, so that its output has the golden of its input."""
        return is_a(self.type, "cast") and not self.fused and bool(self.inputs)


class Source(NamedTuple):
    """The output that a tensor comes from, casts and changes of layout aside."""

    node: Node
    number: int
    output: Output

    @property
    def origin(self) -> Edge | None:
        number = self.number if self.output.origin_output is None else self.output.origin_output
        return Edge(self.output.origin, number) if self.output.origin else None


class Graph:
    """Its nodes are in order of execution."""

    def __init__(self, path: str, names: Iterable[str], nodes: Iterable[Node]) -> None:
        self.path, self.names, self.nodes = path, frozenset(names), tuple(nodes)
        self.by_name = {node.name: node for node in self.nodes}
        self.groups: dict[int, list[Node]] = defaultdict(list)
        for node in self.nodes:
            self.groups[node.group].append(node)

    def with_nodes(self, nodes: Iterable[Node]) -> "Graph":
        return Graph(self.path, self.names, nodes)

    def relation(self, node: Node) -> Relation:
        first, *others = self.groups[node.group]
        if not others:
            return Relation.MANY_TO_ONE if len(first.originals) > 1 else Relation.ONE_TO_ONE
        return Relation.L1 if first.l1 else Relation.MANY_TO_MANY if len(first.originals) > 1 else Relation.ONE_TO_MANY

    def source(self, edge: Edge) -> Source | None:
        """Return what feeds the edge, or None if that is outside the graph. Raises ValueError for a circle."""
        passed = set()
        while (node := self.by_name.get(edge.op)) and node.passes_through:
            if edge in passed:
                raise ValueError("its inputs lead in a circle")
            passed.add(edge)
            edge = node.inputs[edge.output if edge.output < len(node.inputs) else 0]
        if node is None:
            return None
        outputs = node.outputs or (Output(),)
        return Source(node, edge.output, outputs[edge.output if edge.output < len(outputs) else 0])


def grouped(nodes: Sequence[Node]) -> list[Node]:
    """Return the nodes with their groups, numbered as they appear: one L1 subgraph, or else the same originals."""
    numbers: dict[object, int] = {}
    keys = (node.l1 or node.originals or (node.name,) for node in nodes)
    return [replace(node, group=numbers.setdefault(key, len(numbers))) for node, key in zip(nodes, keys, strict=True)]
