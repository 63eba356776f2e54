"""A quantised graph, as the graph of real values that it stands for. The file's own nodes are the ones that run."""

import re
from collections import defaultdict
from collections.abc import Iterator, Set
from enum import Enum, auto
from typing import NamedTuple

from onnx import NodeProto, helper

from tensordrift.onnx_capture.graph import Graph, taken
from tensordrift.onnx_capture.naming import attributes_of

_QUANTISERS = ("QuantizeLinear", "DynamicQuantizeLinear")
_DEQUANTISE = "DequantizeLinear"
_MARK = re.compile(r"_(quant|(matmul_)?Q\d)$")  # that ONNX Runtime's quantisers add to a node's name


class Do(Enum):
    RUN = auto()
    RECORD = auto()  # as an op
    DECLARE = auto()  # its output is a weight, which is stored as the codes and scales that the node takes


class Step(NamedTuple):
    do: Do
    node: NodeProto
    codes: str = ""  # of a quantiser: the value whose dtype it rounds to

    @property
    def reads(self) -> list[str]:
        """The values that must be kept until it is done."""
        return [*taken(self.node), *self.node.output, self.codes]


class _Fold(NamedTuple):
    steps: list[Step]  # they follow the last node
    inside: list[NodeProto]  # the earlier nodes that it stands for


def steps_of(graph: Graph, constants: Set[str]) -> list[Step]:
    """Return what to do, in order. A node is recorded unless it is a constant, or only serves ops that stand for it."""
    folder = _Folder(graph, constants)
    folds = [folder.ending_at(node) for node in graph.nodes]
    inside = {id(node) for fold in folds if fold for node in fold.inside}
    needed, steps = {*graph.outputs}, list[Step]()
    for node, fold in zip(reversed(graph.nodes), reversed(folds), strict=True):
        is_hidden = constants & {*node.output} or (id(node) in inside and not needed & {*node.output})
        own = fold.steps if fold else [] if is_hidden else [Step(Do.RECORD, node)]
        needed.update(name for step in own if step.do is Do.RECORD for name in taken(step.node) if name)
        steps += [*reversed(own), Step(Do.RUN, node)]
    return steps[::-1]


class _Folder:
    def __init__(self, graph: Graph, constants: Set[str]) -> None:
        self._graph, self._constants = graph, constants
        self._makers = {name: node for node in graph.nodes for name in node.output if name}
        self._readers = defaultdict[str, list[NodeProto]](list)
        for node in graph.nodes:
            for name in taken(node):
                self._readers[name].append(node)
        self._real: set[str] = set()  # several products may share one quantiser

    def ending_at(self, node: NodeProto) -> _Fold | None:
        """Return the ops that a pattern stands for, if the node is its last."""
        if node.op_type == _DEQUANTISE:
            return self._dequantised(node)
        if self._constants & {*node.output}:
            return None
        if node.op_type == "Mul" and not any(map(_adds_bias, self._readers[node.output[0]])):
            return self._product(node, node)
        if _adds_bias(node) and (scaled := self._maker(node.input[0], "Mul")):
            return self._product(scaled, node)
        if node.op_type == "MatMul" and self._maker(node.input[1], _DEQUANTISE):
            return _Fold([Step(Do.RECORD, _like(node, "MatMul", list(node.input), node))], [])
        return self._packed(node) if node.domain == "com.microsoft" else None

    def _are_constant(self, *names: str) -> bool:
        return all(name in self._constants for name in names if name)

    def _maker(self, name: str, *kinds: str) -> NodeProto | None:
        return node if (node := self._makers.get(name)) and node.op_type in kinds else None

    def _dequantised(self, node: NodeProto) -> _Fold:
        if self._are_constant(*node.input):
            return _Fold([Step(Do.DECLARE, node)], [])
        if not (source := self._maker(node.input[0], *_QUANTISERS)):
            return self._lookup(node) or _Fold([Step(Do.RECORD, node)], [])
        shown = _like(source, "Quantiser", list(source.input), node)
        return _Fold([Step(Do.RECORD, shown, node.input[0])], [source])

    def _lookup(self, node: NodeProto) -> _Fold | None:
        """Return the lookup in a table of codes that has one scale."""
        gather, scale = self._maker(node.input[0], "Gather"), node.input[1]
        if not gather or node.input[0] in self._constants or not self._are_constant(gather.input[0], *node.input[1:]):
            return None
        if scale not in self._graph.weights or self._graph.weight(scale).size != 1:
            return None
        table = _dequantise(gather.input[0], *node.input[1:])
        shown = _like(gather, "Gather", [table.output[0], gather.input[1]], node)
        return _Fold([Step(Do.DECLARE, table), Step(Do.RECORD, shown)], [gather])

    def _product(self, scaled: NodeProto, last: NodeProto) -> _Fold | None:
        """Return the product that is written as Cast(MatMulInteger(a, b)) * (a's scale * b's scale)."""
        for sums, factor in scaled.input, scaled.input[::-1]:
            cast, scales = self._maker(sums, "Cast"), self._maker(factor, "Mul")
            if cast and scales and (product := self._maker(cast.input[0], "MatMulInteger", "ConvInteger")):
                break
        else:
            return None
        factors = list(self._factors(product, list(scales.input)))
        if not all(node.input[1] in self._constants or self._maker(node.input[0], *_QUANTISERS) for node in factors):
            return None
        kind, steps, inside, operands = product.op_type.removesuffix("Integer"), [], [product, cast, scales, scaled], []
        for node in factors:
            operands.append(node.output[0])
            if node.output[0] not in self._real:
                self._real.add(node.output[0])
                fold = self._dequantised(node)
                steps += [Step(Do.RUN, node)] * (fold.steps[-1].do is Do.RECORD) + fold.steps
                inside += fold.inside
        if last is not scaled:
            operands.append(self._makers[last.input[1]].input[0])
        return _Fold([*steps, Step(Do.RECORD, _like(product, kind, operands, last))], inside)

    def _factors(self, product: NodeProto, scales: list[str]) -> Iterator[NodeProto]:
        """Yield a DequantizeLinear for each factor, with the scale and the zero point that the product gives it."""
        a, b, *zero_points = *product.input, "", ""
        source = self._maker(a, *_QUANTISERS)
        is_second = source and scales[1] in (*source.input[1:2], *source.output[1:2])
        if is_second or (scales[0] in self._constants and scales[1] not in self._constants and b in self._constants):
            scales.reverse()
        axes = (0, 0) if product.op_type == "ConvInteger" else (-2, -1)
        for codes, scale, zero_point, axis in zip((a, b), scales, zero_points, axes, strict=False):
            yield _dequantise(codes, scale, zero_point, **{"axis": axis} if codes in self._constants else {})

    def _packed(self, node: NodeProto) -> _Fold | None:
        """Return the product or the lookup of ONNX Runtime's own nodes for weights of few bits."""
        settings, (first, second, *rest) = attributes_of(node), (*node.input, *[""] * 6)[:6]
        if node.op_type == "MatMulNBits" and not rest[2]:  # that would reorder its groups
            weight = _dequantise(second, *rest[:2])
            weight.op_type = node.op_type
            weight.attribute.extend(node.attribute)
            shown = _like(node, "Gemm" if rest[3] else "MatMul", [first, weight.output[0], rest[3]], node)
            if settings.get("accuracy_level", 0) > 1:  # it rounds its input, as no MatMul does
                shown.domain, shown.op_type = node.domain, node.op_type
        elif node.op_type == "GatherBlockQuantized" and not self._graph.holds_bytes(first):
            axis, group = settings.get("quantize_axis", 1), settings.get("block_size", 128)
            weight = _dequantise(first, *rest[:2], axis=axis, block_size=group)
            shown = _like(node, "Gather", [weight.output[0], second], node)
            shown.attribute.append(helper.make_attribute("axis", settings.get("gather_axis", 0)))
        else:
            return None
        is_weight = self._are_constant(*weight.input)
        return _Fold([Step(Do.DECLARE, weight), Step(Do.RECORD, shown)], []) if is_weight else None


def _adds_bias(node: NodeProto) -> bool:
    """Return whether ONNX Runtime's quantiser took the node out of a Conv. Only its names tell it from the model's."""
    return node.op_type == "Add" and node.input[1].endswith("_bias_reshape_output")


def _dequantise(codes: str, scale: str, zero_point: str = "", **attributes: int) -> NodeProto:
    """Return a node whose output has a name that no graph uses."""
    node = NodeProto(op_type=_DEQUANTISE, input=[codes, scale, zero_point], name=f"{codes}_{_DEQUANTISE}")
    node.output.append("\n".join(node.input))
    node.attribute.extend(helper.make_attribute(*each) for each in attributes.items())
    return node


def _like(node: NodeProto, kind: str, inputs: list[str], last: NodeProto) -> NodeProto:
    """Return a node of another type, under the name that this had before it was quantised."""
    made = NodeProto(op_type=kind, input=inputs, output=last.output, name=_MARK.sub("", node.name))
    made.attribute.extend(node.attribute)
    made.metadata_props.extend(node.metadata_props)
    return made
