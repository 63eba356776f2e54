import inspect

import numpy as np
import pytest

from tensordrift import InputError
from tensordrift.metrics.extras import Extras
from tensordrift.pipeline.request import Request
from tests.ascend.graphs import Dumped, Model, write_golden
from tests.dumps import BF16, normal, rows_of, view_of, write_npy, write_safetensors

G = normal(700, 1000)
T = G + normal(700, 1000, seed=1) / 4


def divergence(t, g):
    kept = np.isfinite(t) & np.isfinite(g)
    sides = [x[kept].astype(np.longdouble) for x in (t, g)]
    p, q = (np.maximum((x - x.min()) / (np.ptp(x) or 1), 2.0**-23) for x in sides)
    return float(np.sum(p / p.sum() * np.log(p / p.sum() / (q / q.sum()))))


@pytest.mark.parametrize(
    ("t", "g"),
    [
        (T.astype("f2"), G),
        (np.maximum(T, 0).astype("f2"), np.maximum(G, 0).astype("f2")),
        ((T[:9] * 1e-6).astype("f2"), G[:9] * 1e9),
        (T[:9] * 1e37, G[:9] * 1e-30),
        (T[:9].astype("f8") * 3e307, G[:9].astype("f8")),
        ((T[:9] * 20).astype("i1"), (G[:9] * 1e9).astype("i8")),
        (T[:9] > 0, G[:9] > 0),
        (np.full(50, -2, "f4"), G[0, :50]),
        (np.where(T[:9] > 2, np.nan, T[:9]), np.where(G[:9] < -2, np.inf, G[:9])),
    ],
    ids=[
        "two chunks",
        "zeros",
        "subnormal",
        "extreme",
        "overflowing range",
        "integers",
        "bool",
        "constant",
        "nonfinite",
    ],
)
def test_kl_agrees_with_its_definition(t, g):
    _, found = Extras(kl=True).measure(view_of(t), view_of(g))
    assert found.kl == pytest.approx(divergence(t, g), rel=1e-5, abs=1e-6)


@pytest.mark.parametrize("scale", [1e-9, 1e-4, 1, 1e4, 1e9])
def test_kl_does_not_depend_on_the_scale_of_a_side(scale):
    t, g = T[:30] * np.float32(scale), G[:30] / np.float32(scale)
    _, found = Extras(kl=True).measure(view_of(t), view_of(g))
    assert found.kl == pytest.approx(divergence(t, g), abs=2e-7)


def test_kl_covers_a_tensor_that_would_be_spread_over_batches(tmp_path, compare):
    sides = write_npy(tmp_path / "t", {"x": T}), write_npy(tmp_path / "g", {"x": G})
    result = compare(*sides, kl=True, config={"resources": {"workers": 0, "memory_mb": 1}})
    assert rows_of(result)["x"].kl_divergence == pytest.approx(divergence(T, G), abs=1e-6)


def test_kl_leaves_masks_out_and_is_measured_only_on_request(tmp_path, compare):
    t, g = T[:9].astype(BF16), G[:9].copy()
    t[:, 500:], g[:, 500:] = -3.3895e38, np.finfo("f4").min
    sides = [write_safetensors(tmp_path / f"{side}.safetensors", {"x": x}) for side, x in (("t", t), ("g", g))]
    assert rows_of(compare(*sides, kl=True))["x"].kl_divergence == pytest.approx(
        divergence(t[:, :500].astype("f4"), g[:, :500])
    )
    assert compare(*sides).tensors.kl_divergence.isna().all()


def test_a_plug_in_metric_fills_a_table_and_its_failure_is_a_note(tmp_path, compare, sql):
    sides = [write_npy(tmp_path / side, {"a": x[0], "b": x[0, :1]}) for side, x in (("t", T), ("g", G))]
    (script := tmp_path / "alg_Gap.py").write_text(
        "def compare(t, g, args):\n    return t[args['at'] > 0 and 1] - g[1]"
    )
    compare(*sides, plugins=script, config={"plugin_arguments": {"Gap": {"at": 1}}})
    a, b = sql("SELECT name, metric, value, note FROM custom_metrics JOIN tensors USING (seq, name) ORDER BY name")
    assert (a["metric"], a["value"]) == ("Gap", pytest.approx(T[0, 1] - G[0, 1]))
    assert b["value"] is None
    assert "IndexError" in b["note"]


def test_a_plug_in_layout_serves_compare_and_convert(tmp_path, compare, cli, in_process):
    x, script = normal(2, 3, 4, 5), tmp_path / "convert_FRACTAL_Z_C04_to_NCHW.py"
    script.write_text("def convert(stored, logical, flat):\n    return flat[::-1].reshape(logical)")
    model = Model(tmp_path / "t").add("op", "Mul", dump=Dumped(x.ravel()[::-1], "FRACTAL_Z_C04", x.shape))
    sides = model.folder, write_golden(tmp_path / "g", {"op": x})
    assert compare(*sides, fusion_rules=model.rules(), plugins=[script]).counts == {"identical": 1}
    assert (
        cli("convert", model.folder, "--out", tmp_path / "o", "--layout", "NHWC", "--plugin", script, *in_process).code
        == 0
    )
    np.testing.assert_array_equal(np.load(tmp_path / "o/op.output.0.npy"), x.transpose(0, 2, 3, 1))
    script.write_text("def convert(*_):\n    return 1 / 0")
    assert "ZeroDivisionError" in compare(*sides, fusion_rules=model.rules(), plugins=[script]).problems[0]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [("x.py", "", "must be named"), ("alg_A.py", "", "no function"), ("alg_A.py", "(", "SyntaxError")],
)
def test_a_broken_plug_in_ends_the_run(name, text, message, tmp_path, compare):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=message):
        compare(*[write_npy(tmp_path / "t", {"a": G[0]})] * 2, plugins=[tmp_path / name])


def test_the_command_and_the_flow_take_every_option(tmp_path):
    from tensordrift.cli.compare import compare as command
    from tensordrift.flows.compare import compare as flow

    options = Request.of(tmp_path, tmp_path).arguments().keys()
    assert options - inspect.signature(flow.fn).parameters.keys() == set()
    assert options - inspect.signature(command).parameters.keys() == {"max_elements"}
