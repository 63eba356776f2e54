"""Dumps in S3 give the rows that they give on a disk, and what cannot be read there never passes."""

import json
import shutil

import numpy as np
import pytest

import tensordrift
from tensordrift.errors import InputError
from tensordrift.store import listings
from tests.ascend.networks import compiled, framework
from tests.conftest import IN_PROCESS
from tests.dumps import SAMPLES, normal, rows_of, unpack_sample, write_npy, write_safetensors
from tests.servers import command

ARRAYS = {f"x{number}": normal(16, seed=number) for number in range(12)}


def sample(name, target, golden):
    def make(folder):
        root = unpack_sample(name, folder) if (SAMPLES / name / "dumps.tar.xz").exists() else SAMPLES / name
        return root / target, root / golden

    return make


def ascend(folder):
    compiled(folder / "dump", gain=1.05)
    framework(folder / "golden")
    return folder / "dump", folder / "golden"


def loose(folder):
    torch = pytest.importorskip("torch")
    for side, gain in (("t", 1.5), ("g", 1)):
        write_npy(folder / side, {"plain": normal(4) * gain, "columns": np.asfortranarray(normal(9, 9))})
        np.savez_compressed(folder / side / "packed.npz", a=normal(40_000))
        np.save(folder / side / "pickled.npy", {"a": normal(400)})
        np.savetxt(folder / side / "numbers.txt", normal(20))
        torch.save(torch.arange(40_000.0), folder / side / "old.pt", _use_new_zipfile_serialization=False)
    return folder / "t", folder / "g"


DUMPS = {
    "capture": sample("capture-v1", "faulty", "golden"),
    "msprobe": sample("msprobe", "v1_2_1_modules/target", "v1_2_1_modules/golden"),
    "sharded": sample("megatron", "gated_2_faulty", "gated_1"),
    "polygraphy": sample("polygraphy", "faulty_then_golden.json", "golden.json"),
    "sglang": sample("sglang", "passes/faulty", "passes/golden"),
    "atb": sample("atb", "tensor/target", "tensor/golden"),
    "debugger": sample("debugger", "t5", "t5"),
    "onnx": sample("onnx", "external", "raw"),
    "ascend": ascend,
    "loose": loose,
}
CHECKPOINTS = {
    "dcp": sample("checkpoints", "dcp_4rank_uneven/target", "dcp_4rank_uneven/golden.pt"),
    "paddle": sample("checkpoints", "paddle_flattened/target", "paddle_flattened/golden.pdparams"),
    "gguf": sample("gguf", "split/mixtral-00001-of-00003.gguf", "mixtral"),
}


def uploaded(s3, path):
    """With the files beside it, if it is one part of several."""
    return (
        f"{s3.upload(path.parent, '夜 1')}/{path.name}" if "-of-" in path.name else s3.upload(path, f"夜 1/{path.name}")
    )


@pytest.mark.parametrize("name", [*DUMPS, *CHECKPOINTS])
def test_every_format_reads_alike_from_a_disk_a_bucket_and_an_archive(name, s3, tmp_path):
    target, golden = (DUMPS | CHECKPOINTS)[name](tmp_path)
    run = tensordrift.compare if name in DUMPS else tensordrift.checkpoint
    options = {"config": IN_PROCESS} | ({"shards": "megatron"} if name == "sharded" else {})
    archive = shutil.make_archive(tmp_path / "packed", "zip", target.parent, None if target.is_file() else target.name)
    local, *others = (
        run(each, golden, **options) for each in (target, uploaded(s3, target), f"{archive}/{target.name}")
    )
    assert local.tensors["rel_l2"].notna().any()
    own = ["run_id", "reason"]  # a reason may name a file
    for other in others:
        assert (other.verdict, other.first_fault) == (local.verdict, local.first_fault)
        assert other.tensors.drop(columns=own).equals(local.tensors.drop(columns=own))
    assert all(request.range for request in s3.requests if request.method == "GET")


@pytest.fixture
def sides(s3, tmp_path):
    golden = write_npy(tmp_path / "golden", ARRAYS)
    return s3.upload(golden, "target"), golden


def test_each_small_file_costs_one_request_and_many_are_under_way(s3, sides, compare):
    s3.delay = 0.1
    assert compare(*sides)
    assert sorted(each.key for each in s3.requests if each.method == "GET") == s3.keys()
    assert s3.most_at_once > len(ARRAYS) / 2


def test_only_the_ranges_that_are_needed_are_read_of_a_big_file(s3, tmp_path, compare):
    arrays = {"big": normal(3, 700_001), "small": normal(9)}
    write_safetensors(tmp_path / "g.safetensors", arrays)
    arrays["big"][-1, -1] += 1e4
    write_safetensors(tmp_path / "t.safetensors", arrays)
    sides = s3.upload(tmp_path / "t.safetensors", "t.safetensors"), tmp_path / "g.safetensors"
    tensordrift.checkpoint(*sides, keys_only=True, config=IN_PROCESS)
    assert {each.range for each in s3.requests} == {None, "bytes=0-65535"}
    rows = rows_of(compare(*sides))
    assert (rows["big"].n_diff, rows["small"].status) == (1, "identical")


def test_errors_and_throttling_are_outlasted(s3, sides, compare):
    s3.fail(503, method="LIST", times=2)
    s3.fail(500, key="x3", times=4)  # more than the client tries by itself
    assert compare(*sides, {"resources": {"workers": 0, "retry_delays_seconds": [0]}})


@pytest.mark.parametrize(("status", "cause"), [(503, "SlowDown"), (403, "no permission")])
def test_what_stays_unreadable_is_no_pass(s3, sides, compare, status, cause):
    s3.fail(status, key="x3")
    result = compare(*sides)
    assert result.verdict == "incomplete"
    assert any(cause in reason and "target/x3.npy" in reason for reason in result.tensors["reason"].dropna())
    s3.fail(status, method="LIST")
    with pytest.raises(InputError, match=rf"target {sides[0]} cannot be read: .*{status}"):
        compare(*sides)


@pytest.mark.parametrize("cause", ["replaced during the run", "missing"])
def test_an_object_that_changes_after_the_listing_is_no_pass(s3, sides, compare, cause):
    other = s3.get("target/x4.npy")
    change = s3.delete if cause == "missing" else lambda key: s3.put(key, other)
    s3.before = lambda request: request.key.endswith("x3.npy") and change(request.key)
    result = compare(*sides)
    assert (result.verdict, result.counts) == ("incomplete", {"identical": len(ARRAYS) - 1, "unreadable": 1})
    assert cause in rows_of(result)["x3"].reason


def test_a_rerun_resumes_unless_an_etag_has_changed(s3, sides, compare, monkeypatch):
    def interrupted():
        with monkeypatch.context() as patch:
            patch.setattr("tensordrift.pipeline.compare.publish", lambda *_: 1 / 0)
            with pytest.raises(ZeroDivisionError):
                compare(*sides)

    interrupted()
    assert "taken from a run that was interrupted" in compare(*sides).notes[0]
    interrupted()
    before, stored = listings.listing(sides[0]), s3.backend.get_object(s3.name, "target/x3.npy")
    s3.put("target/x3.npy", s3.get("target/x4.npy"))
    s3.backend.get_object(s3.name, "target/x3.npy").last_modified = stored.last_modified
    assert compare(*sides).first_fault.tensor == "x3"
    assert listings.fingerprint(listings.listing(sides[0])) != listings.fingerprint(before)


def test_the_other_commands_read_a_bucket_and_an_archive_in_it(s3, tmp_path, cli, in_process, sql):
    local = SAMPLES / "msprobe/v1_2_1_modules"
    archive = shutil.make_archive(tmp_path / "dump", "tar", local, "target")
    target, golden = s3.upload(archive, "dump.tar"), s3.upload(local / "golden", "golden")
    expected = cli("compare", local / "target", local / "golden", *in_process).code
    assert cli("msprobe", "compare", "-tp", target, "-gp", golden, "-o", tmp_path / "csv", *in_process).code == expected
    assert len(next((tmp_path / "csv").glob("*.csv")).read_text().splitlines()) > 10
    [row] = sql("SELECT name FROM tensors WHERE rel_l2 > 0 ORDER BY name LIMIT 1")
    assert cli("inspect", row["name"], "--save", tmp_path / "pair").code == 0
    assert np.load(tmp_path / "pair/target.npy").any()
    assert cli("check", golden, *in_process).code == cli("check", local / "golden", *in_process).code
    for word in ("converted", "unchanged"):
        assert cli("convert", target, "--out", tmp_path / "npy", *in_process).code == 0
        assert word in (tmp_path / "npy/manifest.csv").read_text()


def test_worker_processes_read_a_bucket_and_an_archive(s3, sides, tmp_path):
    archive = shutil.make_archive(tmp_path / "golden", "gztar", sides[1])
    done = command("compare", sides[0], archive, "--json", "--direct")
    assert json.loads(done.stdout)["counts"] == {"identical": len(ARRAYS)}, done.stderr


def test_a_failure_while_pairing_by_values_is_not_taken_for_zeros(s3, tmp_path, compare):
    arrays = normal(200, 200), normal(200, 200, seed=1)
    target, golden = (
        write_safetensors(tmp_path / f"{names}.safetensors", dict(zip(names, arrays, strict=True)))
        for names in ("ab", "xy")
    )
    target = s3.upload(target, "t.safetensors")
    s3.before = lambda request: request.range == "bytes=0-65535" and s3.fail(503, method="GET", times=3)
    with pytest.raises(InputError, match="SlowDown"):
        compare(target, golden, mapping="auto")


def test_a_missing_key_is_named(s3, sides, compare):
    with pytest.raises(InputError, match=f"The golden {s3.url}/targ does not exist"):
        compare(sides[0], f"{s3.url}/targ")


@pytest.mark.parametrize(
    "line",
    [
        *(f"compare golden golden --{flag} URL" for flag in ("store", "noise-run")),
        *(f"{name} URL golden" for name in ("compare", "checkpoint")),
        "check URL",
        "convert URL --out out",
        "report --out URL/a.html",
        *(f"compare golden golden --{flag} S3" for flag in ("mapping", "shards", "config", "plugin", "fusion-rules")),
        "compare golden golden --save-converted S3",
        "checkpoint golden golden --aoa S3",
        "convert golden --out S3",
        "inspect x0 --save S3",
        "inspect x0 --reproduce S3",
        "capture-onnx S3 --inputs a.npz --out out",
        "capture-onnx a.onnx --inputs a.npz --out S3",
        "msprobe compare -tp golden -gp golden -o S3",
        "msprobe compare -i S3 -o out",
        "msprobe merge_result -i golden -o out -config S3",
        "msaccucmp compare -m golden -g golden -out S3",
        "msaccucmp convert -d S3 -out out",
    ],
)
def test_a_url_that_cannot_be_served_is_refused(line, tmp_path, monkeypatch, cli):
    monkeypatch.chdir(write_npy(tmp_path / "golden", ARRAYS).parent)
    output = cli(*line.replace("URL", "gs://bucket/x").replace("S3", "s3://bucket/x").split())
    assert (output.code, "Cannot use" in output.err, "://bucket/x" in output.err) == (2, True, True), output.err
    assert not list(tmp_path.glob("*:"))


def test_a_capture_is_not_written_to_a_url(tmp_path, monkeypatch):
    torch = pytest.importorskip("torch")
    monkeypatch.chdir(tmp_path)
    for begin in (tensordrift.record, lambda url: tensordrift.capture(torch.nn.ReLU(), url)):
        with pytest.raises(ValueError, match="is a URL"), begin("s3://bucket/x"):
            pass
    assert not list(tmp_path.iterdir())


def test_a_baseline_in_an_archive_in_s3_is_held_to_its_content(s3, sides, tmp_path, cli, sql):
    def dump(key, folder):
        s3.upload(shutil.make_archive(tmp_path / "dump", "zip", folder), f"nights/{key}")

    job = {"name": "job", "target": f"{s3.url}/nights/*", "golden": sides[0], "settings": IN_PROCESS}
    (suite := tmp_path / "suite.yaml").write_text(json.dumps({"jobs": [job]}))
    dump("1.zip", sides[1])
    assert cli("nightly", suite, "--direct").code == 0
    assert cli("baseline", "accept", sql("FROM runs")[0]["run_id"], "--why", "a new kernel").code == 0
    dump("1.zip", write_npy(tmp_path / "other", ARRAYS | {"x3": ARRAYS["x4"]}))
    dump("2.zip", sides[1])
    output = cli("nightly", suite, "--direct")
    assert output.code != 0
    assert "has changed in" in output.out + output.err
