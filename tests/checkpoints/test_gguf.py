"""GGUF files that llama.cpp's converter and quantiser wrote, as they are and with a converter's bugs planted."""

import shutil
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tensordrift.errors import UnreadableError
from tensordrift.formats.checkpoints.single import read_file
from tests.checkpoints.writers import write_safetensors
from tests.dumps import SAMPLES, normal

gguf = pytest.importorskip("gguf")

FOLDER = SAMPLES / "gguf"
LLAMA, QUANTISED = FOLDER / "llama", FOLDER / "llama-Q4_K_M.gguf"
Type = gguf.GGMLQuantizationType


@pytest.fixture
def changed(tmp_path):
    """Writes a sample again, after `change` has had its arrays. A quantised one is rows of bytes."""

    def write(name, change=lambda arrays: None, settings=None):
        reader = gguf.GGUFReader(FOLDER / f"{name}.gguf")
        arrays = {tensor.name: np.array(tensor.data) for tensor in reader.tensors}
        types = {tensor.name: tensor.tensor_type for tensor in reader.tensors}
        values = {key: field.contents() for key, field in reader.fields.items()} | (settings or {})
        change(arrays)
        writer = gguf.GGUFWriter(tmp_path / "changed.gguf", values.pop("general.architecture"))
        for key, value in values.items():
            if value is not None and not key.startswith("GGUF."):
                writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
        for key, array in arrays.items():
            writer.add_tensor(key, array, raw_dtype=types[key] if array.dtype == np.uint8 else None)
        return written(writer)

    return write


def written(writer):
    path = writer.path
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()
    return path


def arrays_of(folder):
    return {name: key.view.read_all() for name, key in read_file(f"{folder}/model.safetensors").keys.items()}


def with_arrays(tmp_path, name, arrays):
    folder = shutil.copytree(FOLDER / name, tmp_path / name)
    return write_safetensors(folder / "model.safetensors", arrays).parent


@pytest.mark.parametrize("name", ["mixtral", "qwen3moe", "gemma3", "gpt2", "bert", "roberta", "phi3"])
def test_what_the_converter_wrote_passes_on_either_side(check, name):
    found = check(FOLDER / f"{name}.gguf", FOLDER / name)
    assert found.code == 0, found.text
    assert found.rows["token_embd.weight"]["golden_name"] in arrays_of(FOLDER / name)
    assert check(FOLDER / name, FOLDER / f"{name}.gguf").code == 0


def permuted(rows, heads, back=False):
    head = (-1, 2) if back else (2, -1)
    order = np.arange(len(rows)).reshape(heads, *head).swapaxes(1, 2).ravel()
    return rows[order]


def each(ending, change):
    return lambda arrays: arrays.update({name: change(a) for name, a in arrays.items() if name.endswith(ending)})


def swap(first, second):
    return lambda arrays: arrays.update({first: arrays[second], second: arrays[first]})


Q0, K0, V0 = (f"blk.0.attn_{letter}.weight" for letter in "qkv")


@pytest.mark.parametrize(
    ("name", "bug", "first", "count"),
    [
        ("mixtral", each("attn_q.weight", lambda rows: permuted(rows, 4, back=True)), Q0, 2),
        ("mixtral", each("attn_k.weight", lambda rows: permuted(rows, 2)), K0, 2),
        ("qwen3moe", each("attn_q.weight", lambda rows: permuted(rows, 4)), Q0, 2),
        ("mixtral", swap(K0, V0), K0, 2),
        ("mixtral", each("1.ffn_up_exps.weight", lambda experts: experts[[0, 2, 1]]), "blk.1.ffn_up_exps.weight", 1),
        ("gemma3", each("output_norm.weight", lambda norm: norm - 1), "output_norm.weight", 1),
        ("gpt2", each("0.attn_output.weight", lambda square: square.T.copy()), "blk.0.attn_output.weight", 1),
        ("mixtral", lambda arrays: arrays.pop("output.weight"), "token_embd.weight", 1),  # it is not tied
        ("gemma3", lambda arrays: arrays.update({"output.weight": -arrays["token_embd.weight"]}), "output.weight", 1),
        ("gemma3", each("token_embd.weight", lambda rows: rows[:19]), "token_embd.weight", 1),  # a token is lost
        ("mixtral", lambda arrays: arrays.pop(V0), "model.layers.0.self_attn.v_proj.weight", 1),
        ("phi3", swap("rope_factors_long.weight", "rope_factors_short.weight"), "rope_factors_long.weight", 2),
        ("phi3", lambda arrays: arrays.pop("rope_factors_long.weight"), "rope_factors_long.weight", 1),
    ],
)
def test_a_converters_bug_is_named_first(check, changed, name, bug, first, count):
    found = check(changed(name, bug), FOLDER / name)
    assert (found.code, next(iter(found.faults)), len(found.faults)) == (1, first, count), found.text


def test_a_tied_output_may_be_on_either_side_alone(check, changed, tmp_path):
    arrays = arrays_of(FOLDER / "gemma3")
    both = with_arrays(tmp_path, "gemma3", arrays | {"lm_head.weight": arrays["model.embed_tokens.weight"]})
    assert check(FOLDER / "gemma3.gguf", both).code == 0
    copied = changed("gemma3", lambda arrays: arrays.update({"output.weight": arrays["token_embd.weight"]}))
    assert check(copied, FOLDER / "gemma3").code == 0


def test_experts_may_come_stacked_and_fused(check, tmp_path):
    arrays = arrays_of(FOLDER / "qwen3moe")
    for prefix in ("model.layers.0.mlp.experts", "model.layers.1.mlp.experts"):
        gate, up, down = (
            np.stack([arrays.pop(f"{prefix}.{n}.{part}_proj.weight") for n in range(3)])
            for part in ("gate", "up", "down")
        )
        arrays |= {f"{prefix}.gate_up_proj": np.concatenate([gate, up], 1), f"{prefix}.down_proj": down}
    folder = with_arrays(tmp_path, "qwen3moe", arrays)
    assert check(FOLDER / "qwen3moe.gguf", folder).code == 0
    write_safetensors(folder / "model.safetensors", arrays | {f"{prefix}.gate_up_proj": np.concatenate([up, gate], 1)})
    assert [*check(FOLDER / "qwen3moe.gguf", folder).faults] == [f"blk.1.ffn_{n}_exps.weight" for n in ("gate", "up")]


@pytest.mark.parametrize("value", [1e4, None])
def test_settings_are_held_to_the_config(check, changed, value):
    assert check(changed("mixtral"), FOLDER / "mixtral").code == 0
    found = check(changed("mixtral", settings={"llama.rope.freq_base": value}), FOLDER / "mixtral")
    assert [*found.faults] == ["llama.rope.freq_base"]
    assert "10000.0 against 1000000.0" in found.text


def test_rows_permuted_for_a_wrong_number_of_heads_fail(check, changed):
    bug = each("attn_q.weight", lambda rows: permuted(permuted(rows, 4, back=True), 2))
    found = check(changed("mixtral", bug, {"llama.attention.head_count": 2}), FOLDER / "mixtral")
    assert [*found.faults] == ["llama.attention.head_count"]


def test_it_says_what_needs_a_config(check):
    found = check(FOLDER / "phi3.gguf", arrays_of(FOLDER / "phi3"))
    assert (found.code, found.statuses["rope_factors_long.weight"]) == (0, "skipped")
    assert "has no config.json" in found.text


def test_an_unknown_architecture_needs_the_users_word(check, changed):
    file = changed("qwen3moe", settings={"general.architecture": "dots1"})
    found = check(file, FOLDER / "qwen3moe")
    assert (found.code, found.faults) == (3, {})
    assert "`tensors: []`" in found.text
    assert check(file, FOLDER / "qwen3moe", mapping="tensors: []").code == 0


def test_split_files_are_one_model(check, tmp_path):
    folder = shutil.copytree(FOLDER / "split", tmp_path / "split")
    assert check(folder, FOLDER / "mixtral").code == 0
    assert check(folder / "mixtral-00002-of-00003.gguf", FOLDER / "mixtral.gguf").code == 0
    (folder / "mixtral-00003-of-00003.gguf").unlink()
    assert "00003-of-00003.gguf: the file is missing" in check(folder, FOLDER / "mixtral").text
    renamed = (folder / "mixtral-00001-of-00003.gguf").rename(tmp_path / "one.gguf")
    assert "its model has 3 files" in check(renamed, FOLDER / "mixtral").text


def test_a_cut_file_names_the_tensors_that_are_lost(check, tmp_path):
    content, last = (FOLDER / "mixtral.gguf").read_bytes(), gguf.GGUFReader(FOLDER / "mixtral.gguf").tensors[-1]
    (tmp_path / "cut.gguf").write_bytes(content[: last.data_offset + 2])
    found = check(tmp_path / "cut.gguf", FOLDER / "mixtral")
    assert (found.code, [name for name, status in found.statuses.items() if status != "identical"]) == (3, [last.name])
    (tmp_path / "cut.gguf").write_bytes(content[:500])
    found = check(tmp_path / "cut.gguf", FOLDER / "mixtral")
    assert (found.code, "cut short" in found.text) == (2, True)


@settings(max_examples=40)
@given(at=st.integers(4, 2200), byte=st.integers(0, 255))
def test_a_damaged_header_is_refused_or_read(tmp_path, at, byte):
    content = bytearray((FOLDER / "mixtral.gguf").read_bytes())
    content[at] = byte
    (tmp_path / "m.gguf").write_bytes(content)
    try:
        keys = read_file(str(tmp_path / "m.gguf")).keys
    except UnreadableError:
        return
    assert all(key.damage or key.view.read_all().shape == key.shape for key in keys.values())


def test_any_box_of_a_quantised_tensor_reads_as_the_package_has_it():
    keys = read_file(str(QUANTISED)).keys
    for tensor in gguf.GGUFReader(QUANTISED).tensors:
        whole = gguf.dequantize(tensor.data, tensor.tensor_type)
        box = tuple(slice(size // 5, size - 1) for size in whole.shape)
        np.testing.assert_array_equal(keys[tensor.name].view.read(box), whole[box])
    assert {key.dtype for key in keys.values()} == {"float32", "q4_k", "q5_0", "q6_k", "q8_0"}


def test_the_extra_is_named(check, monkeypatch):
    monkeypatch.setitem(sys.modules, "gguf", None)
    found = check(FOLDER / "mixtral.gguf", FOLDER / "mixtral")
    assert (found.code, "pip install '.[gguf]'" in found.text) == (2, True)


def test_what_the_quantiser_wrote_passes(check):
    found = check(QUANTISED, LLAMA)
    assert found.text.startswith("PASS: the target agrees with the golden as far as its quantisation allows")
    assert (found.rows[Q0]["allowance"], found.rows[Q0]["grid"]) == ("grid", "uint4 in groups of 32")
    assert "what config.json gives" in found.rows["rope_freqs.weight"]["reason"]
    assert "give the quantised side as the target" in check(LLAMA, QUANTISED).text


def rescaled(name, factor, at=0, rows=3):
    """Changes the float16 scale that lies `at` bytes into the first block of a row."""

    def change(arrays):
        arrays[name][rows, at : at + 2].view("f2")[:] *= factor

    return change


UP, DOWN = "blk.1.ffn_up.weight", "blk.0.ffn_down.weight"


@pytest.mark.parametrize(
    ("bug", "faults"),
    [
        (each("0.attn_q.weight", lambda rows: permuted(rows, 4, back=True)), {Q0: "reordered"}),
        (rescaled(UP, 1.1), {UP: "unexplained"}),  # Q4_K
        (rescaled(DOWN, 1.1), {DOWN: "unexplained"}),  # Q5_0
        (rescaled("output.weight", 0.9, at=208), {"output.weight": "unexplained"}),  # Q6_K
        (swap(UP, "blk.1.ffn_gate.weight"), {"blk.1.ffn_gate.weight": "unexplained", UP: "unexplained"}),
        (each("rope_freqs.weight", np.ones_like), {"rope_freqs.weight": "constant"}),
    ],
)
def test_a_bug_in_a_quantised_file_is_named(check, changed, bug, faults):
    assert check(changed("llama-Q4_K_M", bug), LLAMA).faults == faults


def test_with_an_importance_matrix_only_a_whole_key_can_be_wrong(check, changed):
    weighed = {"quantize.imatrix.file": "imatrix.gguf"}
    found = check(changed("llama-Q4_K_M", rescaled(UP, 1.1), weighed), LLAMA)
    assert (found.code, found.rows[UP]["allowance"], "could hide" in found.text) == (0, "searched_scales", True)
    assert [*check(changed("llama-Q4_K_M", rescaled(UP, 1.1, rows=slice(None)), weighed), LLAMA).faults] == [UP]


def test_codes_of_one_type_must_be_equal(check, changed):
    assert check(changed("llama-Q4_K_M"), QUANTISED).code == 0
    assert [*check(changed("llama-Q4_K_M", rescaled(UP, 1.01)), QUANTISED).faults] == [UP]


def test_a_type_with_no_known_grid_needs_a_tolerance(check, cli, tmp_path):
    weight, writer = normal(8, 64), gguf.GGUFWriter(tmp_path / "m.gguf", "qwen2")
    writer.add_tensor("token_embd.weight", gguf.quantize(weight, Type.MXFP4), raw_dtype=Type.MXFP4)
    found = check(written(writer), {"model.embed_tokens.weight": weight})
    assert (found.code, "Give checkpoint.tolerance" in found.text) == (3, True)
    for tolerance, code in (0.2, 0), (0.05, 1):
        (tmp_path / "c.yaml").write_text(f"checkpoint: {{tolerance: {tolerance}}}")
        assert cli("judge", "--config", tmp_path / "c.yaml").code == code
    assert check(tmp_path / "m.gguf", {"model.embed_tokens.weight": weight[::-1]}).code == 1


def test_no_layout_is_learnt_for_it(check):
    assert "Leave out --mapping auto" in check(QUANTISED, LLAMA, "--mapping", "auto").text
