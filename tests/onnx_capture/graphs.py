"""Small ONNX models, and their dumps."""

import json

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tensordrift.onnx_capture.capturing import capture_onnx


def model_of(nodes, feeds, weights=None, outputs=("y",), opset=21):
    """Return a model whose outputs have the types that ONNX infers."""
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
        for name, array in feeds.items()
    ]
    held = [numpy_helper.from_array(np.asarray(array), name) for name, array in (weights or {}).items()]
    graph = helper.make_graph(nodes, "net", inputs, list(map(helper.make_empty_tensor_value_info, outputs)), held)
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    return onnx.shape_inference.infer_shapes(helper.make_model(graph, opset_imports=opsets, ir_version=10))


def dump(folder, model, feeds):
    """Capture the model, and return the dump's folder."""
    folder.mkdir()
    onnx.save(model, folder / "model.onnx")
    np.savez(folder / "inputs.npz", **feeds)
    assert not capture_onnx(folder / "model.onnx", folder / "inputs.npz", folder / "dump").problems
    return folder / "dump"


def ops_of(folder):
    return {op["name"]: op for op in json.loads((folder / "step0/rank0/capture.json").read_text())["ops"]}


def spoil(folder, names, change):
    """Change the first outputs of these nodes in a dump, as a faulty kernel would."""
    path, ops = folder / "step0/rank0/tensors-00000.safetensors", ops_of(folder)
    content = bytearray(path.read_bytes())
    first = 8 + int.from_bytes(content[:8], "little")
    header = json.loads(content[8:first])
    for key in {each["key"] for name in names for each in ops[name]["tensors"] if each["name"] == f"{name}.output.0"}:
        (start, end), width = header[key]["data_offsets"], int(header[key]["dtype"][1:])
        values = np.frombuffer(memoryview(content)[first + start : first + end], f"float{width}")
        values[:] = change(values)
    path.write_bytes(content)
