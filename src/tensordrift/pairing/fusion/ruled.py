"""Pairing under rules: each tensor of a compiled graph finds its golden through the graph's edges."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from tensordrift.errors import InputError
from tensordrift.formats.ascend.names import file_key
from tensordrift.formats.ascend.reading import placed_in, tensor_at
from tensordrift.formats.records import Op, Tensor, Trace
from tensordrift.pairing.fusion import quantisation
from tensordrift.pairing.fusion.edges import Observed, follow_edges
from tensordrift.pairing.fusion.goldens import Goldens, number_of
from tensordrift.pairing.fusion.graph import Edge, Graph, Node, Relation
from tensordrift.pairing.fusion.partners import Partners, settle
from tensordrift.pairing.fusion.selection import chosen_groups
from tensordrift.pairing.fusion.table import REASONS, TABLE, Exclusion, whereabouts
from tensordrift.pairing.traces import Dumped, OpPair, Paired, pair_ops
from tensordrift.settings import Quantisation
from tensordrift.vocabulary import Role


class Ruled:
    """A Pairing. Not a dataclass, so that Prefect does not walk through the graph."""

    def __init__(self, graph: Graph, chosen: Sequence[str] = (), scales: Sequence[Quantisation] = ()) -> None:
        self.graph, self.groups, self.scales = graph, chosen_groups(graph, chosen), scales

    def __call__(self, target: Trace, golden: Trace) -> Paired:
        return _Pairer(self, target, golden).paired()


class _Pairer:
    def __init__(self, rules: Ruled, target: Trace, golden: Trace) -> None:
        self._rules, self._graph = rules, rules.graph
        self._dumps = {file_key(op.name): op for op in target.ops}
        self._turns = {op.name: turn for turn, op in enumerate(target.ops)}
        self._keys = {node.name: file_key(node.name) for node in self._graph.nodes}
        self._placed, self._goldens = placed_in(target), Goldens(golden, rules.graph)
        self._sharing = Counter(self._keys[node.name] for node in self._graph.nodes if node.runs)
        self._missing: list[str] = []

    def paired(self) -> Paired:
        if self._goldens.is_quantised and not quantisation.is_quantised(self._graph):
            raise InputError(f"The golden is quantised, and {self._graph.path} is not. Give the plain model's dump.")
        rows = {node.name: list(self._rows(node)) for node in self._graph.nodes}
        ops, unobserved = follow_edges(self._graph, {name: _observed(found) for name, found in rows.items()})
        flat = [(node, row) for node in self._graph.nodes for row in rows[node.name]]
        listed = set(self._keys.values())
        pairs = [
            *(OpPair(ops[name], None, [(row.target, row.golden) for row in found]) for name, found in rows.items()),
            *(pair_ops(op, None) for key, op in self._dumps.items() if key not in listed),
            *self._goldens.leftovers(self._rules.groups, {row.target.name for _, row in flat if row.target}),
        ]
        table = [self._record(node, row) | {"seq": seq} for seq, (node, row) in enumerate(flat)]
        notes = list(self._notes([row for _, row in flat], unobserved))
        problems = list(self._problems([row for node in unobserved for row in rows[node.name]]))
        return Paired(pairs, True, notes, problems, {TABLE: table}, dumped=_dumped(pairs))

    def _dump(self, node: Node) -> Op | None:
        return self._dumps.get(self._keys[node.name])

    def _rows(self, node: Node) -> Iterator[Partners]:
        exclusion = self._exclusion(node)
        if (dump := self._dump(node)) is None:
            yield from self._without_dump(node, exclusion)
            return
        numbers = [number_of(tensor, position) for position, tensor in enumerate(dump.tensors)]
        for tensor, number in zip(dump.tensors, numbers, strict=True):
            yield self._dumped(node, tensor, number, exclusion)
        if not (exclusion or any(tensor.damage for tensor in dump.tensors)):
            dumped = {n for tensor, n in zip(dump.tensors, numbers, strict=True) if tensor.role is Role.OUTPUT}
            yield from self._absent(node, (number for number in range(len(node.outputs)) if number not in dumped))

    def _exclusion(self, node: Node) -> Exclusion | None:
        if node.group not in self._rules.groups:
            return Exclusion.UNCHOSEN
        if node.is_inner:
            return Exclusion.INNER_NODE
        if self._graph.relation(node) is Relation.L1:
            dumped = {self._turns[op.name]: one for one in self._graph.groups[node.group] if (op := self._dump(one))}
            first, last = (dumped[min(dumped)], dumped[max(dumped)]) if dumped else (node, node)
            if node is not last and (node is not first or first.originals == last.originals):
                return Exclusion.L1_MEMBER
        return Exclusion.QUANT_PAIR if node.in_pair else None

    def _dumped(self, node: Node, tensor: Tensor, number: int, exclusion: Exclusion | None) -> Partners:
        edges = [Edge(node.name, number)] if tensor.role is Role.OUTPUT else node.inputs[number : number + 1]
        source = self._graph.source(edges[0]) if edges else None
        target = tensor._replace(name=tensor_at(node.name, tensor.role, number).name)
        if self._sharing[key := self._keys[node.name]] > 1:
            target = target._replace(damage=f"several ops of {self._graph.path} dump under the name {key}")
        found = Partners(target, self._goldens.take(source), source, exclusion, self._placed.get(tensor.name))
        return settle(node, found, self._goldens, self._rules.scales)

    def _without_dump(self, node: Node, exclusion: Exclusion | None) -> list[Partners]:
        has_origin = node.passes_through or any(output.origin for output in node.outputs)
        if exclusion:
            reason = REASONS[exclusion]
        elif not node.runs:
            reason = f"this {node.type} runs no kernel, so it has no dump"
        elif not has_origin and any(map(self._dump, self._graph.groups[node.group])):
            reason = "it has no dump, and the framework has no such tensor"
        else:
            self._missing.append(node.name)
            if rows := list(self._absent(node, range(len(node.outputs)))):
                return rows
            reason = "neither side has a dump of it"
        tensor = tensor_at(node.name, Role.OUTPUT, 0)._replace(skip=reason)
        return [Partners(tensor, None, self._graph.source(Edge(node.name, 0)), exclusion or Exclusion.NO_DUMP)]

    def _absent(self, node: Node, outputs: Iterable[int]) -> Iterator[Partners]:
        """Those of the outputs that the golden has."""
        for number in outputs:
            source = self._graph.source(Edge(node.name, number))
            if golden := self._goldens.take(source):
                yield Partners(None, golden, source, Exclusion.NO_DUMP)

    def _record(self, node: Node, row: Partners) -> dict[str, Any]:
        origin = row.source and row.source.origin
        return {
            **{"op_group": node.group, "op_id": node.id, "op": node.name, "op_type": node.type},
            **{"relation": self._graph.relation(node), "originals": node.originals, "exclusion": row.exclusion},
            "name": next(tensor.name for tensor in (row.target, row.golden) if tensor),
            "origin": origin and str(origin),
            "golden_layout": row.source and row.source.output.layout,
            **whereabouts(row.target, row.placed),
            **whereabouts(row.golden, row.golden and self._goldens.placed.get(row.golden.name), "golden_"),
        }

    def _problems(self, unobserved: Sequence[Partners]) -> Iterator[str]:
        """`unobserved` has the rows of the ops at and after which nothing is compared."""
        targets = (row.target for row in unobserved if row.target and not row.golden)
        if lacked := [each.name for each in targets if each.role is Role.OUTPUT and not (each.skip or each.damage)]:
            yield (
                f"The golden has nothing for {_some(lacked)}, and no output from there on was compared. "
                "Dump it, or choose the other ops with --op."
            )
        if self._missing:
            yield (
                f"The target has no dump of {_some(self._missing)}, which {self._graph.path} lists. "
                "Dump every op, or choose some with --op."
            )

    def _notes(self, rows: Sequence[Partners], unobserved: Sequence[Node]) -> Iterator[str]:
        origins = (output.origin for node in self._graph.nodes for output in node.outputs)
        if not self._goldens.is_quantised and quantisation.is_marked(origins):
            yield "The target is quantised, and the golden seems not to be. --quant-rules pairs more of their ops."
        outputs = (row.target for row in rows if row.target and row.target.role is Role.OUTPUT)
        if codes := sum(tensor.skip == quantisation.CODES for tensor in outputs):
            yield (
                f"Outputs that hold quantised codes were not compared ({codes:,}), so a fault in such an op shows in "
                "the next. The setting `quantisation` can give their scales."
            )
        blind = [node.name for node in unobserved if self._dump(node)]
        if blind and len(self._rules.groups) == len(self._graph.groups):
            yield f"A fault in {_some(blind)} would not show: no output from there on was compared."


def _dumped(pairs: Sequence[OpPair]) -> tuple[Dumped, Dumped]:
    """Return the graph's ops with the target's tensors, and with their goldens. A weight is its own, if it has none."""
    targets, goldens = [], []
    for op, _, tensors in pairs:
        own = [(target, golden) for target, golden in tensors if target]
        if op and own:
            targets.append(op._replace(tensors=[target._replace(skip=None) for target, _ in own]))
            partners = [_as_partner(target, golden) for target, golden in own if golden or target.role is Role.INPUT]
            goldens.append(op._replace(tensors=partners))
    return Dumped(targets), Dumped(goldens)


def _as_partner(target: Tensor, golden: Tensor | None) -> Tensor:
    return (golden or target)._replace(slot=target.slot, role=target.role, skip=None)


def _observed(rows: Sequence[Partners]) -> Observed:
    outputs = [row for row in rows if row.target and row.target.role is Role.OUTPUT]
    gives_codes = any(row.target and row.target.dtype == "int8" for row in outputs)
    return Observed(any(row.are_compared for row in outputs), gives_codes or any(row.quantised for row in rows))


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3:,} more ops" if len(names) > 3 else "")
