import json
import os
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing, suppress

import psutil
import pytest

from tests.conftest import IN_PROCESS
from tests.dumps import normal, write_npy
from tests.servers import command, free_port, left_running, relay, start, until

pytestmark = pytest.mark.xdist_group("prefect")

STAGES = {"discover", "pair", "split", "convert and compare 1", "split ops", "merge ranks", "judge", "publish"}
STAGES |= {"split further"}
A = normal(8, 64)


@pytest.fixture
def sides(tmp_path):
    return write_npy(tmp_path / "t", {"`a`|<b>": A * 2}), write_npy(tmp_path / "g", {"`a`|<b>": A})


@pytest.fixture
def slow_sides(tmp_path):
    """Sparse files, which take no space and a second or two to compare."""
    for side in "tg":
        (tmp_path / side).mkdir()
        with (tmp_path / side / "zeros.bin").open("wb") as file:
            file.truncate(1 << 30)
    settings = {"raw_files": [{"dtype": "float32"}], "resources": {"workers": 1, "retry_delays_seconds": [0.1]}}
    (tmp_path / "settings.yaml").write_text(json.dumps(settings))
    return tmp_path / "t", tmp_path / "g", "--config", tmp_path / "settings.yaml"


def measuring_worker(process):
    for child in psutil.Process(process.pid).children():
        with suppress(psutil.Error):
            if any("position-" in file.path for file in child.open_files()):
                return child
    assert process.poll() is None, process.communicate()
    return None


def test_the_users_server_holds_the_run_and_sees_a_killed_worker_retried(server, slow_sides, sql):
    process = start("compare", *slow_sides, "--json")
    until(lambda: measuring_worker(process)).kill()
    out, err = process.communicate()
    assert (process.returncode, json.loads(out)["counts"]) == (0, {"identical": 1}), err
    [run] = sql("SELECT flow_run_id FROM runs")
    tasks = server.ended_tasks(run["flow_run_id"])
    assert {task["name"] for task in tasks} >= STAGES
    assert {task["state_type"] for task in tasks} == {"COMPLETED"}
    [retried] = [task for task in tasks if task["run_count"] == 2]
    assert retried["name"].startswith("convert and compare")
    assert "AwaitingRetry" in [state["name"] for state in server.get("/task_run_states/", task_run_id=retried["id"])]
    artifacts = {found["type"]: found["data"] for found in server.of_flow_run("artifacts", run["flow_run_id"])}
    assert (artifacts["progress"], artifacts["markdown"][:6]) == (100, "# PASS")


def test_a_profile_names_the_server_and_a_damaged_file_is_no_retry(server, sides, tmp_path, monkeypatch, sql, compare):
    monkeypatch.delenv("PREFECT_API_URL")
    (tmp_path / "prefect").mkdir()
    (tmp_path / "prefect/profiles.toml").write_text(f'active = "a"\n[profiles.a]\nPREFECT_API_URL = "{server.url}"\n')
    os.truncate(write_npy(sides[0], {"cut": A}) / "cut.npy", 200)
    assert command("compare", *sides).returncode == 1
    [run] = sql("SELECT flow_run_id FROM runs")
    assert {task["run_count"] for task in server.ended_tasks(run["flow_run_id"])} == {1}
    [summary] = [found for found in server.of_flow_run("artifacts", run["flow_run_id"]) if found["type"] == "markdown"]
    assert "`` `a`|<b> " in summary["data"]
    compare(*sides)
    differing = "SELECT count(*) AS n FROM (SELECT DISTINCT * EXCLUDE run_id FROM tensors)"
    assert sql(differing) == [{"n": 2}], "the flow and --direct must give the same rows"


def test_a_private_server_is_quiet_and_loses_no_state(sides, tmp_path):
    process = start("compare", *sides, "--json", "--name", "fp8 / 夜", "--label", "device=npu", cwd=tmp_path)
    children = until(lambda: psutil.Process(process.pid).children())
    out, err = process.communicate()
    assert (process.returncode, json.loads(out)["verdict"]) == (1, "fail")
    assert err.startswith("Creating Prefect's database. ")
    assert all(line.startswith(("Pairing ", "Reading ", "Compiling ")) for line in err.splitlines()[1:]), err
    until(lambda: not left_running(children), 10)
    with closing(sqlite3.connect(tmp_path / "prefect/prefect.db")) as database:
        assert set(database.execute("SELECT name, state_type FROM task_run")) == {(s, "COMPLETED") for s in STAGES}
        [flow_run] = database.execute("SELECT name, tags, state_type, state_name FROM flow_run")
        assert flow_run == ("fp8 / 夜", '["device=npu"]', "FAILED", "Fault")
        assert set(database.execute("SELECT type FROM artifact")) == {("progress",), ("markdown",)}


def test_a_private_server_ends_with_a_parent_that_is_killed_while_it_starts(sides, tmp_path):
    """It ends while it is still importing, and so never gets to create its database."""
    process = start("compare", *sides)
    children = until(lambda: psutil.Process(process.pid).children())
    until(lambda: "tensordrift.flows.server.private" in children[0].cmdline())
    process.kill()
    process.communicate()
    until(lambda: not left_running(children), 10)
    assert not (tmp_path / "prefect/prefect.db").exists()


def test_an_incomplete_run_is_not_completed_and_bad_input_has_no_traceback(server, sides, tmp_path, sql):
    cut = write_npy(tmp_path / "cut", {"a": A})
    os.truncate(cut / "a.npy", 200)
    (tmp_path / "empty").mkdir()
    script = f"""if True:
        from tensordrift.flows.compare import compare
        arguments = {str(tmp_path / "store")!r},
        print(compare({str(cut)!r}, {str(cut)!r}, *arguments, config={IN_PROCESS}).verdict)
        compare({str(tmp_path / "empty")!r}, {str(cut)!r}, *arguments, config={IN_PROCESS}, return_state=True)
    """
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert (done.stdout, str(tmp_path / "empty") in done.stderr) == ("incomplete\n", True)
    assert "Traceback" not in done.stderr
    [run] = sql("SELECT run_id, flow_run_id FROM runs")
    shown = server.get(f"/flow_runs/{run['flow_run_id']}")
    assert (shown["name"], shown["state_type"], shown["state_name"]) == (run["run_id"], "FAILED", "Incomplete")


def test_a_server_that_does_not_answer_is_named(sides, monkeypatch):
    address = f"127.0.0.1:{free_port()}/api"
    monkeypatch.setenv("PREFECT_API_URL", f"http://{address}")
    finished = command("compare", *sides)
    said = [line for line in finished.stderr.splitlines() if not line.startswith("Compiling ")]
    assert (finished.returncode, len(said)) == (2, 1)
    assert f"{address}/ cannot be reached" in finished.stderr


@pytest.mark.parametrize(
    ("number", "flags"), [(signal.SIGINT, ["--direct"]), (signal.SIGKILL, ["--direct"]), (signal.SIGTERM, [])]
)
def test_a_stopped_run_leaves_no_process_and_no_half_run(server, slow_sides, store, sql, number, flags):
    process = start("compare", *slow_sides, *flags)
    until(lambda: measuring_worker(process))
    children = psutil.Process(process.pid).children()
    process.send_signal(number)
    _, err = process.communicate()
    until(lambda: not left_running(children), 10)
    assert sql("FROM runs") == []
    if number != signal.SIGKILL:
        assert (process.returncode, "Traceback" in err) == (130, False), err
        assert not list((store / "staging").iterdir())


def test_a_private_server_that_dies_is_started_again(slow_sides, tmp_path):
    process = start("compare", *slow_sides, "--json")
    until(lambda: measuring_worker(process))
    children = psutil.Process(process.pid).children()
    [private] = [child for child in children if "tensordrift.flows.server.private" in child.cmdline()]
    private.kill()
    out, err = process.communicate(timeout=200)
    assert (process.returncode, json.loads(out)["counts"]) == (0, {"identical": 1}), err
    with closing(sqlite3.connect(tmp_path / "prefect/prefect.db")) as database:
        assert list(database.execute("SELECT state_type FROM flow_run")) == [("COMPLETED",)]


def test_a_run_outlives_the_users_server(server, slow_sides, sql, monkeypatch):
    """The shared server stays up. The relay through which this run reaches it is killed."""
    with relay(server.url) as (url, relaying):
        monkeypatch.setenv("PREFECT_API_URL", url)
        monkeypatch.setenv("PREFECT_CLIENT_MAX_RETRIES", "0")
        process = start("compare", *slow_sides, "--json")
        until(lambda: measuring_worker(process))
        relaying.kill()
    out, err = process.communicate(timeout=60)
    assert (process.returncode, json.loads(out)["counts"]) == (0, {"identical": 1}), err
    assert "The Prefect server stopped answering" in err
    assert len(sql("FROM runs")) == 1
