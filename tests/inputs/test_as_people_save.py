"""Files as people edit them, and paths as they name them."""

import json
import os
import sys

import pytest

from tensordrift import InputError
from tensordrift.files import read_json
from tensordrift.pairing.mapping.loading import load_mapping
from tests.dumps import forward, normal, write_msprobe, write_safetensors

OP, A = "Functional.linear.0.forward", normal(4, 8)
NOT_UTF8 = os.fsdecode("张量".encode("gbk"))


def write_sides(folder, mode="tensor"):
    for side, output in (("target", A * 2), ("golden", A)):
        ops = {f"Functional.linear.{n}.forward": forward([A], A if n else output) for n in range(12)}
        write_msprobe(folder / side, ops, mode=mode)
        write_safetensors(folder / f"{side}.safetensors", {"w": output})
    return folder / "target", folder / "golden"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"a": [1, 2],\n}', "comma before a closing bracket"),
        ('{"a": 1 // why\n}', "line 1: .* a comment"),
        ("{'a': 1}", "quotation mark '"),
        ('{"a": True}', "damaged at 'True}'"),
        ('{"a": 1} x', "damaged at 'x'"),
        ('{"a": [1, 2\0\0\0\0', "cut short"),
    ],
)
def test_a_mistake_in_json_is_named(tmp_path, text, message):
    (tmp_path / "x.json").write_text(text)
    with pytest.raises(InputError, match=message):
        read_json(tmp_path / "x.json")


def test_json_cut_anywhere_is_cut_short(tmp_path):
    text = json.dumps({"张": [float("-inf"), -1.5e-10, None, True, {}], "b\n": "c"}, indent=1)
    for length in range(len(text)):
        (tmp_path / "x.json").write_text(text[:length])
        with pytest.raises(InputError, match="cut short"):
            read_json(tmp_path / "x.json")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("rename:\n- target: {n}.attn\n  golden: a", "line 2: .* in quotes"),
        ("rename:\n- {target: first, golden: 0}", "golden: .* in quotes"),
        ("rename：\n  - target: a", "Replace the fullwidth colon"),
        ("ignore:\xa0a", "line 1: replace the no-break space"),
        ("Cell:\n\xa0\xa0a: b", "line 2: replace the no-break space"),
        ("```yaml\nignore: a\n```", "Remove the ``` lines"),
        ("1.10: block", "float 1.1. Put it in quotes"),
        ('padding: {mask: "C:\\masks\\a.npy"}', "single quotes"),
        ("ignore: a\n---\nignore: b", "line 2: .* Remove the ---"),
        (f"{OP}.output.0: '{{n}}.output.0'", "does not capture"),
    ],
)
def test_a_mistake_in_a_mapping_is_named(tmp_path, text, message):
    (tmp_path / "x.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        load_mapping([str(tmp_path / "x.yaml")])


@pytest.mark.parametrize(
    ("mode", "harm", "code"),
    [
        ("tensor", lambda leaf: leaf.pop("dtype"), 3),
        ("statistics", lambda leaf: leaf.pop("shape"), 3),
        ("statistics", lambda leaf: leaf.update(Norm=None), 1),
        ("statistics", lambda leaf: leaf.update(Norm=float("inf")), 1),
    ],
)
def test_a_gap_in_the_record_of_a_faulty_tensor_is_no_pass(tmp_path, cli, in_process, mode, harm, code):
    target, golden = write_sides(tmp_path, mode)
    document = json.loads((golden / "dump.json").read_text())
    harm(document["data"][OP]["output"][0])
    (golden / "dump.json").write_text(json.dumps(document))
    assert cli("compare", target, golden, *in_process).code == code


@pytest.mark.parametrize("name", ["a 张量 'b' \"%s\" [1]*?{c,d} e=f", NOT_UTF8], ids=["signs", "not UTF-8"])
def test_any_name_of_a_folder(tmp_path, cli, in_process, monkeypatch, name):
    folder = tmp_path / name
    sides = write_sides(folder)
    sys.stdout.reconfigure(errors="backslashreplace")  # as the entry point does
    if name != NOT_UTF8:
        monkeypatch.setenv("TENSORDRIFT_STORE", str(folder / "store"))
    assert cli("checkpoint", *(f"{side}.safetensors" for side in sides), *in_process).code == 1
    assert cli("compare", *sides, *in_process, "--json").json["first_fault"]["op"] == OP
    assert cli("judge", "--json").json["first_fault"]["op"] == OP
    assert len(cli("runs", "--json").json) == 3
    assert cli("export", "--out", folder / "run.duckdb").code == 0
    assert cli("report", "--format", "junit", "--out", folder / "run.xml").code == 0
    assert cli("convert", sides[0], "--out", folder / "converted", *in_process).code == 0


@pytest.mark.parametrize("name", [NOT_UTF8, "a\\b[1]"], ids=["not UTF-8", "backslash"])
def test_a_store_that_could_not_be_read_again_is_not_written(tmp_path, cli, in_process, name):
    output = cli("compare", *write_sides(tmp_path), *in_process, "--store", tmp_path / name)
    assert (output.code, "Choose another with --store" in output.err) == (2, True)
    assert not list((tmp_path / name).glob("runs/*"))


def test_brackets_in_the_name_of_a_raw_file(tmp_path, compare):
    A.tofile(tmp_path / "x[0].bin")
    declared = {"raw_files": [{"match": "x[0].bin", "dtype": "float32"}]}
    assert compare(tmp_path / "x[0].bin", tmp_path / "x[0].bin", declared)
