"""Which tensors of a graph hold quantised codes, and how a quantised model's ops map to the unquantised one's."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from tensordrift import patterns
from tensordrift.formats.records import Tensor
from tensordrift.ops import amct
from tensordrift.ops.lookup import is_a
from tensordrift.pairing.fusion.graph import Edge, Graph, Node, Output, Source, grouped
from tensordrift.settings import Quantisation
from tensordrift.tensors import dtypes

# int8 rounds to 2^-7 of a tensor's range, which outliers set; against a typical value that is twice as much or more.
ROUND_OFF = 2.0**-6
CODES = "quantised codes, against real values; the setting `quantisation` can give their scale"

_INTEGERS = ("DT_INT4", "DT_INT8", "DT_INT16", "DT_INT32")


def is_marked(names: Iterable[str]) -> bool:
    return any(amct.quantises(name) or amct.dequantises(name) for name in names)


def is_quantised(graph: Graph) -> bool:
    return any(node.quantises or node.dequantises for node in graph.nodes)


def holds_real_values(op: str, tensor: Tensor) -> bool:
    """Return whether the tensor is no codes. A framework keeps codes in floats too, under its quantising op's name."""
    return dtypes.round_off(tensor.dtype) > 0 and not amct.quantises(op)


def scale_for(source: Source, scales: Sequence[Quantisation]) -> Quantisation | None:
    names = str(Edge(source.node.name, source.number)), source.node.name, source.output.codes or ""
    return next((entry for entry in scales if any(patterns.matches(entry.match, name) for name in names)), None)


def with_pairs(graph: Graph) -> Graph:
    """Return the graph, with the codes followed from each quantising op as far as the outputs are integers."""
    nodes, holding_codes = [], set[Edge]()
    for node in graph.nodes:
        names = node.name, node.type, *node.originals
        quantises, dequantises = amct.quantises(*names), amct.dequantises(*names)
        passes_on = not dequantises and not holding_codes.isdisjoint(node.inputs)
        outputs = list(node.outputs)
        for number, output in enumerate(outputs):
            made = quantises and (output.dtype in _INTEGERS[:2] or is_a(node.type, "quantise"))
            if made or (passes_on and output.dtype in _INTEGERS):
                outputs[number] = replace(output, codes=output.origin or node.name)
                holding_codes.add(Edge(node.name, number))
        in_pair = passes_on and not quantises and bool(outputs) and all(output.codes for output in outputs)
        nodes.append(
            replace(node, outputs=tuple(outputs), quantises=quantises, dequantises=dequantises, in_pair=in_pair)
        )
    return graph.with_nodes(nodes)


def unquantised(compiled: Graph, quantised: Graph) -> Graph:
    """Return the compiled graph, with its originals and origins taken through to the unquantised model."""

    def originals(name: str) -> Sequence[str]:
        node = quantised.by_name.get(name)
        return [original for member in quantised.groups[node.group] for original in member.originals] if node else []

    def output(ours: Output, number: int) -> Output:
        if (node := quantised.by_name.get(ours.origin)) is None:
            return ours
        number = number if ours.origin_output is None else ours.origin_output
        theirs = node.outputs[number] if number < len(node.outputs) else (node.outputs or [Output()])[0]
        form = ours if ours.layout else theirs
        place = number if theirs.origin_output is None else theirs.origin_output
        return replace(
            ours, origin=theirs.origin, origin_output=place, layout=form.layout, shape=form.shape or ours.shape
        )

    def rewritten(node: Node) -> Node:
        found = tuple(dict.fromkeys(original for name in node.originals for original in originals(name)))
        outputs = tuple(output(ours, number) for number, ours in enumerate(node.outputs))
        return replace(node, originals=found or node.originals, outputs=outputs, l1="")

    return compiled.with_nodes(grouped([rewritten(node) for node in compiled.nodes]))
