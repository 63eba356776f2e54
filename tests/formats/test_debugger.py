"""Traces that the debugger of transformers wrote."""

import shutil

import pytest

from tests.dumps import normal, rows_of, unpack_sample, write_npy

LAYER = "LlamaForCausalLM.model.layers."
TREE = "LlamaForCausalLM_debug_tree_FULL_TENSORS.json"


@pytest.fixture(scope="module")
def dumps(tmp_path_factory):
    return unpack_sample("debugger", tmp_path_factory.mktemp("debugger"))


@pytest.fixture
def target(dumps, tmp_path):
    """A copy of the golden, to change."""
    return shutil.copytree(dumps / "values/golden", tmp_path / "目标 run")


@pytest.mark.parametrize("mode", ["values", "printed", "printed_all"])
def test_a_run_in_bfloat16_passes(dumps, compare, mode):
    assert compare(dumps / mode / "healthy", dumps / mode / "golden").verdict == "pass"


@pytest.mark.parametrize(("mode", "evidence"), [("values", "values"), ("printed_all", "statistics")])
def test_the_wrong_module_is_named(dumps, compare, mode, evidence):
    """With values, the middle layer was pruned from the tree."""
    result = compare(dumps / mode / "faulty", dumps / mode / "golden")
    assert (result.first_fault.op, result.first_fault.module) == (f"{LAYER}1.mlp.down_proj", f"{LAYER}1.mlp")
    assert rows_of(result)[result.first_fault.tensor].evidence == evidence
    assert result.tensors.ordered.all()


def test_the_defaults_say_what_to_pass(dumps, cli, in_process):
    output = cli("compare", dumps / "printed/faulty", dumps / "printed/golden", *in_process)
    assert (output.code, f"{LAYER}2" in output.out) == (1, True)
    assert "use_repr=False" in output.out
    assert "do_prune_layers=False" in output.out


def test_printed_ids_must_be_equal(dumps, compare):
    assert compare(dumps / "printed/other_ids", dumps / "printed/golden").first_fault.kind == "inputs_differ"


@pytest.mark.parametrize("sides", [("printed_all", "values"), ("values", "printed_all")])
@pytest.mark.parametrize(("run", "op"), [("golden", None), ("faulty", f"{LAYER}1.mlp.down_proj")])
def test_values_compare_with_printed_statistics(dumps, compare, sides, run, op):
    fault = compare(dumps / sides[0] / run, dumps / sides[1] / "golden").first_fault
    assert (fault and fault.op) == op


def test_the_results_of_the_model_are_compared(dumps, target, compare):
    logits = "LlamaForCausalLM_outputs_logits"
    shutil.copy(dumps / f"values/faulty/{logits}.safetensors", target)
    assert compare(target / TREE, dumps / "values/golden").first_fault.tensor == logits


def test_only_the_last_call_of_a_module_has_values(dumps, compare):
    rows = rows_of(compare(dumps / "t5", dumps / "t5"))
    calls = [rows[f"T5EncoderModel.encoder.dropout{call}_outputs"].evidence for call in ("", "#2")]
    assert calls == ["statistics", "values"]


def test_the_class_of_the_model_may_differ(dumps, target, compare):
    (target / TREE).write_text((target / TREE).read_text().replace("LlamaFor", "Port"))
    for path in list(target.iterdir()):
        path.rename(path.with_name(path.name.replace("LlamaFor", "Port")))
    assert list(compare(target, dumps / "values/golden").counts) == ["identical"]


def test_other_tensors_beside_the_tree_are_compared(dumps, target, tmp_path, compare):
    golden = write_npy(shutil.copytree(target, tmp_path / "golden"), {"scores": normal(8, 8)})
    assert compare(write_npy(target, {"scores": normal(8, 8)}), golden).verdict == "pass"
    assert compare(write_npy(target, {"scores": -normal(8, 8)}), golden).first_fault.op == "scores"


@pytest.mark.parametrize(("name", "cause"), [(TREE, "cut short"), (f"{LAYER}0.mlp.act_fn_outputs.safetensors", "cut")])
def test_a_cut_file_is_unreadable(dumps, target, compare, name, cause):
    (target / name).write_bytes((target / name).read_bytes()[:200])
    result = compare(target, dumps / "values/golden")
    assert (result.verdict, cause in result.problems[0]) == ("incomplete", True)


def test_a_pruned_layer_of_another_kind_than_the_last_is_restored(dumps, tmp_path, compare):
    for side in "faulty", "golden":
        copy = shutil.copytree(dumps / "values" / side, tmp_path / side)
        (copy / TREE).write_text((copy / TREE).read_text().replace("layers.2.mlp", "layers.2.moe"))
        for path in copy.glob("*layers.2.mlp*"):
            path.rename(path.with_name(path.name.replace(".mlp", ".moe")))
    result = compare(tmp_path / "faulty", tmp_path / "golden")
    assert (result.first_fault.op, result.first_fault.module) == (f"{LAYER}1.mlp.down_proj", f"{LAYER}1.mlp")
    assert result.tensors.ordered.all()
