"""The order of loose tensors: from keys, from names and from the other side."""

import numpy as np
import pytest

from tests.dumps import dictionary, forward, normal, rows_of, tensor, write_msprobe, write_npy, write_pt
from tests.dumps import write_safetensors as write_sorted


def layers(*templates, count=3, first=0):
    return [template.format(number) for number in range(first, first + count) for template in templates]


PARTS = ".input_layernorm .self_attn.q_proj .self_attn.o_proj .self_attn .post_attention_layernorm .mlp.up_proj .mlp"
LLAMA = layers(*(f"model.layers.{{}}{part}" for part in [*PARTS.split(), ""]), first=9)
MODELS = {
    "modules": ["model.embed_tokens", *LLAMA, "model.norm", "lm_head", "loss"],
    "graph nodes": [
        "inp_embd",
        *layers("attn_norm-{}", "Qcur-{}", "kqv_out-{}", "ffn_inp-{}", "ffn_norm-{}", "ffn_out-{}", "l_out-{}"),
        "result_norm",
        "result_output",
    ],
    "blocks": ["token_embd", *layers("blk.{}.attn", "blk.{}.ffn"), "output_norm", "logits"],
    "underscores": ["wte", *layers("h_{}_in", "h_{}_ln_1", "h_{}_attn", "h_{}_ln_2", "h_{}_mlp", "h_{}_out"), "ln_f"],
    "the number last": [*layers("ln_1-{}", "attn-{}", "ln_2-{}", "mlp-{}"), "final_norm"],
    "a folder a kind": layers("run/attn/{}", "run/mlp/{}", first=8),
    "two stacks": [
        "encoder.embed_tokens",
        *layers("encoder.block.{}"),
        "encoder.final_layer_norm",
        "decoder.embed_tokens",
        *layers("decoder.block.{}.SelfAttention", "decoder.block.{}.EncDecAttention"),
        "lm_head",
    ],
    "nested numbers": [*layers("layer{}.0", "layer{}.1", "layer{}", first=1), "avgpool"],
    "gradients": [
        *layers("layers.{}.attn", "layers.{}.mlp"),
        *layers("layers.{}.attn.grad", "layers.{}.mlp.grad")[::-1],
    ],
    "a counter": ["8_logits", "9_layers.1.grad", "10_layers.0.grad", "11_embed"],
}
UNTELLING = ["stem", "squeeze", "bend", "twist", "away"]


def run(names, wrong=None):
    """Each tensor after the wrong one is off as much as it is."""
    start = names.index(wrong) if wrong else len(names)
    error = 0.3 * normal(8, 16, seed=999)
    return {name: normal(8, 16, seed=at) + error * (at >= start) for at, name in enumerate(names)}


def write_dict(path, arrays):
    opcodes = dictionary(**{name: tensor(array, str(at)) for at, (name, array) in enumerate(arrays.items())})
    write_pt(path, opcodes=opcodes, storages={str(at): array for at, array in enumerate(arrays.values())})


WRITERS = {"npz": lambda path, arrays: np.savez(path, **arrays), "pt": write_dict, "safetensors": write_sorted}


def write(tmp_path, side, arrays, suffix=None):
    if suffix is None:
        return write_npy(tmp_path / side, arrays)
    WRITERS[suffix](tmp_path / f"{side}.{suffix}", arrays)
    return tmp_path / f"{side}.{suffix}"


@pytest.fixture
def blame(cli, in_process):
    """The first fault's op, and whether it is known to be the first."""

    def call(target, golden, *flags):
        fault = cli("compare", target, golden, *in_process, *flags, "--json").json["first_fault"]
        assert cli("runs", "latest", "--json").json["first_fault"] == fault
        return fault and (fault["op"], fault["known_first"])

    return call


@pytest.mark.parametrize("names", MODELS.values(), ids=MODELS)
def test_names_give_the_order(tmp_path, compare, blame, names):
    golden = write(tmp_path, "golden", run(names))
    healthy = compare(write(tmp_path, "healthy", run(names)), golden)
    assert (healthy.verdict, list(healthy.tensors.name)) == ("pass", names)
    assert blame(write(tmp_path, "target", run(names, names[2])), golden) == (names[2], True)


@pytest.mark.parametrize("suffix", ["npz", "pt"])
def test_keys_give_the_order(tmp_path, blame, suffix):
    golden = write(tmp_path, "golden", run(UNTELLING), suffix)
    assert blame(write(tmp_path, "healthy", run(UNTELLING), suffix), golden) is None
    assert blame(write(tmp_path, "target", run(UNTELLING, "squeeze"), suffix), golden) == ("squeeze", True)


@pytest.mark.parametrize("suffix", WRITERS)
def test_sorted_keys_say_nothing_and_the_headline_says_so(tmp_path, blame, cli, in_process, suffix):
    arrays = run(UNTELLING, "squeeze"), run(UNTELLING)
    listed = [each if suffix == "safetensors" else dict(sorted(each.items())) for each in arrays]
    sides = [write(tmp_path, side, each, suffix) for side, each in zip("tg", listed, strict=True)]
    assert blame(*sides) == ("away", False)
    printed = cli("compare", *sides, *in_process).out
    assert printed.startswith("FAIL: 4 faults; which came first is not known\nA fault ")


def test_the_only_fault_is_the_first(tmp_path, blame):
    sides = write(tmp_path, "t", run(UNTELLING, "away")), write(tmp_path, "g", run(UNTELLING))
    assert blame(*sides) == ("away", True)


@pytest.mark.parametrize("ordered", "tg")
def test_either_side_gives_the_order(tmp_path, blame, ordered):
    arrays = {"t": run(UNTELLING, "squeeze"), "g": run(UNTELLING)}
    sides = [write(tmp_path, side, each, "npz" if side == ordered else None) for side, each in arrays.items()]
    assert blame(*sides) == ("squeeze", True)


def test_a_dump_of_calls_gives_the_order_through_a_mapping(tmp_path, blame):
    calls = {f"Module.{name}.Block.forward.0": forward([], array) for name, array in run(UNTELLING).items()}
    golden = write_msprobe(tmp_path / "golden", calls)
    (mapping := tmp_path / "m.yaml").write_text(
        'tensors: [{target: "{name}", golden: "Module.{name}.Block.forward.0.output.0"}]'
    )
    assert blame(write(tmp_path, "healthy", run(UNTELLING)), golden, "--mapping", mapping) is None
    assert blame(write(tmp_path, "t", run(UNTELLING, "bend")), golden, "--mapping", mapping) == ("bend", True)


@pytest.mark.parametrize(
    ("names", "listed"),
    [
        ([*layers("hidden_states.{}"), "logits", "loss"], ["loss", "logits", *layers("hidden_states.{}")]),
        (layers("attn_{}", "mlp_{}"), [*layers("mlp_{}"), *layers("attn_{}")]),
        (layers("h.{}.ln_1", "h.{}.attn", "h.{}"), layers("h.{}", "h.{}.ln_1", "h.{}.attn")),
    ],
    ids=["results first", "kind by kind", "modules before their parts"],
)
def test_keys_that_were_not_added_as_the_model_ran_give_way_to_names(tmp_path, compare, names, listed):
    path = write(tmp_path, "t", run(listed), "npz")
    assert list(compare(path, path).tensors.name) == names


def test_unknown_words_inside_a_layer_leave_only_that_layer_in_doubt(tmp_path, blame):
    names = layers("blk.{}.twist", "blk.{}.bend")
    golden = write(tmp_path, "g", run(names))
    assert blame(write(tmp_path, "both", run(names, "blk.1.twist")), golden) == ("blk.1.bend", False)
    assert blame(write(tmp_path, "one", run(names, "blk.1.bend")), golden) == ("blk.1.bend", True)


def test_a_name_with_no_place_is_a_rival_only_if_it_is_off(tmp_path, blame):
    names = ["layer0", "layer1", "mystery", "layer2"]
    golden = write(tmp_path, "g", run(names))
    assert blame(write(tmp_path, "early", run(names, "layer1")), golden) == ("layer1", False)
    assert blame(write(tmp_path, "late", run(names, "layer2")), golden) == ("layer2", True)


def creeping(names, errors):
    golden = run(names)
    noise = normal(8, 16, seed=999)
    return {name: golden[name] + error * noise for name, error in zip(names, errors, strict=True)}, golden


@pytest.mark.parametrize("template", ["layer{}.weight", "sample_{}", "output_{}"])
@pytest.mark.parametrize("suffix", [None, "pt"])
def test_tensors_that_do_not_feed_each_other_do_not_excuse_each_other(tmp_path, compare, template, suffix):
    """Each is four times as far off as the one before."""
    errors = [1e-5 * 4**number for number in range(6)]
    names = layers(template, count=6)
    for side, scale, verdict in ("wrong", 1, "fail"), ("healthy", 1e-3, "pass"):
        target, golden = creeping(names, [scale * error for error in errors])
        assert compare(write(tmp_path, side, target, suffix), write(tmp_path, "g", golden, suffix)).verdict == verdict


def test_a_state_dict_has_no_order(tmp_path, compare):
    path = write(tmp_path, "t", run(["pos_embed", *layers("h.{}.weight", "h.{}.bias"), "cls_token"]), "pt")
    assert not compare(path, path).tensors.ordered.any()


def test_activations_keep_their_order_among_more_weights(tmp_path, compare):
    path = write(tmp_path, "t", run(layers("h.{}.weight", "h.{}.bias", "h.{}")), "pt")
    assert list(compare(path, path).tensors.query("ordered").name) == layers("h.{}")


@pytest.mark.parametrize(("error", "verdict"), [(1e-6, "pass"), (2e-3, "fail")])
def test_the_end_of_one_run_does_not_excuse_the_start_of_another(tmp_path, compare, error, verdict):
    names = [*layers("decode/layer{}", count=5), *layers("prefill/layer{}", count=2)]
    target, golden = creeping(names, [1e-5, 3e-5, 1e-4, 3e-4, 1e-3, 1e-6, error])
    result = compare(write(tmp_path, "t", target), write(tmp_path, "g", golden))
    assert result.verdict == verdict


def test_counters_that_end_differently_are_not_one_stack(tmp_path, blame):
    names = [*layers("conv{}", first=1), *layers("fc{}", first=1, count=2)]
    golden = write(tmp_path, "g", run(names))
    assert blame(write(tmp_path, "t", run(names, "conv3")), golden) == ("conv3", False)


def test_a_numbered_stem_comes_before_the_layers(tmp_path, compare):
    names = ["encoder.conv1", "encoder.conv2", *layers("encoder.layers.{}"), "encoder.layer_norm"]
    golden = write(tmp_path, "golden", run(names))
    assert list(compare(golden, golden).tensors.name) == names


def test_the_gradients_of_weights_run_backwards(tmp_path, compare):
    path = tmp_path / "grads.pt"
    write_dict(path, run(["embed.weight", *layers("h.{}.mlp.weight", count=2), "lm_head.weight"]))
    rows = rows_of(compare(path, path))
    assert list(rows) == ["lm_head.weight", "h.1.mlp.weight", "h.0.mlp.weight", "embed.weight"]
    assert {(row.role, row.phase, row.ordered) for row in rows.values()} == {("gradient", "backward", True)}


def test_a_module_that_was_called_first_and_last_is_not_blamed(tmp_path, compare):
    names = ["embed", "dropout", *layers("block.{}", count=12)]
    for side, wrong in ("target", "block.10"), ("golden", None):
        arrays = run(names, wrong)
        np.savez(tmp_path / f"{side}.npz", **{**arrays, "dropout": 2 * arrays["block.11"]})
    assert list(compare(tmp_path / "target.npz", tmp_path / "golden.npz").faults.op) == ["block.10", "dropout"]
