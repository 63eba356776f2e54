import shutil
from pathlib import Path

import pytest

from tensordrift.errors import InputError
from tensordrift.store import documents, folders, index, missed
from tests.dumps import normal, write_npy
from tests.nightly.sites import FIRST, Site
from tests.store.nights import write_night

RELEASE = Path(__file__).parents[1] / "samples/store-v1"


@pytest.fixture
def url(s3, tmp_path, monkeypatch):
    (here := tmp_path / "here").mkdir()
    monkeypatch.chdir(here)
    monkeypatch.setenv("TENSORDRIFT_STORE", url := f"{s3.url}/team/库 [1]")
    yield url
    assert list(here.iterdir()) == []


@pytest.fixture
def another_machine(url):
    def move():
        shutil.rmtree(folders.locate(url))
        index._latest.clear()

    return move


@pytest.fixture
def sides(tmp_path):
    return write_npy(tmp_path / "t", {"x": normal(64) * 2}), write_npy(tmp_path / "g", {"x": normal(64)})


def test_every_command_on_a_store_in_s3(url, s3, sides, cli, compare, in_process, another_machine, sql, tmp_path):
    assert f"no store at {url}" in cli("runs").err
    output = cli("compare", *sides, "--store", url, *in_process)
    uploads = [request.key for request in s3.requests if request.method == "PUT"]
    assert (output.code, f"{url}/runs/" in output.out, uploads[-1].endswith("/runs.parquet")) == (1, True, True)
    assert list(compare(*sides, store=url).faults.tensor) == ["x"]
    another_machine()
    assert len(sql("FROM runs JOIN tensors USING (run_id)")) == 2
    assert [cli(*line.split()).code for line in ("runs latest", "judge", "inspect x")] == [0, 1, 0]
    assert cli("merge", url, "--store", tmp_path / "other", "--direct").code == 1
    assert cli("export", "--out", tmp_path / "run.csv").code == 0
    for form in ("html", "junit"):
        assert b"x" in s3.get(cli("report", "--format", form).out.strip().removeprefix(f"{s3.url}/"))
    out = cli("report", "--out", f"{s3.url}/页/a.html").out, cli("export", "--out", f"{s3.url}/a.csv").out
    assert out == (f"{s3.url}/页/a.html\n", f"{s3.url}/a.csv\n")
    assert (s3.get("a.csv"), b"<html" in s3.get("页/a.html")) == ((tmp_path / "run.csv").read_bytes(), True)
    assert "Removed 3 runs" in cli("prune", "--keep-days", 0).out
    assert [key for key in s3.keys() if key.startswith("team") and not key.endswith(".keep")] == []  # noqa: SIM118


def test_nights_and_baselines_pass_from_machine_to_machine(url, s3, cli, sql, another_machine, tmp_path):
    site = Site(tmp_path / "site", cli)
    site.configure(keep_days=1e-9)
    accepted = site.night({FIRST: 2})
    assert (accepted["outcome"], accepted["report"]) == ("fail", f"{url}/reports/{accepted['run_id']}.html")
    another_machine()
    assert site.outcome()["outcome"] == "no new dump"
    assert cli("baseline", "accept", "gpt", "--why", "meant").code == 0
    another_machine()
    assert len(sql("FROM missed_nights")) == 1
    night = site.night({FIRST: 2})
    assert (night["change"], "tensordrift:" in night["warnings"], sql("FROM missed_nights")) == ("accepted", False, [])
    assert night["run_id"].encode() in s3.get("team/库 [1]/reports/index.html")


def test_a_run_whose_upload_failed_is_not_seen_and_is_resumed(url, s3, sides, compare, cli, monkeypatch):
    s3.fail(403, key="tensors.parquet", method="PUT")
    with pytest.raises(InputError, match=r"Cannot write s3://.*denies access"):
        compare(*sides)
    output = cli("runs", "--json")
    assert (output.json, output.err) == ([], "")
    s3.heal()
    result = compare(*sides)
    assert "interrupted" in " ".join(result.notes)
    for seconds, count in ((folders.ABANDONED_SECONDS, 2), (-5, 1)):
        monkeypatch.setattr(folders, "ABANDONED_SECONDS", seconds)
        cli("prune", "--keep-days", 1)
        assert sum(key.endswith("faults.parquet") for key in s3.keys()) == count  # noqa: SIM118


def test_a_failing_server_is_no_damage_and_a_damaged_object_is(url, s3, cli, another_machine):
    store = folders.locate(url)
    good, bad = write_night(store, 2, "pass"), write_night(store, 1, "fail")
    missed.record(store, "gpt", "error", "none")
    with documents.growing(store, "reports/logs/a.log") as log:
        log.write(b"said")
    another_machine()
    s3.fail(500, key=bad, method="GET")
    output = cli("runs")
    assert (output.code, "500" in output.err, "left out" in output.err) == (2, True, False)
    s3.heal()
    s3.put(f"team/库 [1]/runs/{bad}/tensors.parquet", b"cut")
    output = cli("sql", "SELECT run_id, cause FROM tensors, missed_nights", "--format", "json")
    assert (output.json, f"{url}/runs/{bad} is left out" in output.err) == ([{"run_id": good, "cause": "none"}], True)
    assert documents.read(store, "reports/logs/a.log") == b"said"


def test_a_store_of_the_release_is_read_with_no_right_to_write(url, s3, cli, sides, in_process, monkeypatch, tmp_path):
    monkeypatch.setattr(index, "SAVED_AFTER", 1)
    local = shutil.copytree(RELEASE, tmp_path / "release")
    s3.upload(local, "team/库 [1]")
    s3.fail(403, method="PUT|POST|DELETE")
    query = "sql", "FROM nights JOIN tensors USING (run_id) ORDER BY ALL", "--format", "json"
    assert cli(*query).json == cli(*query, "--store", local).json != []
    assert "Cannot write" in cli("compare", *sides, *in_process).err


def test_a_url_that_cannot_be_served_is_refused(url, cli, sides, in_process, tmp_path):
    write_night(folders.locate(url), 0, "pass")
    for line in (
        ("compare", *sides, *in_process, "--store", "gs://bucket/a"),
        ("runs", "--store", "s3://"),
        ("report", "--out", "https://127.0.0.1/a.html"),
        ("export", "--out", "gs://bucket/a.csv"),
        ("merge", "--direct", "--out", f"{url}/a.csv"),
        ("inspect", "op", "--save", url),
        ("inspect", "op", "--reproduce", url),
        ("compare", *sides, *in_process, "--save-converted", url),
        ("convert", sides[0], "--out", url, *in_process),
        ("capture-onnx", tmp_path, "--inputs", tmp_path, "--out", url),
    ):
        output = cli(*line)
        assert (output.code, "Cannot use" in output.err) == (2, True), (line, output)
    assert "among the store's own runs" in cli("export", "--out", f"{url}/runs/a/runs.parquet").err
