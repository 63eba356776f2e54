import json
import math
import os
import shutil

import numpy as np
import pytest

from tensordrift import InputError
from tests.dumps import BF16, SAMPLES, forward, normal, rows_of, write_msprobe

X = normal(8, 16)
OP = "Module.attention.output.dense.Linear.forward.0"


def dump(folder, x=X, **options):
    return write_msprobe(
        folder, {OP: forward([x], x + x), "Torch.abs.0.forward": forward([x + x], abs(x + x))}, **options
    )


@pytest.fixture
def pair(tmp_path):
    return dump(tmp_path / "t/step0/proc11"), dump(tmp_path / "g/step0/proc22")


def sample(compare, name):
    return compare(SAMPLES / "msprobe" / name / "target", SAMPLES / "msprobe" / name / "golden")


def test_edge_values_of_a_real_dump(compare):
    rows = rows_of(sample(compare, "edge_values"))

    def of(module):
        return rows[f"Module.{module}.Probe.forward.0.output.0"]

    assert (of("tiny").cosine, of("tiny").rel_l2) == pytest.approx((-1, 2))
    assert (of("golden_zero").rel_l2, of("both_zero").cosine) == (math.inf, 1)
    assert (of("opposite_inf").n_nonfinite_diff, of("same_nan").n_nonfinite_diff) == (1, 0)
    assert of("complex").n_diff > 0
    assert of("uint16").max_abs_err == 65533
    assert of("fp8_view").l2_dist == pytest.approx(0.456078735)
    statuses = [of(name).status for name in ("unit_axis", "empty", "other_shape", "none_tensor", "tensor_none")]
    assert statuses == ["identical", "identical", "shape_mismatch", "only_golden", "only_target"]
    assert rows["Module.arguments.Probe.forward.0.kwargs.bias"].status == "identical"
    assert rows["Module.arguments.Probe.forward.0.input.3"].target_value == "0.5"


def test_release_1_2_1_has_gradients_and_source_lines(compare):
    result = sample(compare, "v1_2_1_modules")
    row = rows_of(result)["Module.transformer.h.0.ln_2.LayerNorm.parameters_grad.weight"]
    assert (result.verdict, row.role, row.phase, row.op_type) == ("pass", "gradient", "backward", "LayerNorm")
    assert row.source.endswith("modeling_gpt2.py:307: hidden_states = self.ln_2(hidden_states)")


def test_debug_points(compare):
    result = sample(compare, "debug_points")
    assert result.verdict == "pass"
    assert rows_of(result)["hidden_grad.0.debug.layers.1"].phase == "backward"


def test_a_role_comes_from_the_record_and_not_from_the_name(pair, compare):
    rows = rows_of(compare(*pair))
    assert (rows[f"{OP}.input.0"].role, rows[f"{OP}.output.0"].role) == ("input", "output")


def test_mindspore_keeps_its_precision_and_pairs_with_pytorch(tmp_path, pair, compare):
    x = X.astype(BF16)
    ops = {OP.replace("Module", "Cell"): forward([x], x + x), "Mint.abs.0.forward": forward([x + x], abs(x + x))}
    write_msprobe(tmp_path / "ms/pynative/step0/rank", ops, mindspore=True)
    result = compare(tmp_path / "ms", tmp_path / "g")
    assert (result.counts, set(result.tensors.dtype)) == ({"ok": 4}, {"bfloat16"})


@pytest.mark.parametrize(
    ("mode", "evidence", "status"), [("statistics", "statistics", "ok"), ("md5", "checksum", "identical")]
)
def test_dumps_without_values(tmp_path, compare, mode, evidence, status):
    golden = dump(tmp_path / "g", mode=mode)
    healthy = compare(dump(tmp_path / "healthy", mode=mode), golden).tensors
    assert (set(healthy.evidence), set(healthy.status)) == ({evidence}, {status})
    assert healthy.rel_l2.isna().all()
    assert healthy.target_max[0] == X.max()
    assert compare(dump(tmp_path / "faulty", X * 2, mode=mode), golden).verdict == "fail"


def test_a_dump_of_values_compares_with_one_of_statistics(tmp_path, pair, compare):
    result = compare(pair[0], dump(tmp_path / "statistics", mode="statistics"))
    assert (result.verdict, set(result.tensors.evidence)) == ("pass", {"statistics"})


def test_any_level_of_the_tree_may_be_given(pair, compare):
    target, golden = pair
    for ours, theirs in (target / "dump.json", golden / "dump.json"), (target.parent, golden.parents[1]):
        assert compare(ours, theirs).counts == {"identical": 4}


@pytest.mark.parametrize(
    ("harm", "cause"),
    [
        (lambda folder: os.truncate(folder / "dump.json", 300), "dump.json, line 1: the JSON is cut short"),
        (lambda folder: os.truncate(folder / "dump.json", 0), "cut short"),
        (lambda folder: os.remove(folder / "dump.json"), "dump.json: the file is missing"),
        (lambda folder: (folder / "dump.json").write_text("[]"), "not an msprobe dump"),
        (lambda folder: (folder / "dump.json").write_text('{"data": {}}'), "records no ops"),
        (lambda folder: (folder / "dump.json").write_text("[" * 100_000), "nested too deeply"),
        (lambda folder: os.remove(folder / f"dump_tensor_data/{OP}.output.0.pt"), "output.0.pt: the file is missing"),
        (lambda folder: os.truncate(folder / f"dump_tensor_data/{OP}.input.0.pt", 400), "input.0.pt: the file is cut"),
    ],
)
@pytest.mark.parametrize("side", [0, 1])
def test_damage_is_named_and_never_passes(pair, compare, harm, cause, side):
    harm(pair[side])
    result = compare(pair[0].parents[1], pair[1].parents[1])
    assert (result.verdict, result.counts["unreadable"]) == ("incomplete", 1)
    assert cause in result.problems[0]


@pytest.mark.parametrize("name", ["../outside.pt", "{folder}/outside.pt", "..\\outside.pt", ".."])
def test_a_file_name_cannot_lead_out_of_the_folder(pair, compare, name):
    target, golden = pair
    shutil.copy(target / f"dump_tensor_data/{OP}.input.0.pt", target / "outside.pt")
    document = json.loads((target / "dump.json").read_text())
    document["data"][OP]["input_args"][0]["data_name"] = name.format(folder=target)
    (target / "dump.json").write_text(json.dumps(document))
    assert "is refused" in compare(target, golden).problems[0]


def test_a_file_left_from_another_run_is_noticed(tmp_path, pair, compare):
    other = dump(tmp_path / "other", X[:4])
    shutil.copy(other / f"dump_tensor_data/{OP}.input.0.pt", pair[0] / "dump_tensor_data")
    assert "holds shape [4, 16], but the dump lists it as [8, 16]" in compare(*pair).problems[0]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_that_an_editor_saved_again(pair, compare, encoding):
    path = pair[0] / "dump.json"
    path.write_text(json.dumps(json.loads(path.read_text()), indent=1), encoding, newline="\r\n")
    assert compare(*pair).verdict == "pass"


def test_a_damaged_stack_costs_only_a_note(pair, compare, sql):
    (pair[0] / "stack.json").write_text('{"0": [[')
    assert compare(*pair).verdict == "pass"
    assert "stack.json" in sql("SELECT notes FROM runs")[0]["notes"][0]


def test_two_runs_in_one_folder_are_refused(tmp_path, pair, compare):
    dump(tmp_path / "t/step0/proc12")
    with pytest.raises(InputError, match=r"more than one run.*proc11.*proc12"):
        compare(tmp_path / "t", tmp_path / "g")


def test_uninitialised_memory_is_skipped(tmp_path, compare):
    for side, leftover in ("t", np.full_like(X, np.nan)), ("g", X * 0):
        ops = {
            "Torch.empty_like.0.forward": forward([X], leftover),
            "Tensor.copy_.0.forward": forward([leftover, X], X),
        }
        write_msprobe(tmp_path / side, ops)
    assert compare(tmp_path / "t", tmp_path / "g").counts == {"identical": 2, "skipped": 3}


@pytest.mark.parametrize(
    ("mode", "spelled", "verdict"),
    [
        ("statistics", str, "pass"),
        ("statistics", lambda _: "NaN", "fail"),
        ("statistics", lambda _: "n/a", "incomplete"),
        ("statistics", lambda number: [number], "incomplete"),
        ("tensor", lambda _: "n/a", "pass"),
    ],
)
def test_a_statistic_that_is_text_is_read_or_named(tmp_path, compare, mode, spelled, verdict):
    target, golden = (dump(tmp_path / side, mode=mode) for side in ("t", "g"))
    document = json.loads((target / "dump.json").read_text())
    [leaf] = document["data"][OP]["output"]
    leaf |= {name: spelled(float(leaf.get(name, 0))) for name in ("Max", "Min", "Mean", "Norm")}
    (target / "dump.json").write_text(json.dumps(document))
    assert compare(target, golden).verdict == verdict


def rewrite(folder, change):
    document = json.loads((folder / "dump.json").read_text())
    change(document)
    (folder / "dump.json").write_text(json.dumps(document))


@pytest.mark.parametrize(
    ("blank", "verdict"),
    [
        (dict.fromkeys(("Max", "Min", "Mean", "Norm")), "pass"),
        ({}, "incomplete"),
        (dict.fromkeys(("Max", "Min", "Mean", "Norm")) | {"dtype": "torch.float8_e4m3fn"}, "incomplete"),
    ],
)
def test_a_file_that_was_never_written_is_told_from_one_that_is_lost(tmp_path, compare, sql, blank, verdict):
    """A tensor in the FRACTAL_NZ layout has neither a file nor statistics. An 8-bit float always has a file."""
    for side in "tg":
        write_msprobe(tmp_path / side, {OP: forward([X], X + X, weight=X), "Torch.abs.0.forward": forward([X], abs(X))})
    rewrite(tmp_path / "t", lambda document: document["data"][OP]["parameters"]["weight"].update(blank))
    (tmp_path / f"t/dump_tensor_data/{OP}.parameters.weight.pt").unlink()
    result = compare(tmp_path / "t", tmp_path / "g")
    status = rows_of(result)[f"{OP}.parameters.weight"].status
    assert (result.verdict, status) == (verdict, "skipped" if verdict == "pass" else "unreadable")
    notes = sql("SELECT notes FROM runs")[0]["notes"]
    assert any("FRACTAL_NZ" in note and "parameters.weight" in note for note in notes) == (verdict == "pass")


@pytest.mark.parametrize(
    ("task", "records", "words"),
    [
        ("nan_check", {OP: {"is_nan": 0}, "Torch.abs.0.forward": {"is_nan": 1}}, "flags is Torch.abs.0.forward"),
        ("nan_check", {OP: {"is_nan": 0}}, "It flags no op"),
        ("structure", {}, "no values or statistics"),
        ("overflow_check", {}, "found none"),
    ],
)
def test_a_task_that_records_nothing_to_compare_is_named(pair, compare, task, records, words):
    rewrite(pair[0], lambda document: document.update(task=task, data=records))
    result = compare(*pair)
    assert result.verdict == "incomplete"
    assert any(all(each in problem for each in (task, words, '"statistics"')) for problem in result.problems)
