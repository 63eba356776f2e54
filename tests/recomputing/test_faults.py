"""Faults that kernels have, deep in a model: each is found with its cause. Other roundings of a device pass."""

import pytest
import torch
from torch import nn
from torch.nn import functional as f
from torch.nn.utils.parametrizations import weight_norm

import tensordrift
from tensordrift.pipeline import compare as pipeline
from tensordrift.pipeline.stages import recompute as stage
from tests.recomputing import models
from tests.recomputing.apis import SEEN, K, Q, V, call, noisy, real, write_calls
from tests.recomputing.models import deep, exact, faults_of, kernel, summed_in, tf32, write

BF16, F32 = torch.bfloat16, torch.float32
NORM, LINEAR, GELU = 12, 13, 14
NAMES = {NORM: "LayerNorm", LINEAR: "Linear", GELU: "GELU"}


@pytest.fixture(scope="module")
def golden(tmp_path_factory):
    return write(tmp_path_factory.mktemp("golden"), deep(), F32)


@pytest.fixture
def run(tmp_path, compare, golden):
    def compared(dtype, change, config=None, **keywords):
        return compare(
            write(tmp_path / f"t{len([*tmp_path.iterdir()])}", deep(), dtype, change), golden, config, **keywords
        )

    return compared


def off_at(index):
    def linear(module, x):
        result = exact(module, x)
        result[index] *= 1.2
        return result

    return linear


def norm_with(eps):
    return lambda module, x: f.layer_norm(x, (128,), module.weight, module.bias, eps)


@pytest.mark.parametrize(
    ("dtype", "place", "function", "kind", "cause"),
    [
        (BF16, LINEAR, summed_in(BF16, 2), "precision", "sums in bfloat16"),
        (F32, LINEAR, summed_in(torch.float16, 16), "precision", "sums in float16"),
        (BF16, LINEAR, models.fp8_input, "precision", "rounds its input to float8_e4m3fn"),
        (torch.float16, LINEAR, models.int8_input, "precision", "rounds its input to int8, scaled row by row"),
        (F32, LINEAR, tf32(truncates=True), "precision", "truncates its factors to tfloat32"),
        (F32, LINEAR, lambda m, x: exact(m, x).to(BF16), "precision", "rounds its result to bfloat16"),
        (
            BF16,
            LINEAR,
            lambda m, x: models.with_bits(exact(m, x), 5, True),
            "precision",
            "truncates its result to 5 bits of fraction",
        ),
        (BF16, LINEAR, lambda m, x: exact(m, x) * 1.012, "scaled", "scaled by 1.012"),
        (BF16, LINEAR, lambda m, x: exact(m, x) + 0.005, "offset", "offset by 0.00"),
        (BF16, LINEAR, lambda m, x: f.linear(x, m.weight), "formula", "leaves out its bias"),
        (BF16, LINEAR, lambda m, x: exact(m, f.pad(x[..., :-1], (0, 1))), "formula", "leaves out the last term"),
        (BF16, LINEAR, lambda m, x: x @ m.weight + m.bias, "formula", "computes x @ weight; the golden x @ weight.T"),
        (BF16, LINEAR, off_at((..., 5)), "localised", " 5"),
        (BF16, LINEAR, off_at((1, 3, slice(8))), "localised", "token 35"),
        (BF16, LINEAR, lambda m, x: noisy(exact(m, x), 0.007), "unexplained", None),
        (F32, NORM, norm_with(1e-6), "argument", "epsilon 1e-6 against 1e-5"),
        (BF16, NORM, lambda m, x: noisy(norm_with(1e-5)(m, x), 0.0065), "unexplained", None),
        (
            F32,
            GELU,
            lambda _, x: f.gelu(x, approximate="tanh"),
            "formula",
            "computes GELU's tanh form; the golden the exact one",
        ),
        (BF16, GELU, lambda _, x: f.silu(x), "formula", "computes SiLU; the golden the exact GELU"),
    ],
)
def test_a_fault_is_found_with_its_cause(run, dtype, place, function, kind, cause):
    [(op, found_kind, words)] = faults_of(result := run(dtype, kernel(function, place)))
    assert (op, found_kind) == (f"Module.{place}.{NAMES[place]}.forward.0", kind)
    assert cause in words if cause else not isinstance(words, str)
    assert "its own error is" in result.first_fault.detail


def test_an_epsilon_that_rounding_hides_gets_a_note(run, sql):
    assert run(BF16, lambda model: setattr(model[NORM], "eps", 1e-6)).verdict == "pass"
    assert sql("SELECT notes FROM runs") == [
        {"notes": ["Module.12.LayerNorm.forward.0 has eps = 1e-06, and its golden 1e-05."]}
    ]


def test_without_recomputing_a_small_fault_passes(run, cli, tmp_path, golden, in_process):
    change = kernel(summed_in(BF16, 2), LINEAR)
    for result in run(BF16, change, recompute=False), run(BF16, change, {"recompute": False}):
        assert (result.verdict, result.tensors.formula.count()) == ("pass", 0)
    target = write(tmp_path / "target", deep(), BF16, change)
    assert [cli("compare", target, golden, *in_process, *flag).code for flag in ([], ["--no-recompute"])] == [1, 0]


def test_a_small_fault_behind_a_large_one_is_found_too(run):
    def change(model):
        kernel(lambda m, x: noisy(exact(m, x), 0.5), 1)(model)
        kernel(lambda m, x: exact(m, x) * 1.012, LINEAR)(model)

    assert [op for op, *_ in faults_of(run(BF16, change))] == [
        "Module.1.Linear.forward.0",
        "Module.13.Linear.forward.0",
    ]


def test_a_scale_of_some_tokens_is_not_called_a_scale_of_all(run):
    def linear(module, x):
        return exact(module, x) * torch.where(torch.arange(32) < 4, 1.5, 1.02)[:, None].roll(12)

    assert faults_of(run(BF16, kernel(linear, LINEAR)))[0][1] != "scaled"


@pytest.mark.parametrize(("change", "verdict"), [(None, "pass"), (kernel(lambda m, x: exact(m, x) * 1.012, 1), "fail")])
def test_a_weight_that_is_computed_is_an_operand(tmp_path, compare, change, verdict):
    model = models.build(lambda: nn.Linear(128, 128), lambda: weight_norm(nn.Linear(128, 128)))
    result = compare(*models.write_pair(tmp_path, model, BF16, change))
    assert result.verdict == verdict
    assert "ParametrizedLinear" in {*result.tensors.dropna(subset="local_ratio").op_type}


def test_a_wrong_weight_computes_rightly_and_is_still_a_fault(run):
    result = run(BF16, lambda model: model[LINEAR].weight.data.mul_(1.1))
    assert result.first_fault.tensor == "Module.13.Linear.forward.0.parameters.weight"


def test_a_bias_that_only_the_golden_has_is_not_cleared(run):
    result = run(BF16, lambda model: setattr(model[LINEAR], "bias", None))
    assert result.first_fault.op == "Module.13.Linear.forward.0"


def bias_after_rounding(module, x):
    return f.linear(x, module.weight) + module.bias


@pytest.mark.parametrize(
    ("dtype", "device", "note", "faulty"),
    [
        (BF16, bias_after_rounding, None, 0.01),
        (BF16, summed_in(BF16, 32), None, 0.013),
        (F32, summed_in(F32, 1), None, 1e-5),
        (F32, tf32(), "round their operands to tfloat32", 0.0013),
        (F32, tf32(truncates=True), "truncate their operands to tfloat32", 0.003),
        (BF16, models.fp8_input, "round their operands to float8_e4m3fn", 0.15),
        (torch.float16, models.int8_input, "round their operands to int8", 0.03),
    ],
)
def test_a_device_that_rounds_otherwise_passes_and_a_fault_on_it_does_not(run, sql, dtype, device, note, faulty):
    assert run(dtype, kernel(device)).verdict == "pass"
    [notes] = [row["notes"] for row in sql("SELECT notes FROM runs")]
    assert [note in each for each in notes] == [True] * bool(note)

    def change(model):
        kernel(device)(model)
        kernel(lambda m, x: noisy(device(m, x), faulty), LINEAR)(model)

    assert [op for op, *_ in faults_of(run(dtype, change))] == ["Module.13.Linear.forward.0"]


@pytest.mark.parametrize(("size", "verdict"), [(0, "pass"), (0.01, "fail")])
def test_tf32_in_a_result_that_is_mostly_zeros_is_no_localised_fault(tmp_path, compare, size, verdict):
    x = real(32, 128) * (torch.arange(32) == 3)[:, None]
    calls = [
        call("Functional.linear", each, real(64, 128, seed=at))
        for at, each in enumerate([Q.reshape(-1, 128)] * 3 + [x])
    ]

    def device(function, *factors):
        result = function(*(models.with_bits(each, 10) for each in factors))
        return noisy(result, size * (len(result) == 32))

    assert (
        compare(write_calls(tmp_path / "t", F32, calls, device), write_calls(tmp_path / "g", F32, calls)).verdict
        == verdict
    )


def test_tf32_is_a_fault_in_one_op_alone_or_where_the_settings_forbid_it(run):
    assert run(F32, kernel(tf32(), LINEAR)).first_fault.op == "Module.13.Linear.forward.0"
    assert run(F32, kernel(tf32()), {"rules": {"precision": "float32"}}).verdict == "fail"
    assert run(F32, kernel(tf32(), LINEAR), {"rules": {"precision": "tf32"}}).verdict == "pass"


@pytest.mark.parametrize(("bits", "verdict"), [(10, "pass"), (7, "fail")])
def test_a_models_only_convolution_may_have_tf32_and_nothing_coarser(tmp_path, compare, bits, verdict):
    def convolve(module, x):
        return f.conv1d(models.with_bits(x, bits), models.with_bits(module.weight, bits), module.bias)

    model = models.build(lambda: nn.Conv1d(32, 32, 1), lambda: nn.Linear(128, 128))
    assert compare(*models.write_pair(tmp_path, model, F32, kernel(convolve, 0))).verdict == verdict


@pytest.mark.parametrize(("dtype", "function"), [(BF16, summed_in(BF16, 2)), (F32, lambda m, x: exact(m, x) * 1.0005)])
def test_products_that_are_all_off_alike_are_one_fault(run, dtype, function):
    result = run(dtype, kernel(function))
    assert len(result.faults) == 1
    assert result.first_fault.detail.startswith("6 of the run's 6 products are off alike")


def test_a_noise_run_excuses_an_own_error_that_it_has_too(run, tmp_path):
    change, worse = (kernel(lambda m, x, size=size: noisy(exact(m, x), size), LINEAR) for size in (0.007, 0.03))
    noise = write(tmp_path / "noise", deep(), BF16, change)
    assert [run(BF16, each, noise_run=noise).verdict for each in (change, worse)] == ["pass", "fail"]
    assert run(BF16, change, noise_run=write(tmp_path / "clean", deep(), BF16)).verdict == "fail"


def test_judging_again_needs_no_dumps(tmp_path, compare, cli):
    pair = models.write_pair(tmp_path, deep(), BF16, kernel(summed_in(BF16, 2), LINEAR))
    first = compare(*pair)
    for folder in pair:
        folder.rename(folder.with_suffix(".gone"))
    assert cli("judge", first.run_id, "--json").json["first_fault"]["detail"] == first.first_fault.detail
    (config := tmp_path / "wider.yaml").write_text("rules: {margins: {local: 20}}")
    assert cli("judge", first.run_id, "--config", config).code == 0


def test_a_rerun_takes_up_the_ops_that_an_interrupted_run_recomputed(tmp_path, compare, golden, monkeypatch):
    def stop(*_):
        raise KeyboardInterrupt

    target = write(tmp_path / "t", deep(), BF16, kernel(summed_in(BF16, 2), LINEAR))
    whole = compare(target, golden).tensors.drop(columns="run_id")
    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patched.setattr(pipeline, "collect", stop)
        compare(target, golden)
    monkeypatch.setattr(stage, "own_error", stop)
    assert compare(target, golden).tensors.drop(columns="run_id").equals(whole)


class Pooled(nn.LayerNorm):
    def forward(self, x):
        return f.layer_norm(x.movedim(1, -1), self.normalized_shape, self.weight, self.bias).movedim(-1, 1)


@pytest.mark.parametrize(("size", "verdict"), [(0, "pass"), (0.2, "fail")])
@pytest.mark.parametrize("norm", [lambda: nn.LayerNorm(128), lambda: Pooled(32)])
def test_a_running_sum_of_equal_gradients_is_no_fault(tmp_path, compare, norm, size, verdict):
    """A mean gives every token the same gradient, and PyTorch's layer norm adds them up in bfloat16."""
    model = models.build(norm, lambda: nn.AdaptiveAvgPool2d((1, None) if type(norm()) is nn.LayerNorm else (None, 1)))
    pair = models.write_pair(tmp_path, model, BF16, lambda own: own[0].bias.register_hook(lambda d: noisy(d, size * 5)))
    assert compare(*pair).verdict == verdict


@pytest.mark.parametrize(("size", "verdict"), [(0, "pass"), (0.2, "fail")])
def test_the_parts_of_a_split_sum_may_cancel(tmp_path, compare, size, verdict):
    x, weight = real(32, 1024) / 2 + 1, real(64, 1024, seed=1) / 2 + torch.tensor([1.0, -1]).repeat_interleave(512)

    def split(function, x, weight):
        return noisy(sum(map(function, x.chunk(4, 1), weight.chunk(4, 1))), size)

    calls = [call("Functional.linear", x, weight)]
    assert (
        compare(write_calls(tmp_path / "t", BF16, calls, split), write_calls(tmp_path / "g", F32, calls)).verdict
        == verdict
    )


def test_a_pass_says_what_was_recomputed_and_what_could_hide(tmp_path, cli, golden, in_process):
    shown = " ".join(cli("compare", write(tmp_path / "t", deep(), BF16), golden, *in_process).out.split())
    assert "Recomputed 48 of 50 ops were checked by computing them again" in shown
    assert "Blind spot in outputs that were not recomputed, random error would pass up to " in shown


def test_a_golden_with_tf32_still_certifies(tmp_path, compare):
    golden = write(tmp_path / "golden", deep(), F32, kernel(tf32()))
    assert compare(write(tmp_path / "twin", deep(), BF16), golden).verdict == "pass"
    target = write(tmp_path / "target", deep(), BF16, kernel(summed_in(BF16, 2), LINEAR))
    assert compare(target, golden).first_fault.op == "Module.13.Linear.forward.0"


def winograd(module, x):
    """F(4x4, 3x3) in float32, which rounds far more than a plain sum does."""
    points = torch.tensor([0, 1, -1, 2, -2], dtype=torch.float64)
    square, of_kernel, of_output = (
        torch.cat([points[:, None] ** torch.arange(size), torch.eye(size)[-1:]]) for size in (6, 3, 4)
    )
    of_input, of_kernel, of_output = square.inverse().T.float(), of_kernel.float(), of_output.T.float()
    tiles = of_input @ x.unfold(2, 6, 4).unfold(3, 6, 4) @ of_input.T
    mixed = torch.einsum("ncijuv,ocuv->noijuv", tiles, of_kernel @ module.weight @ of_kernel.T)
    return (of_output @ mixed @ of_output.T).transpose(3, 4).flatten(4).flatten(2, 3)


@pytest.mark.parametrize(("size", "verdict"), [(0, "pass"), (3e-5, "fail")])
def test_winograds_transform_is_no_fault(tmp_path, compare, size, verdict):
    model, change = (
        models.build(lambda: nn.Conv2d(128, 32, 3, bias=False)),
        kernel(lambda *c: noisy(winograd(*c), size), 0),
    )
    result = compare(*models.write_pair(tmp_path, model, F32, change, real(2, 128, 18, 18)))
    assert result.verdict == verdict
    assert result.tensors.local_rel_l2.max() > 1.5e-6  # over the limit of a product


@pytest.mark.parametrize(
    ("wrong", "cause"),
    [
        ({"is_causal": False}, "computes attention with no causal mask; the golden attention with a causal mask"),
        ({"is_causal": False, "attn_mask": SEEN.tril(1)}, "computes attention with +1 keys in sight"),
        ({"scale": 1.0}, "and the scale 1"),
    ],
)
def test_another_mask_or_scale_of_an_attention_is_named(tmp_path, compare, wrong, cause):
    calls = [call("Functional.scaled_dot_product_attention", Q, K, V, is_causal=True)]
    target = write_calls(tmp_path / "t", BF16, calls, lambda right, *given, **named: right(*given, **named | wrong))
    assert cause in compare(target, write_calls(tmp_path / "g", F32, calls)).first_fault.detail


def test_a_long_attention_is_sampled_and_so_not_cleared(tmp_path, compare):
    calls = [call("Functional.scaled_dot_product_attention", *(real(1, 2, 700, 16, seed=at) for at in range(3)))]
    rows = compare(write_calls(tmp_path / "t", BF16, calls), write_calls(tmp_path / "g", F32, calls)).tensors
    [row] = rows.query("role == 'output'").itertuples()
    assert (row.local_basis, row.local_ratio < 2) == ("name", True)


@pytest.mark.parametrize("autocast", [False, True])
def test_a_running_sum_of_like_terms_drifts_and_a_fault_beside_it_is_found(tmp_path, compare, autocast):
    """A mean over tokens gives each sample's tokens one gradient, so the sum climbs, stalls and comes back."""

    def captured(name, dtype, factor=1, autocast=False):
        model = models.build(lambda: nn.Linear(64, 64), lambda: nn.LayerNorm(64)).to(dtype)
        model[1].bias.register_hook(lambda gradient: gradient * factor)
        with tensordrift.capture(model, tmp_path / name):
            with torch.autocast("cpu", BF16, autocast):
                output = model(real(4, 256, 64).to(dtype))
            weights = real(4, 1, 64, seed=1) * (1 + real(4, 256, 64, seed=2) / 30)
            (output.float() * weights).sum().backward()
        return tmp_path / name

    threads, dtype = torch.get_num_threads(), F32 if autocast else BF16
    golden = captured("golden", F32)
    for count in 1, 3:
        torch.set_num_threads(count)
        target = captured(f"healthy{count}", dtype, 1, autocast)
        torch.set_num_threads(threads)
        healthy = compare(target, golden)
        assert healthy.verdict == "pass", healthy
    fault = compare(captured("faulty", dtype, 2, autocast), golden).first_fault
    assert fault.tensor == "Module.1.LayerNorm.parameters_grad.0.bias"
