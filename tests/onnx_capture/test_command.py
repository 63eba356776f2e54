"""`capture-onnx` on real models, through ONNX Runtime."""

import random
import resource

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from tests.dumps import normal
from tests.inputs.mutations import ROUNDS, mangled
from tests.servers import command, start
from tests.workbooks import read_csv

WEIGHTS = {"first": normal(16, 16, seed=1) / 4, "second": normal(16, 16, seed=2) / 4}
X = normal(8, 16)


def write_model(path, activation="Tanh", dtype=np.float32, **saving):
    kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    nodes = [
        helper.make_node("MatMul", ["x", "first"], ["a"], "/up/MatMul"),
        helper.make_node(activation, ["a"], ["b"], "/act"),
        helper.make_node("MatMul", ["b", "second"], ["y"], "/down/MatMul"),
    ]
    ends = [[helper.make_tensor_value_info(name, kind, ["batch", 16])] for name in "xy"]
    weights = [numpy_helper.from_array(array.astype(dtype), name) for name, array in WEIGHTS.items()]
    graph = helper.make_graph(nodes, "net", *ends, weights)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9), path, **saving)
    return path


@pytest.fixture
def capture(tmp_path, cli):
    def call(model, out="dump", **inputs):
        np.savez(tmp_path / "inputs.npz", **(inputs or {"x": X}))
        return cli("capture-onnx", model, "--inputs", tmp_path / "inputs.npz", "--out", tmp_path / out)

    return call


@pytest.mark.parametrize("saving", [{}, {"save_as_external_data": True, "size_threshold": 0}])
def test_writes_what_each_node_computed(tmp_path, capture, cli, in_process, saving):
    assert capture(write_model(tmp_path / "模型 1.onnx", **saving)).code == 0
    a = X @ WEIGHTS["first"]
    y = np.tanh(a) @ WEIGHTS["second"]
    expected = {
        "/up/MatMul.input.0": X,
        "/up/MatMul.parameters.1": WEIGHTS["first"],
        "/up/MatMul.output.0": a,
        "/act.input.0": a,
        "/act.output.0": np.tanh(a),
        "/down/MatMul.input.0": np.tanh(a),
        "/down/MatMul.parameters.1": WEIGHTS["second"],
        "/down/MatMul.output.0": y,
        "Graph.input.x": X,
        "Graph.output.y": y,
    }
    assert cli("convert", tmp_path / "dump", "--out", tmp_path / "plain", *in_process).code == 0
    rows = read_csv(tmp_path / "plain" / "manifest.csv")
    found = {row["name"]: np.load(tmp_path / "plain" / row["file"]) for row in rows}
    assert found.keys() == expected.keys()
    for name, array in expected.items():
        np.testing.assert_allclose(found[name], array, atol=1e-5, err_msg=name)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize(("activation", "blamed"), [("Tanh", None), ("Softsign", "/act")])
def test_two_models_compare_node_by_node(tmp_path, capture, compare, dtype, activation, blamed):
    capture(write_model(tmp_path / "golden.onnx"), "golden")
    capture(write_model(tmp_path / "target.onnx", activation, dtype), "target")
    result = compare(tmp_path / "target", tmp_path / "golden")
    assert (result.verdict, result.first_fault and result.first_fault.op) == ("fail" if blamed else "pass", blamed)


@pytest.mark.parametrize(
    ("inputs", "cause"),
    [
        ({"z": X}, "lacks x, which the model takes. It holds z"),
        ({"x": X[:, :3]}, "x has the shape [8, 3], and the model takes ['batch', 16]"),
        ({"x": np.array([{}])}, "holds pickled objects"),
        ({"x": np.full((1, 16), 1e300)}, "does not fit into float32"),
    ],
)
def test_names_what_is_wrong_with_the_inputs(tmp_path, capture, inputs, cause):
    output = capture(write_model(tmp_path / "model.onnx"), **inputs)
    assert (output.code, cause in " ".join(output.err.split())) == (2, True)
    assert not (tmp_path / "dump").exists()


def test_refuses_a_cut_model_and_a_folder_in_use(tmp_path, capture):
    model = write_model(tmp_path / "model.onnx")
    (tmp_path / "cut.onnx").write_bytes(model.read_bytes()[:500])
    assert "cut short" in " ".join(capture(tmp_path / "cut.onnx").err.split())
    assert [capture(model).code for _ in range(2)] == [0, 2]


def test_a_node_that_cannot_run_is_named_and_leaves_no_half_dump(tmp_path, capture):
    model = onnx.load(write_model(tmp_path / "model.onnx"))
    model.graph.initializer[1].CopyFrom(helper.make_tensor("second", TensorProto.FLOAT, [3, 1], [1, 2, 3]))
    onnx.save(model, tmp_path / "model.onnx")
    output = capture(tmp_path / "model.onnx")
    assert (output.code, "MatMul node /down/MatMul" in " ".join(output.err.split())) == (2, True)
    assert not list((tmp_path / "dump").iterdir())


@pytest.mark.parametrize("name", ["model.onnx", "inputs.npz"])
@pytest.mark.filterwarnings("ignore:Ignoring unknown external data")
def test_a_mangled_file_is_run_or_explained(tmp_path, cli, name):
    np.savez_compressed(tmp_path / "inputs.npz", x=np.ones((1, 16), "f4"))
    model = write_model(tmp_path / "model.onnx", save_as_external_data=True, size_threshold=0, location="weights")
    content = (tmp_path / name).read_bytes()
    for seed in range(4 * ROUNDS):
        (tmp_path / name).write_bytes(mangled(content, random.Random(seed)))
        output = cli("capture-onnx", model, "--inputs", tmp_path / "inputs.npz", "--out", out := tmp_path / str(seed))
        assert output.code in (0, 2, 3), f"{seed}: {output.err}"
        assert any(out.rglob("*")) == (output.code != 2)


def test_a_full_disk_or_a_second_writer_leaves_no_half_dump(tmp_path, compare):
    np.savez(tmp_path / "inputs.npz", x=X)
    line = (
        "capture-onnx",
        write_model(tmp_path / "m.onnx"),
        "--inputs",
        tmp_path / "inputs.npz",
        "--out",
        tmp_path / "d",
    )
    full = command(*line, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000)))
    assert (full.returncode, "Traceback" in full.stderr, list(tmp_path.glob("d/*"))) == (2, False, [])
    both = [start(*line) for _ in range(2)]
    said = "".join(process.communicate()[1] for process in both)
    assert (sorted(process.returncode for process in both), "Traceback" in said) == ([0, 2], False)
    assert compare(tmp_path / "d", tmp_path / "d").counts == {"identical": 10}


def test_what_a_kill_leaves_never_passes(tmp_path, capture, cli, in_process):
    """The manifest is written last."""
    capture(write_model(tmp_path / "model.onnx"))
    next(tmp_path.glob("dump/*/*/capture.json")).unlink()
    assert cli("compare", tmp_path / "dump", tmp_path / "dump", *in_process).code in (2, 3)
