"""Each node's formula against ONNX Runtime. The nodes of one opset lie side by side in one graph."""

import numpy as np
import pytest
from onnx import helper

from tensordrift.ops import onnx
from tests.dumps import normal
from tests.onnx_capture.graphs import dump, model_of, spoil

FEEDS = {
    "x": normal(2, 12, 32),
    "other": normal(2, 12, 32, seed=1),
    "low": normal(2, 12, 32, seed=2) - 9,
    "positive": np.abs(normal(2, 12, 32, seed=3)) + 0.5,
    "square": normal(32, 32, seed=4),
    "image": normal(2, 8, 11, 12),
    **{name: normal(2, 4, 12, 8, seed=ord(name)) for name in "qkv"},
}
WEIGHTS = {
    "w": normal(32, 32, seed=5) / 6,
    "bias": normal(32, seed=6),
    "gain": 1 + normal(32, seed=7) / 4,
    "gains": 1 + normal(12, 32, seed=8) / 4,
    "kernel": normal(8, 8, 3, 2, seed=9) / 6,
    "halves": normal(8, 4, 3, 3, seed=10) / 6,
    "taps": normal(12, 1, 4, seed=11),
    **{name: 1 + np.abs(normal(8, seed=ord(name))) for name in "abcd"},
    "one": np.float32(1),
    "seen": np.tri(12, dtype=bool),
    "coins": normal(12, 32, seed=12) > 0,
    "ids": np.array([[3, -1, 7], [0, 0, 9]]),
    "first": np.array(0),
    "last": np.array([-1]),
    "inner": np.array([1]),
    "far": np.array([-(2**62)]),
    "wider": np.array([3, 1, 1, 1]),
    "flat": np.array([0, -1]),
}
# By opset: the type, the inputs and the attributes. Where a fourth item follows, its attributes are a fault.
NODES = {
    9: [
        ("Clip", "x", {"min": -0.5}, {"min": -0.4}),
        ("Softmax", "x", {}, {"axis": 2}),
        ("LogSoftmax", "x", {"axis": 2}, {}),
        ("ReduceMean", "q", {"axes": [1, -1]}),
        ("ReduceSum", "square", {"axes": [0], "keepdims": 0}, {"axes": [1], "keepdims": 0}),
        ("Unsqueeze", "x", {"axes": [1]}),
        ("AveragePool", "image", {"kernel_shape": [2, 3], "strides": [2, 2]}),
    ],
    24: [
        *((kind, "x other", {}) for kind in ("Add", "Sub", "Mul", "Div")),
        *((kind, "positive", {}) for kind in ("Sqrt", "Log", "Reciprocal")),
        *((kind, "x", {}) for kind in ("Neg", "Erf", "Exp", "Sin", "Cos", "Abs", "Relu", "HardSwish", "Tanh")),
        *((kind, x, {}) for kind in ("Sigmoid", "Softplus", "Mish", "Swish") for x in ("x", "low")),
        ("Pow", "positive x", {}),
        ("MatMul", "x w", {}),
        ("Gemm", "square w bias", {"transB": 1}, {}),
        ("Gemm", "square w bias", {"transA": 1, "alpha": 0.5, "beta": 2.0}, {"transA": 1, "alpha": 0.5}),
        ("Einsum", "q k", {"equation": "bhqd,bhkd->bhqk"}, {"equation": "bhqd,bhkd->bhkq"}),
        ("Conv", "image kernel a", {"pads": [1, 0, 2, 1]}, {"pads": [2, 0, 1, 1]}),
        ("Conv", "image kernel", {"auto_pad": "SAME_UPPER"}, {"auto_pad": "SAME_LOWER"}),
        ("Conv", "image kernel", {"auto_pad": "SAME_LOWER", "strides": [3, 1]}),
        ("Conv", "image halves", {"group": 2, "dilations": [2, 1], "strides": [1, 2], "auto_pad": "VALID"}),
        ("Conv", "x taps", {"group": 12, "pads": [3, 0]}, {"group": 12, "pads": [0, 3]}),
        ("ConvTranspose", "image kernel a", {"strides": [2, 2], "pads": [1, 0, 1, 0], "output_padding": [1, 1]}),
        ("ConvTranspose", "image halves", {"group": 2, "strides": [2, 2], "auto_pad": "SAME_UPPER"}),
        ("ConvTranspose", "image kernel", {"strides": [2, 1], "output_shape": [22, 12]}),
        ("MaxPool", "image", {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1, 1, 1, 1], "ceil_mode": 1}),
        ("MaxPool", "image", {"kernel_shape": [2, 2], "dilations": [2, 1]}),
        ("AveragePool", "image", {"kernel_shape": [2, 2], "auto_pad": "SAME_LOWER"}),
        ("AveragePool", "image", {"kernel_shape": [3, 3], "strides": [2, 2], "ceil_mode": 1}),
        (
            "AveragePool",
            "x",
            {"kernel_shape": [3], "pads": [1, 1], "count_include_pad": 1},
            {"kernel_shape": [3], "pads": [1, 1]},
        ),
        *((kind, "image", {}) for kind in ("GlobalMaxPool", "GlobalAveragePool")),
        ("Softmax", "x", {}, {"axis": 1}),
        ("LogSoftmax", "x", {"axis": 1}, {}),
        ("LayerNormalization", "x gain bias", {}, {"epsilon": 0.1}),
        ("LayerNormalization", "low gains", {"axis": 1, "epsilon": 0.1}),
        ("RMSNormalization", "x gain", {}, {"epsilon": 0.1}),
        ("SimplifiedLayerNormalization", "other gain", {}),
        (".SkipLayerNormalization", "x other gain bias", {}, {"epsilon": 0.1}),
        (".SkipSimplifiedLayerNormalization", "x other gain", {}),
        ("GroupNormalization", "image a b", {"num_groups": 2}, {"num_groups": 4}),
        ("InstanceNormalization", "image a b", {}),
        ("BatchNormalization", "image a b c d", {}, {"epsilon": 0.1}),
        ("Attention", "q k v", {"is_causal": 1}, {}),
        ("Attention", "x other x seen", {"q_num_heads": 4, "kv_num_heads": 4, "scale": 0.2}),
        ("Clip", "x  one", {}),
        ("Gelu", "x", {"approximate": "tanh"}),
        *((kind, "x", {}) for kind in (".Gelu", ".QuickGelu")),
        *((kind, "x bias", {}) for kind in (".BiasGelu", ".FastGelu", "PRelu")),
        ("HardSigmoid", "x", {}, {"alpha": 1 / 6}),
        *((kind, "x", {}, {"alpha": 0.2}) for kind in ("LeakyRelu", "Elu")),
        ("Where", "coins x one", {}),
        *((f"Reduce{kind}", "x last", {}) for kind in ("Sum", "Mean", "L2", "Max", "Min", "LogSumExp")),
        ("ReduceSum", "positive", {"keepdims": 0}),
        ("Reshape", "positive flat", {}),
        ("Expand", "x wider", {}),
        ("Flatten", "image", {}),
        ("Transpose", "square", {}, {"perm": [0, 1]}),
        ("Transpose", "q", {"perm": [0, 2, 3, 1]}),
        ("Gather", "square ids", {}),
        ("Gather", "square first", {"axis": 1}, {}),
        ("Slice", "x last far inner last", {}),
        ("Concat", "x other x", {"axis": -1}),
    ],
}


def captured(folder, opset, dtype=np.float32, is_faulty=False):
    """Return a dump of all the opset's nodes, and their names."""
    nodes = []
    for at, (kind, inputs, *attributes) in enumerate(NODES[opset]):
        domain, name = "com.microsoft" * kind.startswith("."), f"{kind} {at}"
        own = attributes[-1 if is_faulty else 0]
        nodes.append(helper.make_node(kind.lstrip("."), inputs.split(" "), [name], name, domain=domain, **own))
    feeds, weights = (
        {name: array.astype(dtype) if array.dtype == np.float32 else array for name, array in each.items()}
        for each in (FEEDS, WEIGHTS)
    )
    names = [node.name for node in nodes]
    return dump(folder, model_of(nodes, feeds, weights, names, opset), feeds), names


def test_every_formula_has_a_node_here():
    tried = {
        f"com.microsoft{kind}" if kind[0] == "." else f"Onnx.{kind}" for each in NODES.values() for kind, *_ in each
    }
    assert [spec.names for spec in onnx.SPECS if spec.formulas and not tried & {*spec.names.split()}] == [
        "Onnx.Quantiser"
    ]


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("opset", NODES)
def test_each_node_is_held_to_its_formula_with_no_golden(tmp_path, cli, in_process, sql, opset, dtype):
    folder, names = captured(tmp_path / "run", opset, dtype)
    output = cli("check", folder, *in_process)
    assert output.code == 0, sql("SELECT op, detail FROM faults")
    assert {row["op"] for row in sql("SELECT op FROM tensors WHERE local_ratio < 3")} == {*names}

    spoil(folder, names, lambda values: values + 300 * np.finfo(dtype).eps * np.maximum(np.abs(values), 1))
    assert cli("check", folder, *in_process).code == 1
    assert {row["op"] for row in sql("SELECT op FROM tensors WHERE local_ratio > 3")} == {*names}


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("opset", NODES)
def test_a_node_with_another_attribute_than_its_golden_is_a_fault(tmp_path, compare, opset, dtype):
    golden, names = captured(tmp_path / "golden", opset)
    healthy = compare(captured(tmp_path / "healthy", opset, dtype)[0], golden)
    assert healthy.verdict == "pass", list(healthy.faults["detail"] + healthy.faults["op"])
    faults = compare(captured(tmp_path / "faulty", opset, dtype, is_faulty=True)[0], golden).faults
    assert list(faults["op"]) == [name for name, node in zip(names, NODES[opset], strict=True) if node[3:]]
