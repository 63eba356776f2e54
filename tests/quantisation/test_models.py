"""Quantised forms of a small Llama, through captures and files, against its float32 form."""

import json
from functools import partial
from itertools import cycle

import pytest

import tensordrift

torch = pytest.importorskip("torch")
from safetensors.torch import save_file  # noqa: E402

from benchmarks.quantisers import FORMS, fake, quantise  # noqa: E402
from tests.capturing.llama import Llama, batch  # noqa: E402

AT = "layers.0.mlp.down_proj"
BY_HAND = [form for form in FORMS if form.startswith("fake")]


def llama(dtype=torch.float32):
    """Return one layer of the model, with weights that have tails, as trained ones do."""
    model = Llama()
    del model.layers[1]
    for weight in (each for each in model.parameters() if each.ndim == 2):
        torch.nn.init.normal_(weight, std=weight.shape[1] ** -0.5)
    return model.to(dtype)


def captured(folder, model, **keywords):
    with torch.no_grad(), tensordrift.capture(model, folder, **keywords):
        model(batch())
    return folder


@pytest.fixture(scope="module")
def golden(tmp_path_factory):
    return captured(tmp_path_factory.mktemp("golden") / "golden", llama())


@pytest.fixture
def judged(tmp_path, compare, golden):
    """Compares a model with the golden."""
    folders = (tmp_path / f"target{number}" for number in range(99))
    return lambda model, **keywords: compare(captured(next(folders), model), golden, **keywords)


def blamed(result):
    assert result.verdict == "fail"
    return result.first_fault.op.removeprefix("Module.").rsplit(".", 3)[0]


@pytest.mark.parametrize(("form", "dtype"), list(zip(FORMS, cycle([torch.float32, torch.bfloat16]))))
def test_a_form_passes_and_its_bugs_are_named(form, dtype, judged):
    if form not in BY_HAND:
        pytest.importorskip("torchao")
    healthy = judged(quantise(llama(dtype), form))
    assert healthy.verdict == "pass", healthy
    model = quantise(llama(dtype), form, "scales 10% high", AT)
    model.layers[0].attn.v_proj.register_forward_hook(lambda _layer, _inputs, result: result * 1.1)
    faults = judged(model).faults
    assert list(faults.op) == [f"Module.{name}.Linear.forward.0" for name in ("layers.0.attn.v_proj", AT)]
    assert "check: local_error" in faults.detail[0]
    assert "check: grid" in faults.detail[1]


@pytest.mark.parametrize("bug", ["clipped at half", "half the codes"])
def test_a_wrong_int4_weight_is_the_fault_with_no_recomputing_too(bug, judged):
    result = judged(quantise(llama(), "fake int4", bug, AT), recompute=False)
    assert (blamed(result), result.first_fault.tensor.rpartition(".")[2]) == (AT, "weight")


def test_int4_passes_with_no_recomputing_and_says_what_could_hide(judged, sql):
    assert judged(quantise(llama(), "fake int4"), recompute=False).verdict == "pass"
    assert "a large fault could hide" in str(sql("SELECT notes FROM runs"))


def test_a_transposed_weight_is_called_so(judged):
    model = quantise(llama(), "fake int4")
    model.layers[0].attn.k_proj.weight.t_()
    assert judged(model).first_fault.kind == "transposed"


def test_a_factor_on_an_mlp_is_found(judged):
    model = quantise(llama(torch.bfloat16), "fake int4")
    model.layers[0].mlp.register_forward_hook(lambda _module, _inputs, result: result * 1.05)
    result = judged(model)
    assert blamed(result) == "layers.0.mlp"
    assert "passed_on" in result.first_fault.detail


@pytest.mark.parametrize("is_hook", [False, True])
def test_activations_that_are_rounded_by_hand_pass_and_excuse_no_more(is_hook, judged):
    def model(kind):
        found = quantise(llama(), "fake int8")
        for name, layer in found.named_modules():
            rounded = partial(fake, kind=kind if name.endswith("q_proj") else "int8", zero_points=True)
            if name.endswith("proj") and is_hook:
                layer.register_forward_pre_hook(lambda _, inputs, rounded=rounded: rounded(*inputs))
            elif name.endswith("proj"):
                layer.forward = lambda x, rounded=rounded, plain=layer.forward: plain(rounded(x))
        return found

    assert (result := judged(model("int8"))).verdict == "pass", result
    assert blamed(judged(model("int5"))) == "layers.0.attn.q_proj"


def test_a_smaller_error_in_every_product_is_not_taken_for_rounded_activations(judged):
    model = quantise(llama(), "fake int8")
    for layer in (layer for name, layer in model.named_modules() if name.endswith("proj")):
        layer.register_forward_hook(lambda _layer, _inputs, result: result + 3e-5 * torch.randn_like(result))
    assert blamed(judged(model)) == "layers.0.attn.q_proj"


def test_unrecorded_layers_explain_a_typical_weights_error(tmp_path, compare):
    def part(name, model):
        return captured(tmp_path / name, model, include=["layers.0.mlp"])

    wide, model = part("golden", llama()), quantise(llama(), "fake int8")
    assert compare(part("healthy", model), wide).verdict == "pass"
    model.layers[0].attn.v_proj.weight.data *= 2
    assert compare(part("wrong", model), wide).verdict == "fail"


def test_only_the_listed_grids_are_believed(judged, cli, tmp_path):
    model = llama()
    model.head.weight.data = fake(model.head.weight.data, "int6")
    result = judged(model)
    assert blamed(result) == "head"
    assert "int6 by channel" in result.first_fault.detail
    assert "rules.grids" in result.first_fault.detail
    (tmp_path / "rules.yaml").write_text("rules: {grids: [int6]}")
    assert cli("judge", "--config", tmp_path / "rules.yaml").code == 0
    assert judged(quantise(llama(), "fake int8"), config={"rules": {"grids": []}}).verdict == "fail"


def test_the_summary_names_the_grids_and_ranks_the_layers(tmp_path, golden, cli, sql, in_process):
    model, wide = quantise(llama(), "fake int8"), llama().get_submodule(AT)
    (layer := model.get_submodule(AT)).weight.data = fake(wide.weight.data, "int4", 32)
    seen = []
    layer.register_forward_hook(lambda _layer, inputs, result: seen.extend([wide(*inputs), result]))
    output = cli("compare", captured(tmp_path / "target", model), golden, *in_process)
    assert output.code == 0
    for printed in output.out, cli("runs", "latest").out:
        assert "6 weights int8 by channel (recognised); 1 weight int4 in groups of 32 (recognised)" in printed
        assert f" dB Module.{AT}.Linear.forward.0; " in printed.partition("Lowest SQNR")[2][:80]
    ranked = sql("SELECT op, sqnr_db FROM tensors WHERE role = 'output' AND sqnr_db IS NOT NULL ORDER BY sqnr_db")
    assert len(ranked) == 7
    assert ranked[0]["sqnr_db"] == pytest.approx(
        20 * (seen[0].norm() / (seen[1] - seen[0]).norm()).log10().item(), abs=1.5
    )


class Coded(torch.nn.Module):
    """A linear layer as people write it: codes and scales in buffers. Codes of 4 bits are packed, the low one first."""

    def __init__(self, layer, kind, offset=0, swaps=False, rounds_input=False):
        super().__init__()
        self.bias, self.is_packed, self.offset = layer.bias, kind == "int4", offset
        self.swaps, self.rounds_input, parts = swaps, rounds_input, []
        fake(layer.weight.data, kind, 16 * self.is_packed, applied=lambda *own: parts.extend(own) or own)
        codes = parts[0].reshape(layer.weight.shape).to(torch.float8_e4m3fn if kind == "fp8" else torch.int8)
        if self.is_packed:
            codes = (codes + offset).to(torch.uint8) & 15
            codes = codes[:, ::2] | codes[:, 1::2] << 4
        self.register_buffer("qweight" if self.is_packed else "weight", codes)
        self.register_buffer("scales", parts[1].reshape(len(codes), -1).squeeze(1))

    def forward(self, x):
        if self.is_packed:
            halves = [self.qweight & 15, self.qweight >> 4][:: -1 if self.swaps else 1]
            codes = (torch.stack(halves, -1).flatten(1).float() + 8 - self.offset) % 16 - 8
            weight = codes * self.scales.repeat_interleave(16, 1)
        else:
            weight = self.weight.float() * self.scales[:, None]
        return torch.nn.functional.linear(fake(x, "int8") if self.rounds_input else x, weight, self.bias)


def coded(kind, **options):
    model = llama()
    for name, layer in list(model.named_modules()):
        if name.endswith("proj"):
            model.set_submodule(name, Coded(layer, kind, **options))
    return model


@pytest.mark.parametrize(
    ("kind", "options"),
    [("int8", {}), ("int8", {"rounds_input": True}), ("fp8", {}), ("int4", {}), ("int4", {"offset": 8})],
)
def test_a_module_of_codes_and_scales_stands_for_the_goldens(kind, options, judged):
    model = coded(kind, **options)
    assert (result := judged(model)).verdict == "pass", result
    model.get_submodule(AT).scales = model.get_submodule(AT).scales.roll(1)
    assert blamed(judged(model)) == AT


def test_a_kernel_that_unpacks_wrongly_is_found(judged):
    model = coded("int4")
    model.get_submodule(AT).swaps = True
    assert blamed(judged(model)) == AT


@pytest.mark.parametrize(
    ("make", "part"), [(lambda: coded("int4"), "scales"), (lambda: quantise(llama(), "fake fp8"), "weight")]
)
def test_weights_and_activations_in_loose_files(make, part, tmp_path, compare):
    def saved(name, model):
        (folder := tmp_path / name).mkdir()
        save_file(model.state_dict(), folder / "weights.safetensors")
        results = {}
        for number, layer in enumerate(model.layers):
            layer.register_forward_hook(lambda _, __, out, at=number: results.update({f"layers.{at}.out": out}))
        with torch.no_grad():
            results["logits"] = model(batch())
        save_file(results, folder / "activations.safetensors")
        return folder

    wide, model = saved("golden", llama()), make()
    assert (result := compare(saved("healthy", model), wide)).verdict == "pass", result
    getattr(model.get_submodule(AT), part).data *= 1.1
    assert f"{AT}.weight" in compare(saved("wrong", model), wide).first_fault.tensor


class Functional(torch.nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.factors = layer.weight.data, None  # no parameter, so only the function's input shows it

    def forward(self, x):
        return torch.nn.functional.linear(x, *self.factors)


def test_a_weight_among_a_functions_inputs(tmp_path, compare):
    def functions(name, model):
        model.set_submodule(AT, Functional(model.get_submodule(AT)))
        return captured(tmp_path / name, model, level="functions")

    wide = functions("golden", llama())
    assert (result := compare(functions("healthy", quantise(llama(), "fake int4")), wide)).verdict == "pass", result
    fault = compare(functions("wrong", quantise(llama(), "fake int4", "scales 10% high", AT)), wide).first_fault
    assert fault.tensor.startswith("Functional.linear")
    assert "check: grid" in fault.detail


def test_a_capture_whose_scales_are_damaged_does_not_pass(tmp_path, compare, golden):
    pytest.importorskip("torchao")
    target = captured(tmp_path / "target", quantise(llama(), "torchao int8"))
    path = next(target.rglob("capture.json"))
    manifest = json.loads(path.read_text())
    next(each for op in manifest["ops"] for each in op["tensors"] if "grid" in each)["grid"]["scales"]["key"] = "lost"
    path.write_text(json.dumps(manifest))
    result = compare(target, golden)
    assert result.verdict != "pass"
    assert "lacks the tensor 'lost'" in " ".join(result.problems)


class Tagger(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.lstm, self.gru = torch.nn.LSTM(32, 32, 2, bidirectional=True), torch.nn.GRU(64, 64)
        self.head = torch.nn.Linear(64, 48)

    def forward(self, x):
        return self.head(self.gru(self.lstm(x)[0])[0])


@pytest.mark.filterwarnings("ignore")  # PyTorch means to drop this interface
@pytest.mark.parametrize("config", ["default", "per_channel", "float16"])
def test_quantize_dynamic_passes_and_a_wrong_weight_is_named(tmp_path, compare, config):
    x, wrong = torch.randn(12, 4, 32, generator=torch.Generator().manual_seed(0)), Tagger()
    wrong.head.weight.data *= 1.05
    how = dict.fromkeys(map(type, wrong.children()), getattr(torch.ao.quantization, f"{config}_dynamic_qconfig"))
    quantised = partial(torch.ao.quantization.quantize_dynamic, qconfig_spec=how)
    for name, model in {"golden": Tagger(), "healthy": quantised(Tagger()), "wrong": quantised(wrong)}.items():
        with torch.no_grad(), tensordrift.capture(model, tmp_path / name):
            model(x)
    healthy = compare(tmp_path / "healthy", tmp_path / "golden")
    assert (healthy.verdict, set(healthy.counts)) == ("pass", {"identical", "ok"}), healthy
    assert blamed(compare(tmp_path / "wrong", tmp_path / "golden")) == "head"
