"""ONNX Runtime on the CPU: a session for each node, and the ordinary one for the whole model.

One session with every value as an output would not do. It holds all values at once, and on a CPU it hands float16 on
as float32, so that a node's recorded inputs would not be the ones that it computed from.
"""

import ctypes
import math
import os
from collections.abc import Collection, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import onnxruntime as ort
from onnx import NodeProto, TensorProto, TypeProto, helper, numpy_helper

from tensordrift.errors import InputError
from tensordrift.onnx_capture.graph import Graph, subgraphs, taken
from tensordrift.tensors.views import Array

_SESSIONS = 512  # that are kept: the layers of a model repeat the same few nodes
_FATAL = 4  # errors are raised, so they need no logging


class Value(NamedTuple):
    content: Any  # an array; a list of arrays or of maps; or None, for an optional value that is absent
    type: TypeProto

    @classmethod
    def of(cls, array: Array) -> "Value":
        code = TensorProto.STRING if array.dtype.kind in "OSU" else helper.np_dtype_to_tensor_dtype(array.dtype)
        return cls(array, helper.make_tensor_type_proto(code, None))


def run_node(
    graph: Graph, node: NodeProto, values: Mapping[str, Value], constants: Collection[str]
) -> list[Value | None]:
    """Return a node's outputs, with None for those that it leaves out."""
    alone, names = NodeProto(), {name: name for name in (*taken(node), *node.output) if name}
    alone.CopyFrom(node)
    if not subgraphs(node):  # under neutral names, like nodes share a session
        names = {name: f"value{at}" for at, name in enumerate(names)}
        alone = NodeProto(op_type=node.op_type, domain=node.domain, attribute=node.attribute)
        alone.input.extend(names.get(name, "") for name in node.input)
        alone.output.extend(names.get(name, "") for name in node.output)
    given = {name: values[name] for name in taken(node) if name}
    # ONNX Runtime's own ops choose their kernels by which operands are weights.
    fixed = {name: given.pop(name).content for name in list(given) if node.domain and name in constants}
    body = helper.make_graph(
        [alone],
        "node",
        [helper.make_value_info(names[name], value.type) for name, value in given.items()],
        [helper.make_empty_tensor_value_info(names[name]) for name in node.output if name],
        [numpy_helper.from_array(array, names[name]) for name, array in fixed.items()],
    )
    model = helper.make_model(body, opset_imports=graph.model.opset_import, ir_version=max(graph.model.ir_version, 4))
    try:
        session = (_session.__wrapped__ if fixed else _session)(model.SerializeToString())
        results = iter(_run(session, {names[name]: value.content for name, value in given.items()}))
    except Exception as error:  # its errors have no common class
        shapes = ", ".join(
            str(list(np.shape(each.content))) for each in given.values() if each.type.HasField("tensor_type")
        )
        raise InputError(
            f"ONNX Runtime cannot run the {node.op_type} node {node.name or node.output[0]} of {graph.path} on inputs "
            f"of the shapes {shapes}: {error}"
        ) from error
    return [next(results) if name else None for name in node.output]


def run_optimised(graph: Graph, feeds: Mapping[str, Array], is_exact: bool = False) -> list[Value]:
    """Return the model's outputs as a session with the default settings gives them. It may raise any error."""
    options = ort.SessionOptions()
    options.log_severity_level = _FATAL
    if is_exact:  # x86 CPUs with no VNNI add two int8 products in 16 bits
        options.add_session_config_entry("session.x64quantprecision", "1")
    return _run(ort.InferenceSession(os.fspath(graph.path), options, ["CPUExecutionProvider"]), feeds)


@lru_cache(maxsize=_SESSIONS)
def _session(model: bytes) -> Any:
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level, options.intra_op_num_threads, options.enable_cpu_mem_arena = _FATAL, 1, False
    return ort.InferenceSession(model, options, ["CPUExecutionProvider"])


def _run(session: Any, contents: Mapping[str, Any]) -> list[Value]:
    types = [_parsed(each.type) for each in session.get_outputs()]
    feeds = {name: _wrapped(each) if _is_foreign(each) else each for name, each in contents.items()}
    if not any(_dtype(each).isbuiltin == 2 for each in types):
        return list(map(Value, session.run(None, feeds), types))
    feeds = {name: ort.OrtValue.ortvalue_from_numpy(e) if isinstance(e, np.ndarray) else e for name, e in feeds.items()}
    return [
        Value(_unwrapped(each, kind), kind)
        for each, kind in zip(session.run_with_ort_values(None, feeds), types, strict=True)
    ]


def _parsed(text: str) -> TypeProto:
    """Return the type that a session writes as seq(tensor(float))."""
    kind, _, inner = text.removesuffix(")").partition("(")
    if kind == "map":
        key, _, value = inner.partition(",")
        return helper.make_map_type_proto(TensorProto.DataType.Value(key.upper()), _parsed(value))
    if kind in ("seq", "optional"):
        return (helper.make_sequence_type_proto if kind == "seq" else helper.make_optional_type_proto)(_parsed(inner))
    return helper.make_tensor_type_proto(TensorProto.DataType.Value((inner or kind).upper()), None)


def _dtype(kind: TypeProto) -> np.dtype[Any]:
    return np.dtype(helper.tensor_dtype_to_np_dtype(kind.tensor_type.elem_type or TensorProto.STRING))


def _is_foreign(content: object) -> bool:
    """Return whether an array has a dtype that NumPy lacks, such as bfloat16 or int4. Those cross as bytes."""
    return isinstance(content, np.ndarray) and content.dtype.isbuiltin == 2


def _wrapped(array: Array) -> Any:
    tensor = numpy_helper.from_array(array)
    value = ort.OrtValue.ortvalue_from_shape_and_type(array.shape, tensor.data_type)
    ctypes.memmove(value.data_ptr(), tensor.raw_data, min(len(tensor.raw_data), value.tensor_size_in_bytes()))
    return value


def _unwrapped(value: Any, kind: TypeProto) -> Array:
    raw = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes()) if math.prod(value.shape()) else b""
    return numpy_helper.to_array(TensorProto(data_type=kind.tensor_type.elem_type, dims=value.shape(), raw_data=raw))
