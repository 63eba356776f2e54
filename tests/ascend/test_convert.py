import json
import os

import numpy as np
import pytest

from tensordrift.formats import discovery, safetensors
from tensordrift.pipeline.convert import command as conversion
from tensordrift.pipeline.convert.request import ConvertRequest
from tests.ascend.graphs import TIME, Dumped, laid, overflow_record, pack, write_op
from tests.ascend.networks import IMAGE, compiled, framework
from tests.dumps import BF16, forward, normal, write_msprobe, write_npy, write_safetensors
from tests.pipeline import troubles
from tests.servers import command
from tests.workbooks import read_csv

MATRIX = normal(20, 10)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "输出 folder"


@pytest.fixture
def convert(cli, in_process, out):
    return lambda source, *flags: cli("convert", source, "--out", out, "--json", *in_process, *flags)


@pytest.fixture
def dump(tmp_path):
    write_op(tmp_path / "dump", "a", [laid(IMAGE)], [laid(MATRIX, "FRACTAL_NZ", BF16)])
    write_op(tmp_path / "dump", "b", [laid(IMAGE, order="NHWC")], task=2)
    return tmp_path / "dump"


def listed(path):
    return {row["name"]: row for row in read_csv(path)}


@pytest.mark.parametrize(
    ("layout", "a", "b"),
    [(None, "NCHW", "NHWC"), ("nchw", "NCHW", "NCHW"), ("HWCN", "HWCN", "HWCN"), ("stored", "NC1HWC0", "NC1HWC0")],
)
def test_layouts(layout, a, b, dump, convert, out):
    assert convert(dump, *(["--layout", layout] if layout else [])).json["counts"] == {"converted": 3}
    manifest = listed(out / "manifest.csv")
    for name, expected in (("a:output:0", a), ("b:output:0", b)):
        assert manifest[name]["layout"] == expected
        np.testing.assert_array_equal(
            np.load(out / manifest[name]["file"]), pack(IMAGE.astype("f2"), expected), strict=True
        )
    if layout != "stored":
        np.testing.assert_array_equal(np.load(out / "a.input.0.npy"), MATRIX.astype(BF16).astype("f4"), strict=True)


def test_bin_and_safetensors_keep_bfloat16(dump, convert, out):
    convert(dump, "--to", "bin")
    assert (out / "a.input.0.bin").read_bytes() == MATRIX.astype(BF16).tobytes()
    assert listed(out / "manifest.csv")["a:input:0"]["dtype"] == "bfloat16"
    convert(dump, "--to", "safetensors")
    [entry] = safetensors.entries(str(out / "a.input.0.safetensors"))
    np.testing.assert_array_equal(entry.view.read_all(), MATRIX.astype(BF16), strict=True)
    [loaded] = pytest.importorskip("safetensors.numpy").load_file(out / "a.output.0.safetensors").values()
    np.testing.assert_array_equal(loaded, IMAGE.astype("f2"), strict=True)


def test_a_rerun_redoes_only_what_changed(dump, convert, out):
    convert(dump)
    assert convert(dump).json["counts"] == {"unchanged": 3}
    (out / "a.input.0.npy").write_bytes(b"spoilt")
    os.utime(write_op(dump, "b", [laid(-IMAGE, order="NHWC")], task=2), (0, 0))
    assert convert(dump).json["counts"] == {"converted": 2, "unchanged": 1}
    np.testing.assert_array_equal(np.load(out / "b.output.0.npy"), pack(-IMAGE.astype("f2"), "NHWC"))
    assert convert(dump, "--layout", "NCHW").json["counts"] == {"converted": 1, "unchanged": 2}


def test_failures_are_listed_and_the_rest_is_converted(dump, convert, out):
    cut = write_op(dump, "cut", [IMAGE], task=3)
    cut.write_bytes(cut.read_bytes()[:-50])
    odd = write_op(dump, "odd", [Dumped(IMAGE, "FRACTAL_Z_C04"), laid(IMAGE)], task=4)
    (out / "b.output.0.npy").mkdir(parents=True)
    found = convert(dump, "--layout", "NCHW")
    assert (found.code, found.json["counts"]) == (3, {"converted": 3, "failed": 3})
    reasons = {name: row["reason"] for name, row in listed(out / "failed.csv").items()}
    assert f"{cut}: the file is cut short" in reasons["cut:output:0"]
    assert "no conversion from FRACTAL_Z_C04" in reasons["odd:output:0"]
    assert "cannot be written" in reasons["b:output:0"]
    cut.unlink(), odd.unlink(), (out / "b.output.0.npy").rmdir()
    assert convert(dump).code == 0
    assert not (out / "failed.csv").exists()


def test_a_big_tensor_is_written_by_several_batches_and_arrives_whole_or_not_at_all(tmp_path, cli, out):
    big, config = normal(5, 1 << 19), tmp_path / "small.yaml"
    source = write_msprobe(tmp_path / "dump", {"Torch.abs.0.forward": forward([big], big)}, mindspore=True)
    cut = source / "dump_tensor_data/Torch.abs.0.forward.input.0.npy"
    cut.write_bytes(cut.read_bytes()[:-4])
    config.write_text(json.dumps({"resources": {"workers": 0, "memory_mb": 3}}))
    assert cli("convert", source, "--out", out, "--direct", "--config", config).code == 3
    assert [path.name for path in out.rglob("*") if path.stat().st_size > 9999] == ["Torch.abs.0.forward.output.0.npy"]
    np.testing.assert_array_equal(np.load(out / "Torch.abs.0.forward.output.0.npy"), big)


def test_what_is_converted_compares_as_its_source_does(tmp_path, convert, out, compare):
    source = write_npy(
        tmp_path / "t", {"step0/rank0/a/b": IMAGE, "step0/rank1/a/b": -IMAGE, "step1/rank0/s": np.float32(2)}
    )
    assert convert(source).code == 0
    assert compare(out, source).counts == {"identical": 3}


def test_names_stay_inside_the_folder_and_apart(tmp_path, convert, out):
    names = ["../up", "/root", "a:b", "a.b", "A.B", "x" * 300, "=1+1", ".tensordrift/journal"]
    source = write_safetensors(tmp_path / "w.safetensors", {name: IMAGE + at for at, name in enumerate(names)})
    assert convert(source).code == 0
    files = sorted(out.rglob("*.npy"), key=lambda path: np.load(path).sum())
    assert [round(float((np.load(path) - IMAGE).mean())) for path in files] == list(range(len(names)))
    assert "'=1+1" in listed(out / "manifest.csv")


def test_overflow_records_become_json(dump, convert, out):
    write_op(dump, "Node_OpDebug", [overflow_record(2)], kind="Opdebug", task=9)
    convert(dump)
    record = json.loads((out / f"Opdebug.Node_OpDebug.9.5.{TIME + 9}.output.0.json").read_text())
    assert record["acc_list"]["data"]["task_id"] == 2


def test_inputs_are_never_written_to(tmp_path, dump, cli, in_process):
    assert "inside the dump" in cli("convert", dump, "--out", dump / "out", *in_process).err
    source = write_npy(tmp_path / "top/in", {"in/a": IMAGE, "a": -IMAGE})
    assert cli("convert", source, "--out", source.parent, *in_process).code == 3
    np.testing.assert_array_equal(np.load(source / "a.npy"), -IMAGE)


def test_nothing_to_convert_is_no_success(tmp_path, convert, dump):
    assert (
        convert(write_msprobe(tmp_path / "s", {"Torch.abs.0.forward": forward([], IMAGE)}, mode="statistics")).code == 3
    )
    assert "NCHW" in convert(dump, "--layout", "NHCW").err
    (tmp_path / "empty").mkdir()
    assert "The source" in convert(tmp_path / "empty").err


def test_a_comparison_saves_both_sides(tmp_path, compare, out):
    model = compiled(tmp_path / "t")
    assert compare(model.folder, framework(tmp_path / "g"), fusion_rules=model.rules(), save_converted=out)
    np.testing.assert_array_equal(np.load(out / "target/trans.output.0.npy"), IMAGE.astype("f2"))
    np.testing.assert_array_equal(np.load(out / "golden/image.output.0.npy"), IMAGE)


@pytest.mark.xdist_group("prefect")
def test_the_flows_have_a_task_a_stage(tmp_path, server, sql, out):
    model, golden = compiled(tmp_path / "t"), framework(tmp_path / "g")
    done = command("compare", model.folder, golden, "--fusion-rules", model.rules(), "--kl", "--save-converted", out)
    assert done.returncode == 0, done.stderr
    [run] = sql("SELECT flow_run_id FROM runs")
    names = {task["name"] for task in server.ended_tasks(run["flow_run_id"])}
    assert names >= {"parse rules", "save converted", "convert and compare 1"}
    assert (out / "golden/image.output.0.npy").exists()
    done = command("convert", golden, "--out", tmp_path / "again", "--json")
    assert (done.returncode, json.loads(done.stdout)["counts"]) == (0, {"converted": 6}), done.stderr
    [flow_run] = server.post("/flow_runs/filter", flows={"name": {"any_": ["tensordrift-convert"]}})
    tasks = {task["name"]: task for task in server.ended_tasks(flow_run["id"], "write manifest")}
    assert tasks.keys() == {"discover", "plan conversion", "split", "convert 1", "write manifest"}
    assert [given["id"] for given in tasks["write manifest"]["task_inputs"]["written"]] == [tasks["convert 1"]["id"]]


@pytest.mark.parametrize(
    ("script", "counts"), [("error fine", {"converted": 2}), ("kill", {"converted": 1, "failed": 1})]
)
def test_an_io_error_is_retried_and_a_file_that_kills_its_worker_is_listed(script, counts, tmp_path, monkeypatch, out):
    monkeypatch.setattr(discovery, "FINDERS", [troubles.find])
    (source := tmp_path / "dump").mkdir()
    (source / "a").write_text(script)
    (source / "b").write_text("fine")
    resources = {"workers": int(script == "kill"), "retry_delays_seconds": [] if script == "kill" else [0]}
    assert conversion.convert(ConvertRequest.checked(source, out, config={"resources": resources})).counts == counts
    assert len(list(out.rglob("*.npy"))) == counts["converted"]


def test_a_checkpoint(cases, convert, out):
    metadata = min(path for path in cases.rglob(".metadata") if "bad" not in str(path))
    assert convert(metadata.parent).code == 0
    assert len(list(out.rglob("*.npy"))) == len(listed(out / "manifest.csv")) > 0
