"""Which tensors of a graph hold quantised codes, and how a quantised model's ops map to the unquantised one's."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace

from tensordrift import patterns
from tensordrift.formats.records import Tensor
from tensordrift.pairing.fusion.graph import Edge, Graph, Node, Output, Source, grouped
from tensordrift.settings import Quantisation
from tensordrift.tensors import dtypes

# int8 rounds to 2^-7 of a tensor's range, which outliers set; against a typical value that is twice as much or more.
ROUND_OFF = 2.0**-6
CODES = "quantised codes, against real values; the setting `quantisation` can give their scale"

# The marks that AMCT leaves in names, also as file names spell them.
_QUANT = re.compile(r"(?<!_anti)_quant_layer|Ascend(Weight)?Quant|\.(weight_)?quant(?![a-z])|(?<!_anti)_quant$")
_DEQUANT = re.compile(r"_dequant_layer|_anti_quant_layer|AscendDequant|AntiQuant|\.(de|anti_)quant|_dequant$")
_INTEGERS = ("DT_INT4", "DT_INT8", "DT_INT16", "DT_INT32")


def is_marked(names: Iterable[str]) -> bool:
    return any(_QUANT.search(name) or _DEQUANT.search(name) for name in names)


def is_quantised(graph: Graph) -> bool:
    return any(node.quantises or node.dequantises for node in graph.nodes)


def holds_real_values(op: str, tensor: Tensor) -> bool:
    """A quantised framework run keeps codes in floats too, under its quantising op's name."""
    return dtypes.round_off(tensor.dtype) > 0 and not _QUANT.search(op)


def takes_accumulators(node: Node) -> bool:
    return node.type == "AscendDequant" or node.name.endswith(("_dequant_layer", "AscendDequant", "_dequant"))


def scale_for(source: Source, scales: Sequence[Quantisation]) -> Quantisation | None:
    names = str(Edge(source.node.name, source.number)), source.node.name, source.output.codes or ""
    return next((entry for entry in scales if any(patterns.matches(entry.match, name) for name in names)), None)


def with_pairs(graph: Graph) -> Graph:
    """Follow the codes from each quantising op. Any output that is not an integer holds real values again."""
    nodes, holding_codes = [], set[Edge]()
    for node in graph.nodes:
        names = node.name, node.type, *node.originals
        quantises, dequantises = (any(map(marks.search, names)) for marks in (_QUANT, _DEQUANT))
        passes_on = not dequantises and not holding_codes.isdisjoint(node.inputs)
        outputs = list(node.outputs)
        for number, output in enumerate(outputs):
            made = quantises and (output.dtype in _INTEGERS[:2] or node.type == "AscendQuant")
            if made or (passes_on and output.dtype in _INTEGERS):
                outputs[number] = replace(output, codes=output.origin or node.name)
                holding_codes.add(Edge(node.name, number))
        in_pair = passes_on and not quantises and bool(outputs) and all(output.codes for output in outputs)
        nodes.append(
            replace(node, outputs=tuple(outputs), quantises=quantises, dequantises=dequantises, in_pair=in_pair)
        )
    return graph.with_nodes(nodes)


def unquantised(compiled: Graph, quantised: Graph) -> Graph:
    """The compiled graph, with its originals and origins taken through to the unquantised model."""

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
