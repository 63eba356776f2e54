import json
import os
import sys
from contextlib import ExitStack, suppress

import psutil
import pytest

from tests.dumps import normal, write_npy
from tests.servers import background, free_port, start, until

distributed = pytest.importorskip("distributed")
pytestmark = pytest.mark.xdist_group("prefect")

LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """The address of a scheduler, and its two workers, which no nanny restarts."""
    folder, address = tmp_path_factory.mktemp("cluster"), f"tcp://127.0.0.1:{(port := free_port())}"
    with ExitStack() as stack:

        def dask(log, *arguments):
            command = [sys.executable, "-m", "dask", *arguments, *LOOPBACK]
            return stack.enter_context(background(command, folder / log, cwd=folder))

        dask("scheduler", "scheduler", "--port", port)
        workers = [dask(f"worker{n}", "worker", address, "--no-nanny", "--local-directory", folder) for n in range(2)]
        with distributed.Client(address, timeout=120) as client:
            client.wait_for_workers(2, timeout=120)
        yield address, workers


def measuring(workers):
    for worker in workers:
        with suppress(psutil.Error):
            if any("position-" in file.path for file in psutil.Process(worker.pid).open_files()):
                return worker
    return None


def test_a_killed_worker_is_retried_by_prefect_and_changes_no_result(cluster, server, tmp_path, compare, sql):
    address, workers = cluster
    for seed, side in enumerate("tg"):
        write_npy(tmp_path / side, {"same": normal(64), "other": normal(64, seed=seed)})
        with (tmp_path / side / "sparse.bin").open("wb") as file:
            for part in range(8):
                file.seek(part << 26)
                file.write(normal(999, seed=seed + part).tobytes())
    settings = {"raw_files": [{"dtype": "float32"}]}
    (tmp_path / "settings.yaml").write_text(json.dumps(settings))
    process = start(
        "compare", tmp_path / "t", tmp_path / "g", "--config", tmp_path / "settings.yaml", "--dask", address
    )
    victim = until(lambda: measuring(workers) or process.poll() is not None)
    assert process.poll() is None, process.communicate()
    victim.kill()
    _, err = process.communicate()
    assert (process.returncode, "Traceback" in err) == (1, False), err
    [run] = sql("SELECT flow_run_id FROM runs")
    tasks = server.ended_tasks(run["flow_run_id"])
    assert {task["state_type"] for task in tasks} == {"COMPLETED"}
    assert any(task["run_count"] == 2 and task["name"].startswith("convert and compare") for task in tasks)
    compare(tmp_path / "t", tmp_path / "g", settings)
    rows = sql("SELECT * EXCLUDE run_id FROM tensors ORDER BY run_id, seq")
    assert (len(rows), rows[:3]) == (6, rows[3:])


@pytest.mark.skipif(not os.path.exists("/proc/self/cwd"), reason="needs a path that differs from process to process")
@pytest.mark.parametrize("hidden", ["t", "store"])
def test_a_worker_that_cannot_see_a_path_says_so(cluster, cli, tmp_path, monkeypatch, hidden):
    monkeypatch.chdir(tmp_path)
    paths = {name: write_npy(tmp_path / name, {"a": normal(9)}) for name in "tg"} | {"store": tmp_path / "store"}
    paths[hidden] = f"/proc/self/cwd/{hidden}"
    output = cli("compare", paths["t"], paths["g"], "--store", paths["store"], "--direct", "--dask", cluster[0])
    assert output.code == 2
    assert output.err.startswith("tensordrift: The Dask worker tcp://127.0.0.1:")
    assert ("cannot see" in output.err, paths[hidden] in output.err) == (True, True)


def test_a_scheduler_that_does_not_answer_is_named(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("tensordrift.runtime.cluster._CONNECT_SECONDS", 0.2)
    side, address = write_npy(tmp_path / "t", {"a": normal(9)}), f"tcp://127.0.0.1:{free_port()}"
    output = cli("compare", side, side, "--direct", "--dask", address)
    assert (output.code, f"No Dask scheduler answers at {address}" in output.err) == (2, True)
