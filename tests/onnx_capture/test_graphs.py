"""Graphs that are more than plain nodes on float32 tensors."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx.helper import make_node

from tests.dumps import normal
from tests.onnx_capture.graphs import dump, model_of, ops_of
from tests.workbooks import read_csv

X, W = normal(8, 16), normal(16, 16, seed=1) / 4


@pytest.fixture
def arrays(tmp_path, cli, in_process):
    def read(folder):
        assert cli("convert", folder, "--out", tmp_path / "plain", *in_process).code == 0
        rows = read_csv(tmp_path / "plain" / "manifest.csv")
        return {row["name"]: np.load(tmp_path / "plain" / row["file"]) for row in rows if row["file"]}

    return read


def branching(activation):
    def branch(kind):
        result = helper.make_tensor_value_info(kind, TensorProto.FLOAT, None)
        return helper.make_graph(
            [make_node("MatMul", ["a", "w"], ["b"]), make_node(kind, ["b"], [kind])], kind, [], [result]
        )

    choice = make_node("If", ["flag"], ["y"], "/choice", then_branch=branch(activation), else_branch=branch("Neg"))
    feeds = {"x": X, "flag": np.array(True)}
    # The file lists the If before the node whose output its branches take.
    return model_of([choice, make_node("Abs", ["x"], ["a"], "/abs")], feeds, {"w": W}), feeds


def test_a_node_with_subgraphs_has_what_they_take_as_its_inputs(tmp_path, arrays, compare):
    golden = dump(tmp_path / "golden", *branching("Tanh"))
    found = arrays(golden)
    np.testing.assert_array_equal(found["/choice.input.1"], np.abs(X))
    np.testing.assert_array_equal(found["/choice.parameters.2"], W)
    np.testing.assert_allclose(found["/choice.output.0"], np.tanh(np.abs(X) @ W), atol=1e-6)
    assert compare(dump(tmp_path / "same", *branching("Tanh")), golden).verdict == "pass"
    assert compare(dump(tmp_path / "other", *branching("Softsign")), golden).first_fault.op == "/choice"


def test_each_tensor_of_a_sequence_is_recorded(tmp_path, arrays):
    nodes = [
        make_node("SplitToSequence", ["x", "size"], ["parts"], "/split"),
        make_node("SequenceAt", ["parts", "place"], ["y"], "/at"),
    ]
    model = model_of(nodes, {"x": X}, {"size": np.array(4), "place": np.array(1)}, ["y", "parts"])
    found = arrays(dump(tmp_path / "run", model, {"x": X}))
    for name in "/split.output.0.1", "/at.input.0.1", "/at.output.0", "Graph.output.parts.1":
        np.testing.assert_array_equal(found[name], X[4:])


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16])
def test_16_bits_are_kept_between_nodes(tmp_path, arrays, dtype):
    nodes = [
        make_node("Cast", ["x"], ["narrow"], "/narrow", to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype))),
        make_node("Concat", ["narrow", "w"], ["y"], "/join", axis=0),
    ]
    folder = dump(tmp_path / "run", model_of(nodes, {"x": X}, {"w": W.astype(dtype)}), {"x": X})
    found = arrays(folder)
    for name in "/join.output.0", "Graph.output.y":
        np.testing.assert_array_equal(found[name], np.concatenate([X, W]).astype(dtype).astype(np.float32))


def test_functions_are_inlined_and_constants_are_weights(tmp_path, arrays):
    nodes = [
        make_node("Constant", [], ["stored"], value=numpy_helper.from_array(W)),
        make_node("Transpose", ["stored"], ["w"], "/turn"),
        make_node("Layer", ["x", "w"], ["y"], domain="own"),
    ]
    model = model_of([], {"x": X})
    model.graph.node.extend(nodes)
    body = [make_node("MatMul", ["a", "b"], ["c"], "product")]
    model.functions.append(helper.make_function("own", "Layer", ["a", "b"], ["c"], body, model.opset_import))
    model.opset_import.append(helper.make_opsetid("own", 1))
    folder = dump(tmp_path / "模型 的 run", model, {"x": X})
    name, _ = ops_of(folder)
    np.testing.assert_array_equal(arrays(folder)[f"{name}.parameters.1"], W.T)


def test_a_whole_model_that_fails_is_incomplete_though_each_node_ran(tmp_path, cli, compare):
    model = model_of([make_node("MatMul", ["x", "w"], ["y"], "/product")], {"x": X}, {"w": W})
    golden = dump(tmp_path / "golden", model, {"x": X})
    model.graph.output[0].type.tensor_type.elem_type = TensorProto.INT32
    onnx.save(model, tmp_path / "model.onnx")
    inputs = golden.parent / "inputs.npz"
    output = cli("capture-onnx", tmp_path / "model.onnx", "--inputs", inputs, "--out", tmp_path / "dump")
    assert (output.code, "fails on the whole model" in " ".join(output.err.split())) == (3, True)
    assert compare(tmp_path / "dump", golden).verdict == "incomplete"


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda folder: (folder / "权重 1.data").unlink(), "cannot read the weight w"),
        (lambda folder: (folder / "权重 1.data").write_bytes(bytes(100)), "cannot read the weight w"),
        (lambda folder: (folder / "model.onnx").write_bytes(b""), "is no ONNX model"),
        (lambda folder: (folder / "inputs.npz").write_bytes(b"PK"), "is no whole .npz file"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, cli, damage, cause):
    model = model_of([make_node("MatMul", ["x", "w"], ["y"])], {"x": X}, {"w": W})
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True, location="权重 1.data", size_threshold=0)
    np.savez(tmp_path / "inputs.npz", x=X)
    command = "capture-onnx", tmp_path / "model.onnx", "--inputs", tmp_path / "inputs.npz", "--out"
    assert cli(*command, tmp_path / "whole").code == 0
    damage(tmp_path)
    output = cli(*command, tmp_path / "damaged")
    assert (output.code, cause in " ".join(output.err.split())) == (2, True)


@pytest.mark.parametrize(
    ("source", "cause"), [("y", "form a circle"), ("lost", "nothing in the graph gives the value")]
)
def test_a_broken_graph_is_named(tmp_path, cli, source, cause):
    model = model_of([], {"x": X})
    model.graph.node.append(make_node("Add", ["x", source], ["y"]))
    onnx.save(model, tmp_path / "model.onnx")
    np.savez(tmp_path / "inputs.npz", x=X)
    output = cli(
        "capture-onnx", tmp_path / "model.onnx", "--inputs", tmp_path / "inputs.npz", "--out", tmp_path / "out"
    )
    assert (output.code, cause in " ".join(output.err.split())) == (2, True)


def test_an_optimised_session_that_is_far_off_the_nodes_is_incomplete(tmp_path, cli):
    # A node's seed depends on its place in the session's graph.
    nodes = [make_node("Abs", ["x"], ["a"]), make_node("RandomNormalLike", ["a"], ["y"])]
    onnx.save(model_of(nodes, {"x": X}), tmp_path / "model.onnx")
    np.savez(tmp_path / "inputs.npz", x=X)
    output = cli(
        "capture-onnx", tmp_path / "model.onnx", "--inputs", tmp_path / "inputs.npz", "--out", tmp_path / "out"
    )
    assert (output.code, "the nodes tell little of it" in " ".join(output.err.split())) == (3, True)


@pytest.mark.parametrize("order", [1, -1])
def test_counted_nodes_are_named_by_their_modules_in_any_order(tmp_path, order):
    nodes = [make_node("Mul", ["x", "x"], [f"y{count}"], f"node_mul_{count}") for count in (9, 12)]
    for node in nodes:
        node.metadata_props.add(key="pkg.torch.onnx.name_scopes", value="['', 'h.0', 'h.0.attn', 'mul']")
    ops = ops_of(dump(tmp_path / "run", model_of(nodes[::order], {"x": X}, outputs=["y9", "y12"]), {"x": X}))
    assert [ops[name]["source"] for name in ("/h.0/attn/Mul", "/h.0/attn/Mul_1")] == [
        f"the node {n.name}" for n in nodes
    ]


@pytest.mark.parametrize(("epsilon", "blamed"), [(1e-7, None), (1e-5, "/add")])
def test_float16_may_raise_an_epsilon_to_its_least_values(tmp_path, compare, epsilon, blamed):
    def run(dtype, number):
        feeds = {"x": X.astype(dtype)}
        model = model_of([make_node("Add", ["x", "e"], ["y"], "/add")], feeds, {"e": dtype(number)})
        return dump(tmp_path / dtype.__name__, model, feeds)

    result = compare(run(np.float16, epsilon), run(np.float32, 1e-12))
    assert (result.verdict, result.first_fault and result.first_fault.op) == ("fail" if blamed else "pass", blamed)
