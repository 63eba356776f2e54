"""`checkpoint --mapping auto` on healthy conversions, and on the same ones with a converter's bug."""

import re

import numpy as np
import pytest

from tests.dumps import normal

SHAPES = {"self_attn.q_proj": (32, 32), "self_attn.k_proj": (16, 32), "self_attn.v_proj": (16, 32)}
SHAPES |= {"self_attn.o_proj": (32, 32), "mlp.gate_proj": (40, 32), "mlp.up_proj": (40, 32), "mlp.down_proj": (32, 40)}
SHAPES |= {"input_layernorm": (32,), "post_attention_layernorm": (32,)}
SHAPES = {"embed_tokens": (50, 32), **{f"layers.{n}.{name}": shape for n in range(3) for name, shape in SHAPES.items()}}
GOLDEN = {f"{name}.weight": normal(*shape, seed=seed) for seed, (name, shape) in enumerate(SHAPES.items())}
META = {r"self_attn\.(.)_proj": r"attention.w\1", "mlp": "feed_forward", "gate_proj": "w1", "down_proj": "w2"}
META |= {"up_proj": "w3", "input_layernorm": "attention_norm", "post_attention_layernorm": "ffn_norm"}


def renamed(keys, spellings=META):
    for old, new in spellings.items():
        keys = {re.sub(old, new, name): values for name, values in keys.items()}
    return keys


def each(pattern, change):
    return lambda keys: {name: change(values) if re.search(pattern, name) else values for name, values in keys.items()}


def interleaved(rows):
    return rows.reshape(-1, 2, 4, 32).swapaxes(1, 2).reshape(rows.shape)


def fused(keys):
    keys = dict(keys)
    for n in range(3):
        keys[f"layers.{n}.self_attn.qkv_proj.weight"] = np.concatenate(
            [keys.pop(name) for letter in "qkv" if (name := f"layers.{n}.self_attn.{letter}_proj.weight") in keys]
        )
    return keys


def swapped(one, other):
    def partner(name):
        return name.replace(one, other) if one in name else name.replace(other, one)

    return lambda keys: {name: keys[partner(name)] for name in keys}


CONVERSIONS = {
    "transposed": each("_proj", np.transpose),
    "fused": fused,
    "meta": lambda keys: renamed(each("[qk]_proj", interleaved)(keys)),
}
BUGS = {
    "layers swapped": swapped("layers.0.", "layers.2."),
    "K and V swapped": swapped("k_proj", "v_proj"),
    "gate and up swapped": swapped("gate_proj", "up_proj"),
    "one left out": lambda keys: {name: values for name, values in keys.items() if "1.self_attn.v_proj" not in name},
    "unrelated": each("", lambda values: normal(*values.shape, seed=99)),
    "O transposed": each("o_proj", np.transpose),
    "Q alone reordered": each("q_proj", interleaved),
    "reshaped, not transposed": each("down_proj", lambda values: values.reshape(values.shape[::-1])),
}


@pytest.mark.parametrize("conversion", CONVERSIONS)
def test_a_healthy_conversion_passes_and_its_rules_can_be_pinned(check, store, conversion):
    target = CONVERSIONS[conversion](GOLDEN)
    found = check(target, GOLDEN, "--mapping", "auto")
    assert found.code == 0, found.text
    [saved] = store.glob("runs/*/mapping.yaml")
    assert check(target, GOLDEN, "--mapping", saved).statuses == found.statuses


@pytest.mark.parametrize("conversion", CONVERSIONS)
@pytest.mark.parametrize("bug", BUGS)
def test_a_broken_one_never_passes(check, conversion, bug):
    assert check(CONVERSIONS[conversion](BUGS[bug](GOLDEN)), GOLDEN, "--mapping", "auto").code in (1, 3)


def test_keys_that_would_load_as_they_are_must_be_equal(check):
    found = check(each("[qk]_proj", interleaved)(GOLDEN), GOLDEN, "--mapping", "auto")
    assert (set(found.faults.values()), len(found.faults)) == ({"reordered"}, 6)


def test_names_that_say_nothing_need_the_users_word(check, store):
    target = renamed(GOLDEN, {"k_proj": "a", "v_proj": "b"})
    found = check(target, GOLDEN, "--mapping", "auto")
    assert (found.code, "do not rule out that layers.0.self_attn.a.weight" in found.text) == (3, True)
    assert check(target, GOLDEN, "--mapping", *store.glob("runs/*/mapping.yaml")).code == 0


def test_layers_with_rules_of_their_own_must_agree(check):
    names = [f"layers.{n}.experts.{e}.w{w}" for n in range(2) for e in range(3) for w in (1, 3)]
    golden = {name: normal(8, 16, seed=seed) for seed, name in enumerate(names)}
    target = renamed(golden, {"w1": "gate", "w3": "up"})
    assert check(target, golden, "--mapping", "auto").code == 0
    found = check(each(r"layers\.1.*up", np.transpose)(target), golden, "--mapping", "auto")
    assert (found.code, "a rule that the other layers do not follow" in found.text) == (3, True), found.text


def test_a_file_may_come_beside_it(check):
    target = fused(GOLDEN) | {"optimizer.moment": normal(32)}
    assert check(target, GOLDEN, "--mapping", "auto").faults == {"optimizer.moment": "unexpected"}
    assert check(target, GOLDEN, "--mapping", "auto", mapping="ignore: optimizer.*").code == 0
    assert "Leave out --keys-only" in check(target, GOLDEN, "--mapping", "auto", "--keys-only").text


def test_tied_weights_each_get_a_rule(check, tmp_path):
    torch = pytest.importorskip("torch")
    target = {name: torch.from_numpy(values) for name, values in renamed(GOLDEN, {"^": "net."}).items()}
    torch.save(target | {"net.output.weight": target["net.embed_tokens.weight"]}, tmp_path / "tied.pt")
    golden = GOLDEN | {"lm_head.weight": GOLDEN["embed_tokens.weight"]}
    assert check(tmp_path / "tied.pt", golden, "--mapping", "auto").code == 0
    assert (
        check(tmp_path / "tied.pt", golden | {"lm_head.weight": normal(50, 32, seed=99)}, "--mapping", "auto").code == 1
    )
