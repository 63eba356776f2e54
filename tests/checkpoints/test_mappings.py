"""`checkpoint --mapping`, narrowed keys, and the command from Python."""

import json
import re

import numpy as np
import pytest

import tensordrift
from tests.checkpoints.writers import Box, write_flex, write_safetensors
from tests.conftest import IN_PROCESS
from tests.dumps import BF16, normal

Q, K, V = normal(16, 8, seed=1), normal(8, 8, seed=2), normal(8, 8, seed=3)
APART, FUSED = {"l.0.q": Q, "l.0.k": K, "l.0.v": V}, {"l.0.qkv": np.concatenate([Q, K, V])}


def splitting(side, letters="qkv"):
    other = "golden" if side == "target" else "target"
    splits = {letter: {"split": {"axis": 0, "sizes": [2, 1, 1], "part": "qkv".index(letter)}} for letter in letters}
    rules = [{side: {"name": "l.{n}.qkv", "steps": [split]}, other: f"l.{{n}}.{x}"} for x, split in splits.items()]
    return json.dumps({"tensors": rules})


@pytest.mark.parametrize("is_golden", [False, True])
def test_a_trainers_checkpoint_passes_with_the_two_lines_that_it_is_told(check, tmp_path, is_golden):
    torch = pytest.importorskip("torch")
    model = torch.nn.ModuleDict({"model": torch.nn.Linear(4, 4), "head": torch.nn.Linear(4, 2)})
    optimizer = torch.optim.Adam(model.parameters())
    model["head"](model["model"](torch.ones(4))).sum().backward()
    optimizer.step()
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": 7}, tmp_path / "last.pt")
    weights = {name: value.numpy() for name, value in model.state_dict().items()}

    def checked(weights, **mapping):
        return check(*(tmp_path / "last.pt", weights)[:: -1 if is_golden else 1], **mapping)

    lines = re.findall("`(.*?)`", checked(weights).text)
    assert [line.split(":")[0] for line in lines] == ["rename", "ignore"]
    found = checked(weights, mapping="\n".join(lines))
    assert (found.code, "4 of the golden's 4 matched" in found.text) == (0, True)
    found = checked(weights | {"head.bias": weights["head.bias"] + 1}, mapping="\n".join(lines))
    assert [name.removeprefix("model.") for name in found.faults] == ["head.bias"]


def test_other_names_are_told_of_auto(check):
    assert "or auto" in check({"a": Q, "b": K}, {"c": Q, "d": K}).text
    assert "--mapping" not in check({"l.0.q": Q}, APART).text


def test_a_fused_key_is_split_on_either_side(check):
    assert check(FUSED, APART, mapping=splitting("target")).code == 0
    assert check(APART, FUSED, mapping=splitting("golden")).code == 0
    found = check({"l.0.qkv": np.concatenate([Q, K, 2 * V])}, APART, mapping=splitting("target"))
    assert found.faults == {"l.0.qkv": "scaled"}
    assert "l.0.qkv (against l.0.v)" in found.text


@pytest.mark.parametrize(("side", "kind"), [("target", "unexpected"), ("golden", "missing")])
def test_a_part_that_no_split_takes_is_a_fault(check, side, kind):
    sides = (FUSED, {"l.0.q": Q, "l.0.k": K})[:: 1 if side == "target" else -1]
    assert check(*sides, mapping=splitting(side, "qk")).faults == {"l.0.qkv (the part that no split takes)": kind}


def test_a_slice_says_what_it_leaves_out(check):
    mapping = "tensors: {target: {name: wte, steps: {slice: {axis: 0, stop: 13}}}, golden: embed}"
    found = check({"wte": Q}, {"embed": Q[:13]}, mapping=mapping)
    assert (found.code, "leave out 24 elements of the target's wte" in found.text) == (0, True)


def test_keys_are_joined_and_rotated(check):
    joined = {"name": ["l.0.q", "l.0.k", "l.0.v"], "steps": [{"concatenate": 0}, "transpose"]}
    rotated = {"name": "wq", "steps": {"rotary": {"axis": 0, "head_width": 8, "to": "halves"}}}
    mapping = json.dumps({"tensors": [{"target": joined, "golden": "qkv"}, {"target": rotated, "golden": "q"}]})
    golden, interleaved = {"qkv": FUSED["l.0.qkv"].T.astype(BF16), "q": Q}, Q.reshape(2, 2, 4, 8).swapaxes(1, 2)
    assert check(APART | {"wq": interleaved.reshape(16, 8)}, golden, mapping=mapping).code == 0
    assert check(APART | {"wq": Q}, golden, mapping=mapping).faults == {"wq": "reordered"}
    assert [*check(APART | {"l.0.v": K, "wq": Q}, golden, mapping=mapping).faults] == ["l.0.q", "wq"]


def test_a_mapping_excuses_nothing_else(check, tmp_path):
    mapping = "rename: {target: a, golden: b}"
    found = check({"a.w": K, "a.x": K[None], "a.y": K}, {"b.w": K, "b.x": K, "b.z": Q}, mapping=mapping)
    assert found.faults == {"a.x": "shape", "b.z": "missing", "a.y": "unexpected"}
    ranks = [{"a.w": Box(values, (0, 0), K.shape, replica)} for replica, values in enumerate([K, V])]
    assert check(write_flex(tmp_path / "flex", ranks), {"b.w": K}, mapping=mapping).faults == {"a.w": "replica_drift"}
    assert check({"a.w": K}, {"b.w": K}, mapping="ignore: '*'").code == 3
    assert "Give one of them" in check({"a": K}, {"b": K}, mapping=mapping, aoa="a -> b").text


def test_a_mapped_run_can_be_inspected(check, cli):
    check({"a.w": 2 * K}, {"b.w": K}, mapping="rename: {target: a, golden: b}")
    assert cli("inspect", "a.w", "--json").json["rel_l2"] == pytest.approx(1)


MIXED = {"proj": Q.astype(BF16), "norm": normal(8), "ones": np.ones(8, "f4")}


def test_narrowing_the_wide_keys_is_said_first_and_can_be_a_fault(check, cli, tmp_path):
    narrow = {name: values.astype(BF16) for name, values in MIXED.items()}
    found = check(narrow, MIXED)
    assert found.text.startswith("PASS: the target agrees with the golden, but it narrows 1 key that")
    assert "norm: float32 to bfloat16" in found.text
    (strict := tmp_path / "strict.yaml").write_text(json.dumps(IN_PROCESS | {"checkpoint": {"allow_narrowing": False}}))
    assert cli("judge", "--config", strict, "--json").json["first_fault"]["kind"] == "precision"
    assert check(narrow, MIXED, config=strict).faults == {"norm": "precision"}
    assert [*check(narrow, MIXED, "--keys-only", config=strict).faults] == ["norm", "ones"]
    assert check(narrow, MIXED | {"proj": Q}, config=strict).code == 0  # the whole model was narrowed
    assert check(MIXED, narrow, config=strict).code == 0
    assert check(narrow | {"norm": 2 * narrow["norm"]}, MIXED).faults == {"norm": "scaled"}


def test_from_python(tmp_path):
    target, golden = (write_safetensors(tmp_path / name, side) for name, side in (("t", FUSED), ("g", APART)))
    (tmp_path / "m.yaml").write_text(splitting("target"))
    assert tensordrift.checkpoint(target, golden, mapping=tmp_path / "m.yaml", config=IN_PROCESS)
    result = tensordrift.checkpoint(target, golden, config=IN_PROCESS)
    assert (result.verdict, result.first_fault.kind, len(result.faults)) == ("fail", "missing", 4)
    assert "--mapping" in result.notes[0]
    with pytest.raises(tensordrift.InputError, match="does not exist"):
        tensordrift.checkpoint(target, tmp_path / "none")
