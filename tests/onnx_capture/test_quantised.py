"""Models that ONNX Runtime's own tools quantised, against the float32 model."""

import numpy as np
import onnx
import pytest
from ml_dtypes import float8_e4m3fn, int4, uint4
from onnx import numpy_helper
from onnx.helper import make_node
from onnxruntime import InferenceSession, quantization
from onnxruntime.quantization import QuantType

from tensordrift.diagnosis.allowances import ALLOWANCES
from tensordrift.diagnosis.allowances.quantisers import quantised_activation
from tensordrift.diagnosis.judge import judge
from tensordrift.settings import load_settings
from tensordrift.store import parquet
from tests.dumps import normal
from tests.onnx_capture.graphs import dump, model_of, ops_of

FEEDS = {"ids": np.arange(48).reshape(2, 24) * 7 % 50}
WEIGHTS = {
    "table": normal(50, 32),
    "kernel": normal(24, 24, 3, seed=1) / 8,
    "bias": normal(24, seed=2),
    "up": normal(32, 64, seed=3) * np.geomspace(0.05, 0.5, 64, dtype=np.float32),
    "down": normal(64, 32, seed=4) / 8,
}
NODES = [
    make_node("Gather", ["table", "ids"], ["a"], "/lookup"),
    make_node("Conv", ["a", "kernel", "bias"], ["b"], "/conv", pads=[1, 1]),
    make_node("MatMul", ["b", "up"], ["c"], "/up"),
    make_node("Tanh", ["c"], ["d"], "/tanh"),
    make_node("MatMul", ["d", "down"], ["y"], "/down"),
]


class Samples(quantization.CalibrationDataReader):
    def __init__(self, feeds):
        self.left = iter([feeds])

    def get_next(self):
        return next(self.left, None)


def dynamic(source, out, **options):
    quantization.quantize_dynamic(source, out, **options)


def static(source, out, feeds=FEEDS, **options):
    quantization.quantize_static(source, out, Samples(feeds), **options)


FORMS = {
    "dynamic": (dynamic, {"weight_type": QuantType.QUInt8}),
    "dynamic, 7 bits by channel": (dynamic, {"per_channel": True, "reduce_range": True}),
    "QDQ": (static, {"activation_type": QuantType.QUInt8, "weight_type": QuantType.QUInt8}),
    "QDQ, 7 bits by channel": (static, {"per_channel": True, "reduce_range": True}),
    "QDQ, 16 and 4 bits": (static, {"activation_type": QuantType.QUInt16, "weight_type": QuantType.QInt4}),
}


@pytest.fixture(scope="module")
def golden(tmp_path_factory):
    return dump(tmp_path_factory.mktemp("float") / "run", model_of(NODES, FEEDS, WEIGHTS), FEEDS)


@pytest.fixture
def quantised(tmp_path, golden):
    def load(form):
        quantise, options = FORMS[form]
        quantise(onnx.load(golden.parent / "model.onnx"), tmp_path / "quantised.onnx", **options)
        return onnx.load(tmp_path / "quantised.onnx")

    return load


def change(model, name, how, to=None):
    """Change a weight, or add a changed copy of it."""
    [tensor] = (each for each in model.graph.initializer if each.name == name)
    array = numpy_helper.to_array(tensor)
    changed = numpy_helper.from_array(np.asarray(how(array), array.dtype), to or name)
    (model.graph.initializer.add() if to else tensor).CopyFrom(changed)
    return model


def first(result):
    return result.first_fault.op if result.first_fault else result.verdict


@pytest.mark.parametrize("form", FORMS)
def test_a_healthy_model_passes_and_a_wrong_scale_is_named(tmp_path, golden, quantised, compare, form):
    model = quantised(form)
    result = compare(dump(tmp_path / "healthy", model, FEEDS), golden)
    rows = result.tensors
    assert first(result) == "pass"
    assert {*rows.op[rows.local_ratio < 2]} >= {node.name for node in NODES}
    assert {*rows.op[rows.grid_ratio < 1]} == {"/lookup", "/conv", "/up", "/down"}
    change(model, "up_scale", lambda scale: scale * 1.2)
    assert compare(dump(tmp_path / "faulty", model, FEEDS), golden).first_fault.tensor == "/up.parameters.1"


@pytest.mark.parametrize("form", ["dynamic, 7 bits by channel", "QDQ, 7 bits by channel"])
@pytest.mark.parametrize("how", [np.ones_like, lambda scales: np.roll(scales, 1)])
def test_scales_that_are_shifted_or_were_never_loaded(tmp_path, golden, quantised, compare, form, how):
    model = change(quantised(form), "up_scale", how)
    assert first(compare(dump(tmp_path / "run", model, FEEDS), golden)) == "/up"


@pytest.mark.parametrize(
    ("times", "cause"), [(0.8, None), (3, None), (0.2, "its scale is too small: it clips"), (30, "is too coarse")]
)
def test_a_static_scale_must_fit_its_activation(tmp_path, golden, quantised, compare, cli, in_process, times, cause):
    target = dump(tmp_path / "run", change(quantised("QDQ"), "b_scale", lambda scale: scale * times), FEEDS)
    result = compare(target, golden)
    assert first(result) == ("b_QuantizeLinear" if cause else "pass")
    assert not cause or cause in result.first_fault.detail
    assert cli("check", target, *in_process).code == bool(cause)


@pytest.mark.parametrize(("at", "how"), [(1, lambda scale: scale * 1.01), (2, lambda zero_point: zero_point + 1)])
def test_a_quantise_and_a_dequantise_must_agree(tmp_path, golden, quantised, compare, at, how):
    model = quantised("QDQ")
    [node] = (each for each in model.graph.node if each.name == "b_DequantizeLinear")
    change(model, node.input[at], how, to="own")
    node.input[at] = "own"
    fault = compare(dump(tmp_path / "run", model, FEEDS), golden).first_fault
    assert (fault.op, "another scale or zero point" in fault.detail) == ("b_QuantizeLinear", True)


def test_an_integer_product_that_is_not_given_its_zero_point(tmp_path, golden, quantised, compare):
    model = quantised("dynamic")
    next(each for each in model.graph.node if each.name == "/up_quant").input[2] = ""
    assert first(compare(dump(tmp_path / "run", model, FEEDS), golden)) == "b_QuantizeLinear"


@pytest.mark.parametrize("form", ["dynamic", "QDQ"])
def test_quantisers_hide_no_other_node(tmp_path, golden, quantised, compare, form):
    model = quantised(form)
    next(each for each in model.graph.node if each.name == "/conv" + "_quant" * (form == "dynamic")).attribute[0].ints[
        :
    ] = 2, 0
    assert first(compare(dump(tmp_path / "run", model, FEEDS), golden)) == "/conv"


def test_two_quantised_dumps_compare_with_each_other(tmp_path, quantised, compare):
    golden = dump(tmp_path / "golden", quantised("QDQ"), FEEDS)
    assert first(compare(dump(tmp_path / "same", quantised("QDQ"), FEEDS), golden)) == "pass"
    other = change(quantised("QDQ"), "b_scale", lambda scale: scale * 1.5)
    assert first(compare(dump(tmp_path / "other", other, FEEDS), golden)) == "b_QuantizeLinear"


def in_blocks(bits, is_symmetric):
    """Return "down" as codes in groups of 16 along its first axis, with their scales and zero points."""
    groups = WEIGHTS["down"].reshape(4, 16, 32)
    low, high = (-np.abs(groups).max(1), np.abs(groups).max(1)) if is_symmetric else (groups.min(1), groups.max(1))
    scales = (high - low) / (2**bits - 2)
    zeros = np.full_like(scales, 2 ** (bits - 1)) if is_symmetric else np.ceil(-low / scales)
    codes = np.rint(groups / scales[:, None] + zeros[:, None]).reshape(64, 32)
    return codes.astype(np.uint8), scales, zeros.astype(np.uint8)


def packed(codes, bits):
    return np.packbits(np.unpackbits(codes.T[..., None], -1, bits, "little").reshape(32, -1), -1, "little")


def last_node(form):
    """Return nodes in the place of /down, and their weights."""
    bits = 8 if "8" in form else 4
    codes, scales, zeros = in_blocks(bits, "symmetric" in form)
    product = make_node("MatMul", ["d", "real"], ["y"], "/down_matmul_Q4")
    if form == "blocks":
        node = make_node("DequantizeLinear", ["codes", "scales", "zeros"], ["real"], axis=0, block_size=16)
        return [node, product], {"codes": codes.astype(uint4), "scales": scales, "zeros": zeros.astype(uint4)}
    if form == "fp8":
        scales = np.abs(WEIGHTS["down"]).max(0) / 448
        weights = {"codes": (WEIGHTS["down"] / scales).astype(float8_e4m3fn), "scales": scales}
        weights |= {"step": np.float32(1 / 448), "zero": np.zeros((), float8_e4m3fn)}
        product.input[0] = "rounded"
        nodes = [
            make_node("DequantizeLinear", ["codes", "scales"], ["real"]),
            make_node("QuantizeLinear", ["d", "step", "zero"], ["narrow"]),
            make_node("DequantizeLinear", ["narrow", "step", "zero"], ["rounded"]),
        ]
        return [*nodes, product], weights
    weights = {"codes": packed(codes, bits).reshape(32, 4, -1), "scales": scales.T.copy()}
    weights |= {} if "symmetric" in form else {"zeros": packed(zeros, bits)}
    settings = {"K": 64, "N": 32, "bits": bits, "block_size": 16, "accuracy_level": 4 * ("quick" in form)}
    return [make_node("MatMulNBits", ["d", *weights], ["y"], "/down_Q4", domain="com.microsoft", **settings)], weights


@pytest.mark.parametrize("form", ["blocks", "fp8", "4 bits", "4 bits, symmetric, quick", "8 bits"])
def test_weights_in_blocks_and_in_fp8(tmp_path, golden, compare, form):
    nodes, weights = last_node(form)
    model = model_of([*NODES[:-1], *nodes], FEEDS, WEIGHTS | weights)
    result = compare(dump(tmp_path / "healthy", model, FEEDS), golden)
    assert (first(result), list(result.tensors.op[result.tensors.grid_ratio < 1])) == ("pass", ["/down"])
    change(model, "scales", lambda scales: np.roll(scales, 1))
    assert compare(dump(tmp_path / "faulty", model, FEEDS), golden).first_fault.tensor == "/down.parameters.1"


@pytest.mark.parametrize("has_relu", [True, False])
def test_a_range_that_begins_at_zero_stands_for_a_relu_only_if_the_golden_has_one(tmp_path, compare, has_relu):
    def net(kind):
        return model_of([*NODES[:3], make_node(kind, ["c"], ["d"], "/act"), NODES[4]], FEEDS, WEIGHTS)

    static(net("Relu"), tmp_path / "quantised.onnx", per_channel=True, reduce_range=True)
    target = dump(tmp_path / "target", onnx.load(tmp_path / "quantised.onnx"), FEEDS)
    assert "/act" not in ops_of(target)
    golden = dump(tmp_path / "golden", net("Relu" if has_relu else "Identity"), FEEDS)
    assert first(compare(target, golden, {"rules": {"max_unpaired": 0.2}})) == ("pass" if has_relu else "/down")


def test_a_lookup_in_a_table_of_4_bits(tmp_path, golden, compare):
    groups = WEIGHTS["table"].reshape(50, 2, 16)
    scales = np.abs(groups).max(2) / 7
    weights = {"codes": np.rint(groups / scales[..., None]).reshape(50, 32).astype(int4), "scales": scales}
    lookup = make_node("GatherBlockQuantized", ["codes", "ids", "scales"], ["a"], "/lookup_Q4", block_size=16)
    lookup.domain = "com.microsoft"
    model = model_of([lookup, *NODES[1:]], FEEDS, WEIGHTS | weights)
    assert first(compare(dump(tmp_path / "healthy", model, FEEDS), golden)) == "pass"
    assert first(compare(dump(tmp_path / "faulty", change(model, "scales", np.ones_like), FEEDS), golden)) == "/lookup"


def test_the_allowance_is_needed_where_no_weight_before_a_quantiser_is_rounded(tmp_path, golden, compare, store):
    nodes, weights = last_node("blocks")
    nodes += [
        make_node("QuantizeLinear", ["c", "step", "zero"], ["narrow"]),
        make_node("DequantizeLinear", ["narrow", "step", "zero"], ["rounded"]),
        make_node("Tanh", ["rounded"], ["d"], "/tanh"),
    ]
    model = model_of([*NODES[:3], *nodes], FEEDS, WEIGHTS | weights | {"step": np.float32(0.1), "zero": np.int8(0)})
    result = compare(dump(tmp_path / "run", model, FEEDS), golden)
    others = [allowance for allowance in ALLOWANCES if allowance is not quantised_activation]
    table = parquet.read(store, result.run_id, "tensors")
    assert (first(result), judge(table, load_settings().rules, others).faults[0].op) == ("pass", "/tanh")


def test_a_model_with_only_its_activations_quantised_passes_and_is_ranked(tmp_path, golden, compare):
    rounding = [
        make_node("QuantizeLinear", ["c", "step", "zero"], ["narrow"]),
        make_node("DequantizeLinear", ["narrow", "step", "zero"], ["rounded"]),
        make_node("Tanh", ["rounded"], ["d"], "/tanh"),
    ]
    weights = WEIGHTS | {"step": np.float32(0.1), "zero": np.int8(0)}
    result = compare(dump(tmp_path / "run", model_of([*NODES[:3], *rounding, NODES[4]], FEEDS, weights), FEEDS), golden)
    [row] = result.tensors[result.tensors.sqnr_db.notna()].itertuples()
    assert (result.verdict, row.formula) == ("pass", "quantiser")
    assert row.sqnr_db == pytest.approx(-20 * np.log10(row.local_rel_l2))


def test_int8_products_that_overflow_are_a_fault_with_a_note(tmp_path, cli, in_process):
    """Only x86 CPUs with no VNNI have that fault, so NumPy says whether this one does."""
    feeds, codes = {"x": 9 + normal(8, 64)}, np.full((64, 32), 127, np.int8)
    dynamic(
        model_of([make_node("MatMul", ["x", "w"], ["y"], "/product")], feeds, {"w": codes.astype("f4")}), tmp_path / "m"
    )
    [y] = InferenceSession(tmp_path / "m").run(None, feeds)
    overflows = not np.allclose(y, feeds["x"] @ codes, rtol=0.01)
    output = cli("check", dump(tmp_path / "run", onnx.load(tmp_path / "m"), feeds), *in_process)
    assert (output.code, "products overflow on this CPU" in " ".join(output.out.split())) == (overflows, overflows)


def test_nodes_on_codes_are_named_and_never_pass(tmp_path, golden, compare, cli):
    static(onnx.load(golden.parent / "model.onnx"), tmp_path / "m", quant_format=quantization.QuantFormat.QOperator)
    output = cli("capture-onnx", tmp_path / "m", "--inputs", golden.parent / "inputs.npz", "--out", tmp_path / "dump")
    assert "QLinearMatMul, QuantizeLinear were recorded with their codes" in " ".join(output.err.split())
    assert compare(tmp_path / "dump", golden).verdict != "pass"
