import base64
import io
import json
import pickle
import random
import shutil

import numpy as np
import pytest

from tensordrift.errors import InputError
from tensordrift.formats.discovery import discover
from tensordrift.settings import load_settings
from tensordrift.vocabulary import Side
from tests.dumps import SAMPLES, normal, rows_of, write_npy

REAL = SAMPLES / "polygraphy"
GOLDEN, BOTH = REAL / "golden.json", REAL / "faulty_then_golden.json"
with np.load(REAL / "golden_step0.npz") as arrays:
    STEP0 = dict(arrays)


def saved(array, save=np.save):
    save(content := io.BytesIO(), array)
    return content.getvalue()


def as_base64(array, save=np.save):
    return {"array": base64.b64encode(saved(array, save)).decode(), "polygraphy_class": "ndarray"}


def write_results(path, *runners, encode=as_base64):
    """Each runner has one iteration."""
    listed = [
        [f"runner{number}", [{"outputs": {name: {"values": encode(array)} for name, array in outputs.items()}}]]
        for number, outputs in enumerate(runners)
    ]
    path.write_text(json.dumps({"lst": listed, "polygraphy_class": "RunResults"}))
    return path


@pytest.mark.parametrize("name", ["healthy.json", "iterations", "golden_0_48.json"])
def test_a_healthy_run_passes_and_its_iterations_are_steps(compare, name):
    result = compare(REAL / name, GOLDEN)
    assert result.verdict == "pass"
    rows = result.tensors
    assert list(zip(rows.step, rows.name, strict=True)) == [(s, f"layer{n}") for s in (0, 1) for n in range(1, 12)]


@pytest.mark.parametrize("golden", [GOLDEN, BOTH])
def test_the_first_runner_is_the_target_and_the_last_the_golden(compare, golden):
    result = compare(BOTH, golden)
    assert (result.verdict, result.first_fault.step, result.first_fault.op) == ("fail", 0, "layer10")
    assert set(result.faults.op) == {"layer10"}
    assert set(zip(result.tensors.dtype, result.tensors.golden_dtype, strict=True)) == {("float16", "float32")}


def test_a_setting_chooses_the_runner_and_a_note_tells(compare, cli, in_process):
    assert compare(BOTH, GOLDEN, {"polygraphy": {"target_runner": 1}}).counts == {"identical": 22}
    assert "The golden is runner 1 of" in cli("compare", GOLDEN, BOTH, *in_process).out
    with pytest.raises(InputError, match=r"target_runner is 2, but .* only these runners: 0: onnxrt"):
        compare(BOTH, GOLDEN, {"polygraphy": {"target_runner": 2}})


def test_results_compare_with_a_folder_of_npy(tmp_path, compare):
    folder = write_npy(tmp_path / "npy", STEP0)
    assert compare(GOLDEN, folder, steps=0).counts == {"identical": 11}
    assert compare(folder, REAL / "iterations/0000000000.json").verdict == "pass"
    assert compare(BOTH, folder, steps=0).first_fault.op == "layer10"
    assert "of step 1" in compare(GOLDEN, folder).problems[0]


def test_a_name_never_pairs_with_one_that_contains_it(tmp_path, compare):
    target = write_results(tmp_path / "t.json", {"layer1": STEP0["layer1"]})
    golden = write_results(tmp_path / "g.json", {"layer10": STEP0["layer1"]})
    result = compare(target, golden)
    assert (result.verdict, result.counts) == ("incomplete", {"only_target": 1, "only_golden": 1})


def test_one_iteration_of_a_folder_meets_its_own_step(compare):
    result = compare(REAL / "iterations/0000000001.json", GOLDEN)
    assert (result.verdict, set(result.tensors.golden_step)) == ("pass", {1})


def test_torch_tensors_and_input_data(tmp_path, compare):
    [row] = rows_of(compare(REAL / "bfloat16.json", write_npy(tmp_path / "a", {"layer1": STEP0["layer1"]}))).values()
    assert (row.dtype, row.status) == ("bfloat16", "ok")
    assert 0 < row.rel_l2 < 2**-8
    feeds = {f"step{step}/x": np.random.default_rng(step + 1).standard_normal((6, 16), "f4") for step in (0, 1)}
    assert compare(REAL / "inputs.json", write_npy(tmp_path / "b", feeds)).counts == {"identical": 2}


def tagged(kind, **fields):
    return {**fields, f"__polygraphy_encoded_{kind}": "polygraphy_serialized_json_type"}


OLD = {
    "latin-1": lambda array: tagged("ndarray", array=saved(array).decode("latin-1")),
    "npz in latin-1": lambda array: tagged("ndarray", array=saved(array, np.savez).decode("latin-1")),
    "npz in base64": lambda array: as_base64(array, np.savez),
    "formatted": lambda array: tagged("FormattedArray", array=as_base64(array), shape=[1, *array.shape]),
}


@pytest.mark.parametrize("form", OLD)
def test_older_forms(tmp_path, compare, form):
    # Quotes and backslashes, over several of the blocks in which a file is skimmed.
    arrays = {"array": normal(200, 200), 'a "quoted" name': np.frombuffer(b'\\\\"\\' * 20_000, np.uint8)}
    target = write_results(tmp_path / "old.json", arrays, encode=OLD[form])
    assert compare(target, write_npy(tmp_path / "npy", arrays)).counts == {"identical": 2}


def test_a_vectorised_buffer_is_not_taken_for_its_array(tmp_path, compare):
    def encode(array):
        return {"array": as_base64(array.reshape(1, 1, 2, 8)), "shape": array.shape}

    target = write_results(tmp_path / "t.json", {"y": normal(1, 4, 2, 2)}, encode=encode)
    assert "vectorised" in compare(target, target).problems[0]


RESAVED = {
    "bom and crlf": lambda text: b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode(),
    "compact": lambda text: json.dumps(json.loads(text), separators=(",", ":")).encode(),
    "escaped slashes": lambda text: text.replace("/", "\\/").encode(),
    "sorted keys": lambda text: json.dumps(json.loads(text), sort_keys=True).encode(),
}


@pytest.mark.parametrize("how", RESAVED)
def test_a_file_saved_again_under_any_name(tmp_path, compare, how):
    (target := tmp_path / "目标 debug dump.json").write_bytes(RESAVED[how](GOLDEN.read_text()))
    assert compare(target, GOLDEN).counts == {"identical": 22}


def test_any_box_of_base64_is_read_by_itself(tmp_path):
    arrays = {f"padded{size}": np.arange(size, dtype=np.uint8) for size in (9, 10, 11)}
    [part] = discover(str(write_results(tmp_path / "t.json", arrays)), Side.TARGET, load_settings()).parts
    for op in pickle.loads(pickle.dumps(part)).read().ops:
        array, view = arrays[op.name], op.tensors[0].view
        for start in range(len(array)):
            for stop in range(start, len(array) + 1):
                assert view.read((slice(start, stop),)).tolist() == array[start:stop].tolist()


def test_a_file_cut_anywhere_is_unreadable(tmp_path, compare):
    whole = GOLDEN.read_bytes()
    for size in (0, 1, 9, 40, 400, len(whole) // 2, len(whole) - 1):
        (target := tmp_path / "cut.json").write_bytes(whole[:size])
        result = compare(target, GOLDEN)
        assert (result.verdict, result.counts["unreadable"]) == ("incomplete", 1)
        assert "cut.json: the JSON is cut short" in result.problems[0]


def test_a_cut_iteration_leaves_the_others(tmp_path, compare):
    target = shutil.copytree(REAL / "iterations", tmp_path / "target")
    (target / "0000000000.json").write_bytes(b"")
    result = compare(target, GOLDEN)
    assert (result.verdict, result.counts["unreadable"], result.counts["ok"]) == ("incomplete", 1, 11)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda text: text[:-8], "cut short"),
        (lambda text: text[:-1], "cut short"),
        (lambda text: f"{text[:-30]}!{text[-29:]}", "not base64"),
        (lambda _: base64.b64encode(saved(np.array([{}]))).decode(), "not numbers"),
        (lambda _: None, "not an array"),
    ],
)
def test_a_damaged_array_is_one_row(tmp_path, compare, spoil, cause):
    def encode(array):
        return {"array": spoil(as_base64(array)["array"])} if array.ndim == 2 else as_base64(array)

    arrays = {"bad": normal(20, 20), "good": normal(5)}
    rows = rows_of(
        compare(write_results(tmp_path / "t.json", arrays, encode=encode), write_npy(tmp_path / "g", arrays))
    )
    assert (rows["bad"].status, rows["good"].status) == ("unreadable", "identical")
    assert cause in rows["bad"].reason


@pytest.mark.parametrize("document", ['{"lst": []}', '{"lst": [["trt", []]]}', '{"lst": [["trt", [3]]]}', '{"lst": 1}'])
def test_a_file_without_results_never_passes(tmp_path, compare, document):
    (target := tmp_path / "t.json").write_text(document)
    assert compare(target, target).verdict == "incomplete"


def test_damage_gives_a_clear_error_or_values(tmp_path):
    latin = write_results(tmp_path / "old.json", {"y": normal(3)}, encode=OLD["npz in latin-1"])
    chance, settings, outcomes = random.Random(0), load_settings(), set()
    for source in [REAL / "bfloat16.json", REAL / "inputs.json", latin] * 200:
        content = bytearray(source.read_bytes())
        at = chance.randrange(len(content))
        content[at : at + chance.choice((0, 1, 1, 4))] = chance.choice(
            [b"A", b"/", b'"', b"\\", b"\xff", b"}", b"9999"]
        )
        (target := tmp_path / "t.json").write_bytes(content)
        try:
            for part in discover(str(target), Side.TARGET, settings).parts:
                outcomes |= {t.view.read_all() is not None for op in part.read().ops for t in op.tensors if t.view}
        except InputError:
            outcomes.add(False)
    assert outcomes == {True, False}


def test_results_convert(tmp_path, cli, in_process, compare):
    assert cli("convert", GOLDEN, "--out", tmp_path / "out", *in_process).code == 0
    assert np.array_equal(np.load(tmp_path / "out/step0/layer10.npy"), STEP0["layer10"])
    assert compare(tmp_path / "out", GOLDEN).counts == {"identical": 22}
