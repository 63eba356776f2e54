"""The values of a running graph: each is kept until its last reader has run, and is stored once."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from onnx import NodeProto, numpy_helper

from tensordrift.capturing.writer import CODES, Snapshot, StepWriter, Stored
from tensordrift.errors import InputError
from tensordrift.onnx_capture.codes import coded
from tensordrift.onnx_capture.folding import Step, steps_of
from tensordrift.onnx_capture.graph import Graph, taken
from tensordrift.onnx_capture.sessions import Value, run_node
from tensordrift.tensors.views import Array

_HALF = {"int8": (-64, 64), "uint8": (0, 127)}


class Values:
    def __init__(self, graph: Graph, feeds: Mapping[str, Array], writer: StepWriter) -> None:
        self._graph, self._writer, self.constants = graph, writer, graph.constants(feeds)
        self.steps = steps_of(graph, self.constants)
        self._live = {
            each.name: Value(None, each.type) for each in graph.model.graph.input if each.name not in graph.weights
        }
        for name, array in feeds.items():
            is_optional = name in self._live and self._live[name].type.HasField("optional_type")
            self._live[name] = self._live[name]._replace(content=array) if is_optional else Value.of(array)
        self._readers = Counter([*(name for step in self.steps for name in step.reads), *graph.outputs, *feeds])
        self._stored: dict[str, dict[str, Stored]] = {}
        self._eight_bits = defaultdict[str, list[tuple[Stored, bool]]](list)
        self._count = 0

    def __getitem__(self, name: str) -> Value:
        if name not in self._live:
            if name not in self._graph.weights:
                raise InputError(f"{self._graph.path}: nothing in the graph gives the value {name}. Export it again.")
            self._live[name] = Value.of(self._graph.weight(name))
        return self._live[name]

    def run(self, node: NodeProto) -> None:
        if node.op_type == "Constant" and node.attribute and node.attribute[0].HasField("t"):
            self._live[node.output[0]] = Value.of(numpy_helper.to_array(node.attribute[0].t))
            return
        results = run_node(self._graph, node, {name: self[name] for name in taken(node) if name}, self.constants)
        self._live.update({name: value for name, value in zip(node.output, results, strict=True) if value})

    def declare(self, node: NodeProto) -> None:
        """Store the weight that a node dequantises, as its codes and their grid."""
        self.constants.add(name := node.output[0])
        codes, scales, zero_points, kind, block = coded(node, *(self[each].content for each in node.input if each))
        grid = {"kind": kind, "block": block, "dtype": scales.dtype.name, "scales": self._put(scales)}
        grid |= {} if zero_points is None else {"zero_points": self._put(zero_points)}
        if kind in _HALF:
            self._eight_bits[kind].append((grid, _HALF[kind][0] <= codes.min() and codes.max() <= _HALF[kind][1]))
        self._stored[name] = {"": {**self._put(codes), "grid": grid}}

    def narrow_grids(self) -> None:
        """Declare 7 bits where most 8-bit weights use no more, as under `reduce_range`. In a few, that is a fault."""
        for kind, weights in self._eight_bits.items():
            if 2 * len(narrow := [grid for grid, fits in weights if fits]) > len(weights):
                for grid in narrow:
                    grid["kind"] = kind.replace("8", "7")

    @property
    def has_int8(self) -> bool:
        return any(grid["kind"] == "int8" for grid, _ in self._eight_bits["int8"])

    def release(self, step: Step) -> None:
        """Forget the values that no later step reads."""
        self._readers.subtract(step.reads)
        for name in step.reads:
            if self._readers[name] <= 0:
                self._live.pop(name, None)

    def stored(self, name: str) -> dict[str, Stored]:
        """Return a value's entries for the manifest, by their slots' ends: nothing, or .0 and .1 in a sequence."""
        if name not in self._stored:
            self._stored[name] = self.store(self[name].content)
        return self._stored[name]

    def store(self, content: Any) -> dict[str, Stored]:
        return {end: self._put(item) for end, item in _items(content)}

    def _put(self, array: object) -> Stored:
        if not isinstance(array, np.ndarray) or array.dtype.kind in "OSU":
            return {"skip": "it holds text or a map"}
        if array.dtype.name not in CODES:  # of 4 bits or fewer
            array = array.astype({"i": "int8", "u": "uint8", "c": "complex64"}.get(array.dtype.name[0], "float32"))
        content = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
        self._count += 1
        return {**self._writer.put(Snapshot(array.dtype.name, array.shape, content)), "id": self._count}


def _items(content: Any) -> Iterator[tuple[str, object]]:
    if isinstance(content, list) and all(isinstance(item, np.ndarray) for item in content):
        yield from ((f".{at}", item) for at, item in enumerate(content))
    elif content is not None:
        yield "", content
