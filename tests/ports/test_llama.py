"""--mapping auto on a small Llama against its ports. `python -m benchmarks.ports` does the same on a pretrained one."""

from dataclasses import replace
from functools import partial

import pytest

pytest.importorskip("torch")

import numpy as np
import torch
import yaml

import tensordrift
from benchmarks.ports import arrays, engine, reference
from benchmarks.ports.setup import is_found
from tests.capturing import llama

IDS = reference.tokens()
PORTS = {
    "engine": lambda setup, folder: engine.run(setup, IDS, folder),
    "engine in bfloat16": lambda setup, folder: engine.run(setup, IDS, folder, torch.bfloat16),
    "arrays": lambda setup, folder: arrays.run(np, setup, IDS, folder),
    "arrays in bfloat16": lambda setup, folder: arrays.run(np, setup, IDS, folder, "bfloat16"),
}


@pytest.fixture(scope="module")
def model():
    return reference.Llama()


@pytest.fixture(scope="module")
def golden(model, tmp_path_factory):
    return reference.run(model, IDS, tmp_path_factory.mktemp("llama") / "golden")


@pytest.fixture
def auto(compare_only):
    return lambda target, golden: compare_only(target, golden, mapping="auto")


@pytest.mark.parametrize("port", PORTS)
def test_a_healthy_port_passes(port, model, golden, compare, tmp_path):
    run = compare(PORTS[port](model.setup(), tmp_path / "target"), golden, mapping="auto")
    assert (run.verdict, run.problems) == ("pass", [])
    assert not [note for note in run.notes if "resembles" in note or "agree up to" in note]


@pytest.mark.parametrize(
    ("port", "bug", "where"),
    [
        ("engine", "rope_layout", None),
        ("engine", "o_transposed", None),
        ("engine", "k_and_v_swapped", 0),
        ("engine", "stale_residual", 2),
        ("engine in bfloat16", "gate_and_up_swapped", None),
        ("engine in bfloat16", "no_mask", 3),
        ("engine in bfloat16", "next_layers_weight", 1),
        ("arrays", "gelu", 0),
        ("arrays", "next_layers_weight", None),
        ("arrays", "k_and_v_swapped", None),
        ("arrays in bfloat16", "rope_base", None),
        ("arrays in bfloat16", "down_scaled", None),
    ],
)
def test_a_bug_is_named_first_in_any_layer_or_in_all(port, bug, where, model, golden, auto, tmp_path):
    setup = replace(model.setup(), bug=bug, where=where)
    run = auto(PORTS[port](setup, tmp_path / "target"), golden)
    assert is_found(setup, run.first_fault.tensor), run.first_fault


def test_tensors_that_have_each_others_values_get_a_note(model, golden, auto, tmp_path):
    run = auto(arrays.run(np, replace(model.setup(), bug="k_and_v_swapped"), IDS, tmp_path / "target"), golden)
    assert any(note.startswith("block_1.k has the values of the golden's") and "v_proj" in note for note in run.notes)


def test_the_saved_mapping_is_short_and_gives_the_same_rows(saved, model, golden, auto, compare_only, tmp_path):
    target = engine.run(model.setup(), IDS, tmp_path / "target")
    learnt = auto(target, golden)
    assert str(saved(learnt)) in " ".join(learnt.notes)
    assert len(yaml.safe_load(saved(learnt).read_text())["tensors"]) < 36
    pinned = compare_only(target, golden, mapping=saved(learnt))
    assert (pinned.verdict, pinned.counts, pinned.notes) == ("pass", learnt.counts, [])

    setup = replace(model.setup(), bug="no_mask", where=0)
    broken = compare_only(engine.run(setup, IDS, tmp_path / "broken"), golden, mapping=saved(learnt))
    assert is_found(setup, broken.first_fault.tensor)


@pytest.mark.parametrize("port", ["engine", "arrays"])
def test_other_inputs_and_other_weights_never_pass(port, model, auto, tmp_path):
    target = PORTS[port](model.setup(), tmp_path / "target")
    one_other = IDS.clone()
    one_other[0, -2] += 1
    for name, ids in ("all", reference.tokens(seed=1)), ("one", one_other):
        assert auto(target, reference.run(model, ids, tmp_path / name)).verdict != "pass"
    assert auto(target, reference.run(reference.Llama(seed=1), IDS, tmp_path / "unrelated")).verdict == "fail"


@pytest.mark.parametrize(("count", "last_only"), [(3, False), (3, True), (1, True)])
def test_packed_sequences_pair_with_a_batch(count, last_only, model, auto, tmp_path):
    ids = reference.tokens(shape=(count, 9))
    golden, setup = reference.run(model, ids, tmp_path / "golden"), replace(model.setup(), bug="gelu", where=1)
    assert auto(engine.run(model.setup(), ids, tmp_path / "healthy", last_only=last_only), golden).verdict == "pass"
    run = auto(engine.run(setup, ids, tmp_path / "faulty", last_only=last_only), golden)
    assert is_found(setup, run.first_fault.tensor)


def test_a_residual_that_is_kept_apart_is_added_where_only_layers_were_dumped(saved, model, auto, tmp_path):
    golden = reference.run(model, IDS, tmp_path / "golden", exclude=["model.layers.*.*"])
    healthy = auto(engine.run(model.setup(), IDS, tmp_path / "healthy", exclude=["blocks.*.*"]), golden)
    assert (healthy.verdict, "steps: [sum]" in saved(healthy).read_text()) == ("pass", True)
    setup = replace(model.setup(), bug="no_mask", where=2)
    run = auto(engine.run(setup, IDS, tmp_path / "faulty", exclude=["blocks.*.*"]), golden)
    assert run.first_fault.op == "Module.blocks.2.Block.forward.0"


def test_functions_pair_too(model, auto, tmp_path):
    golden = reference.run(model, IDS, tmp_path / "golden", level="functions")
    assert auto(engine.run(model.setup(), IDS, tmp_path / "healthy", level="functions"), golden).verdict == "pass"
    setup = replace(model.setup(), bug="rope_base", where=1)
    run = auto(engine.run(setup, IDS, tmp_path / "faulty"), golden)
    assert run.first_fault.op.startswith("Module.blocks.1.self_attn.rotary_emb")


class Returning(torch.nn.Module):
    """The model under another name, with another end."""

    def __init__(self, inner, end):
        super().__init__()
        self.inner, self.end = inner, end

    def forward(self, ids):
        x = self.inner.model["embed_tokens"](ids)
        for layer in self.inner.model["layers"]:
            x = layer(x)
        return self.end(self.inner, x)


@pytest.mark.parametrize(
    ("end", "verdict"),
    [
        (lambda model, x: model.lm_head(model.model["norm"](x)), "pass"),
        (lambda model, x: model.lm_head(x), "fail"),
        (lambda model, x: model.lm_head(model.model["norm"](x)).roll(1, 1), "fail"),
        (lambda model, x: model.lm_head(model.model["norm"](x))[:, :-1], "incomplete"),
        (lambda model, x: model.model["norm"](x), "incomplete"),
    ],
)
def test_the_results_must_be_the_goldens(end, verdict, model, golden, auto, tmp_path):
    assert auto(reference.run(Returning(model, end), IDS, tmp_path / "target"), golden).verdict == verdict


def test_an_op_that_is_wired_wrongly_is_not_cleared_for_computing_rightly(model, compare, tmp_path):
    def skipping(model, x):
        """The last norm gets what the last layer's second norm got, which is near its right input."""
        return model.lm_head(model.model["norm"](seen[-1]))

    model, seen = reference.Llama(), []
    last = model.model["layers"][-1]
    last.mlp.down_proj.weight.data *= 0.05
    last.post_attention_layernorm.register_forward_pre_hook(lambda _, given: seen.append(given[0]))
    golden = reference.run(model, IDS, tmp_path / "golden")
    run = compare(reference.run(Returning(model, skipping), IDS, tmp_path / "target"), golden, mapping="auto")
    assert run.first_fault.op == "Module.inner.model.norm.RMSNorm.forward.0"


def test_the_same_code_pairs_by_name_and_learns_nothing(saved, model, golden, auto, tmp_path):
    run = auto(reference.run(model, IDS, tmp_path / "target"), golden)
    assert (run.verdict, saved(run).exists(), set(run.counts)) == ("pass", False, {"identical"})


def test_with_no_mapping_the_flag_is_suggested(model, golden, compare_only, tmp_path):
    for name in "engine", "arrays":
        run = compare_only(PORTS[name](model.setup(), tmp_path / name), golden)
        assert "--mapping auto" in " ".join(run.problems)


class Renamed(torch.nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, ids):
        return self.net(ids)


def test_gradients_and_updates_go_with_their_weights(auto, tmp_path):
    golden, model = llama.train(tmp_path / "golden", steps=1), llama.Llama()
    assert auto(llama.train(tmp_path / "healthy", Renamed(llama.Llama()), steps=1), golden).verdict == "pass"

    other_beta = partial(llama.adamw, betas=(0.9, 0.999))
    run = auto(llama.train(tmp_path / "beta", Renamed(llama.Llama()), make=other_beta, steps=1), golden)
    assert run.first_fault.kind == "optimizer"

    model.embed.weight.register_hook(lambda gradient: gradient.flip(0))
    run = auto(llama.train(tmp_path / "gradient", Renamed(model), steps=1), golden)
    assert run.first_fault.tensor == "Module.net.embed.Embedding.parameters_grad.0.weight"


def test_a_norm_that_is_folded_into_a_convolution_is_no_wrong_weight(auto, tmp_path):
    torch.manual_seed(0)
    pairs = [(torch.nn.Conv2d(8, 8, 3, padding=1), torch.nn.BatchNorm2d(8).eval()) for _ in range(3)]
    for _, norm in pairs:
        norm.weight.data.uniform_(0.8, 1.2)
        norm.bias.data.normal_()
    image = torch.randn(2, 8, 6, 6)
    golden = reference.run(torch.nn.Sequential(*(each for pair in pairs for each in pair)), image, tmp_path / "golden")
    folded = torch.nn.Sequential(*(torch.nn.utils.fuse_conv_bn_eval(conv.eval(), norm) for conv, norm in pairs)).half()
    assert auto(reference.run(folded, image.half(), tmp_path / "healthy"), golden).verdict == "pass"
    folded[1].bias.data += 0.1
    run = auto(reference.run(folded, image.half(), tmp_path / "faulty"), golden)
    assert run.first_fault.op == "Module.1.Conv2d.forward.0"


def test_a_weight_in_an_unknown_layout_does_not_take_the_blame(model, golden, auto, tmp_path):
    def ported(setup, name):
        port = engine.Engine(setup)
        for norm in (each for each in port.modules() if isinstance(each, engine.RMSNorm)):  # as Gemma keeps it
            norm.weight.data -= 1
            norm.forward = partial(_with_one_more, norm)
        with torch.no_grad(), tensordrift.capture(port, tmp_path / name):
            port(IDS[0], torch.arange(IDS.shape[1]))
        return tmp_path / name

    assert auto(ported(model.setup(), "healthy"), golden).verdict == "pass"
    setup = replace(model.setup(), bug="rope_layout")
    assert is_found(setup, auto(ported(setup, "faulty"), golden).first_fault.tensor)


def _with_one_more(norm, *given):
    return engine.RMSNorm(norm.weight + 1, norm.variance_epsilon).forward(*given)


def test_a_result_that_the_port_lacks_can_be_ignored(model, golden, compare_only, tmp_path):
    target = reference.run(Returning(model, lambda model, x: model.model["norm"](x)), IDS, tmp_path / "target")
    (path := tmp_path / "own.yaml").write_text("ignore: ['Module.lm_head.*', 'Module.Llama.*.output.0']")
    assert compare_only(target, golden, mapping=["auto", path]).verdict == "pass"
