"""Writes the samples beside it with Polygraphy and onnxruntime: `pip install polygraphy onnx onnxruntime torch`.

With an older Polygraphy (which needs NumPy 1), `make.py NAME` writes just the golden, as NAME.json.
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper
from polygraphy.backend.onnxrt import OnnxrtRunner, SessionFromOnnx
from polygraphy.comparator import Comparator, IterationResult, RunResults

HERE = Path(__file__).parent
LAYERS, SHAPE = 11, (6, 16)  # layer1 and layer10 must not be mixed up
FEEDS = [{"x": np.random.default_rng(seed).standard_normal(SHAPE, np.float32)} for seed in (1, 2)]


def model(dtype=np.float32, wrong=None):
    """Every layer is an output."""
    random, kind = np.random.default_rng(0), helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    nodes, weights = [helper.make_node("Cast", ["x"], ["h0"], to=kind)], []
    for n in range(1, LAYERS + 1):
        weight = random.standard_normal((SHAPE[1], SHAPE[1])) / 3 * (1.1 if n == wrong else 1)
        weights.append(numpy_helper.from_array(weight.astype(dtype), f"w{n}"))
        nodes.append(helper.make_node("MatMul", [f"h{n - 1}", f"w{n}"], [f"product{n}"]))
        nodes.append(helper.make_node("Tanh", [f"product{n}"], [f"h{n}"]))
        nodes.append(helper.make_node("Identity", [f"h{n}"], [f"layer{n}"]))
    inputs = [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, SHAPE)]
    outputs = [helper.make_tensor_value_info(f"layer{n}", kind, SHAPE) for n in range(1, LAYERS + 1)]
    graph = helper.make_graph(nodes, "stack", inputs, outputs, weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9).SerializeToString()


def run(*models):
    return Comparator.run([OnnxrtRunner(SessionFromOnnx(each)) for each in models], data_loader=FEEDS)


def main():
    import torch
    from polygraphy.json import save_json

    golden, healthy, faulty = model(), model(np.float16), model(np.float16, wrong=10)
    run(golden).save(HERE / "golden.json")
    run(healthy).save(HERE / "healthy.json")
    run(faulty, golden).save(HERE / "faulty_then_golden.json")
    save_json(FEEDS, HERE / "inputs.json")

    [(_, [first, _])] = run(golden).items()
    np.savez(HERE / "golden_step0.npz", **dict(first.items()))
    tensors = RunResults()
    tensors.append(("torch", [IterationResult({"layer1": torch.from_numpy(first["layer1"]).bfloat16()})]))
    tensors.save(HERE / "bfloat16.json")

    shutil.rmtree(HERE / "iterations", ignore_errors=True)
    with tempfile.NamedTemporaryFile(suffix=".onnx") as file:
        Path(file.name).write_bytes(healthy)
        saving = "--load-inputs", HERE / "inputs.json", "--save-outputs", HERE / "iterations"
        subprocess.run(
            [Path(sys.executable).with_name("polygraphy"), "run", file.name, "--onnxrt", *saving], check=True
        )


if __name__ == "__main__":
    run(model()).save(str(HERE / f"{sys.argv[1]}.json")) if sys.argv[1:] else main()
