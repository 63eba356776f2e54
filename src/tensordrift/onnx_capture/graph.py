"""A model's file, as nodes in an order in which they can run."""

import heapq
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError, Message
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, inliner, numpy_helper

from tensordrift.errors import InputError
from tensordrift.tensors.views import Array

_RANDOM = ("Random", "Bernoulli", "Multinomial")


class Graph:
    """Weights that lie in other files stay there until they are asked for, so the model may have any size."""

    def __init__(self, path: Path) -> None:
        self.path, self.model = path, _load(path)
        graph = self.model.graph
        self._dense = {each.name: each for each in graph.initializer}
        self._sparse = {each.values.name: each for each in graph.sparse_initializer}
        self.weights = {*self._dense, *self._sparse}
        self.outputs = [each.name for each in graph.output]
        self.opsets = {each.domain.removeprefix("ai.onnx"): each.version for each in self.model.opset_import}
        self.nodes = _in_order(graph.node)
        if len(self.nodes) < len(graph.node):
            raise InputError(f"{path}: its nodes form a circle. Export the model again.")
        for tensor in (tensor for node in self.nodes for tensor in _tensors_in(node)):
            if tensor.data_location == TensorProto.EXTERNAL:
                tensor.CopyFrom(numpy_helper.from_array(self._read(tensor), tensor.name))

    def weight(self, name: str) -> Array:
        if name in self._dense:
            return self._read(self._dense[name])
        sparse = self._sparse[name]
        values, index = self._read(sparse.values), self._read(sparse.indices)
        array = np.zeros(tuple(sparse.dims), values.dtype)
        array[tuple(index.T) if index.ndim == 2 else np.unravel_index(index, array.shape)] = values
        return array

    def holds_bytes(self, name: str) -> bool:
        return name in self._dense and self._dense[name].data_type == TensorProto.UINT8

    def constants(self, fed: Iterable[str]) -> set[str]:
        """Return the weights that are not fed, and what is computed from them alone."""
        found = self.weights - {*fed}
        for node in self.nodes:
            if not (node.op_type.startswith(_RANDOM) or subgraphs(node)) and {*node.input} - {""} <= found:
                found |= {*node.output} - {""}
        return found

    def _read(self, tensor: TensorProto) -> Array:
        if tensor.data_location == TensorProto.EXTERNAL:  # onnx would keep the bytes in the message
            tensor = TensorProto.FromString(tensor.SerializeToString())
        try:
            return numpy_helper.to_array(tensor, os.fspath(self.path.parent))
        except (onnx.checker.ValidationError, ValueError, TypeError, KeyError, OSError) as error:
            raise InputError(
                f"{self.path}: cannot read the weight {tensor.name} ({error}). If it lies in a file of external "
                "data, copy that file whole, and beside the model."
            ) from error


def subgraphs(node: NodeProto) -> list[GraphProto]:
    return [graph for each in node.attribute for graph in ([each.g] if each.HasField("g") else each.graphs)]


def taken(node: NodeProto) -> list[str]:
    """Return the values that a node reads: its inputs, and then what its subgraphs take from around it."""
    return [*node.input, *(name for name in _outer(node) if name not in node.input)]


def _outer(node: NodeProto) -> dict[str, None]:
    found: dict[str, None] = {}
    for graph in subgraphs(node):
        own = {each.name for each in graph.input} | {each.name for each in graph.initializer}
        own |= {"", *(name for inner in graph.node for name in inner.output)}
        read = (*(name for inner in graph.node for name in taken(inner)), *(each.name for each in graph.output))
        found |= dict.fromkeys(name for name in read if name not in own)
    return found


def _tensors_in(node: NodeProto) -> Iterator[TensorProto]:
    yield from (each.t for each in node.attribute if each.HasField("t"))
    for graph in subgraphs(node):
        yield from graph.initializer
        yield from (tensor for inner in graph.node for tensor in _tensors_in(inner))


def _load(path: Path) -> ModelProto:
    if not path.is_file():
        raise InputError(f"The model {path} is not a file. Give the path of an .onnx file.")
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except DecodeError:
        model = ModelProto()
    if not (model.graph.output and model.opset_import and _is_text(model) and all(n.output for n in model.graph.node)):
        raise InputError(
            f"{path} is no ONNX model, or is cut short or damaged. Export or copy it again, as .onnx and not .ort."
        )
    return inliner.inline_local_functions(model) if model.functions else model


def _is_text(message: Message) -> bool:
    """Return whether all names are UTF-8. Protobuf gives any other as bytes."""
    for field, value in message.ListFields():
        if field.type in (field.TYPE_STRING, field.TYPE_MESSAGE):
            items = [value] if isinstance(value, str | bytes | Message) else value
            if not all(_is_text(item) if isinstance(item, Message) else isinstance(item, str) for item in items):
                return False
    return True


def _in_order(nodes: Sequence[NodeProto]) -> list[NodeProto]:
    """Return the nodes, each after those that feed it, and otherwise in the file's order."""
    makers = {name: at for at, node in enumerate(nodes) for name in node.output if name}
    waiting = [{makers[name] for name in taken(node) if name in makers} for node in nodes]
    users = defaultdict(list)
    for at, feeders in enumerate(waiting):
        for feeder in feeders:
            users[feeder].append(at)
    ready, found = [at for at, feeders in enumerate(waiting) if not feeders], []
    while ready:
        found.append(nodes[done := heapq.heappop(ready)])
        for at in users[done]:
            waiting[at].remove(done)
            if not waiting[at]:
                heapq.heappush(ready, at)
    return found
