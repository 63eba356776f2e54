import json
import re
import signal
import subprocess
from datetime import UTC, datetime, timedelta
from pathlib import Path

import httpx
import psutil
import pytest

from tests.nightly.sites import SECOND, write_model
from tests.servers import PREFECT, TENSORDRIFT, Server, background, command, free_port, until

ROOT = Path(__file__).parents[2]


def deployments(server):
    return {deployment["name"]: deployment for deployment in server.post("/deployments/filter")}


def runs_of(server, deployment):
    return server.post("/flow_runs/filter", deployments={"id": {"any_": [deployment["id"]]}})


@pytest.mark.xdist_group("prefect")
def test_each_job_is_a_subflow_and_a_fault_fails_it_once(site, server, sql, inbox):
    write_model(site.folder / "doubled", {SECOND: 2})
    jobs = site.job("faulty", golden="doubled"), site.job("idle", target="none"), site.job("good")
    site.configure(*jobs, notify=inbox.address)
    site.dump()
    finished = command("nightly", site.suite, "--json")
    outcomes = [job["outcome"] for job in json.loads(finished.stdout)["jobs"]]
    assert (finished.returncode, outcomes, len(inbox.messages)) == (1, ["fail", "no new dump", "pass"], 1)
    assert "Traceback" not in finished.stderr

    [run] = sql("SELECT flow_run_id FROM runs WHERE name = 'faulty'")
    faulty = server.get(f"/flow_runs/{run['flow_run_id']}")
    assert (faulty["name"], faulty["run_count"], SECOND in faulty["state"]["message"]) == ("faulty", 1, True)
    tasks = server.ended_tasks(faulty["id"], last="notify")
    assert {task["name"] for task in tasks} >= {"find the dump", "judge", "report"}
    parent = server.get("/flow_runs/" + server.get(f"/task_runs/{faulty['parent_task_run_id']}")["flow_run_id"])
    assert (parent["state_name"], parent["run_count"]) == ("Failed", 1)
    children = server.post("/flow_runs/filter", flow_runs={"parent_flow_run_id": {"any_": [parent["id"]]}})
    states = {child["name"]: child["state_name"] for child in children}
    assert states == {"faulty": "Failed", "idle": "Failed", "good": "Completed"}
    assert "secret-token" not in json.dumps([parent, children])


@pytest.mark.xdist_group("prefect")
def test_the_scheduler_starts_a_night_on_a_worker(site, server, store, sql, tmp_path):
    def prefect(*arguments, **options):
        done = subprocess.run(
            [*PREFECT, "--no-prompt", *arguments], capture_output=True, text=True, timeout=300, **options
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout + done.stderr

    site.dump()
    server.post("/work_pools/", name="tensordrift", type="process")
    prefect("deploy", "--all", cwd=ROOT)
    deployed = deployments(server)
    flows = {path.stem for path in (ROOT / "flows").glob("*.py") if "\n@flow(" in path.read_text()}
    assert set(deployed) == flows
    nightly = deployed["nightly"]
    assert nightly["schedules"][0]["schedule"]["cron"] == "0 2 * * *"
    assert Path(nightly["parameters"]["suite"]).samefile(ROOT / "conf/nightly.yaml")

    sooner = [{"schedule": {"interval": 5}, "slug": "nightly"}]
    change = {"schedules": sooner, "parameters": {"suite": str(site.suite), "store": str(store)}}
    server.request("PATCH", f"/deployments/{nightly['id']}", json=change)
    until(lambda: any(run["parameters"]["store"] == str(store) for run in runs_of(server, nightly)))
    said = prefect("worker", "start", "--pool", "tensordrift", "--run-once", "--limit", "1", cwd=tmp_path)
    assert store.exists(), said
    [run] = sql("SELECT flow_run_id, verdict FROM runs")
    [parent] = [found for found in runs_of(server, nightly) if found["state_type"] == "COMPLETED"]
    job = server.get(f"/flow_runs/{run['flow_run_id']}")
    assert server.get(f"/task_runs/{job['parent_task_run_id']}")["flow_run_id"] == parent["id"]
    assert (parent["auto_scheduled"], parent["work_pool_name"], run["verdict"]) == (True, "tensordrift", "pass")
    server.request("DELETE", f"/deployments/{nightly['id']}")


def test_one_command_serves_the_schedule_and_the_ui(site, sql, tmp_path, monkeypatch):
    monkeypatch.setenv("PREFECT_RUNNER_POLL_FREQUENCY", "1")
    site.dump({SECOND: 2})
    port, log = free_port(), tmp_path / "serve.log"
    day = datetime.now(UTC) + timedelta(days=3)  # not during the test, and within the 100 days that Prefect plans
    cron = f"0 3 {day.day} {day.month} *"
    with background([*TENSORDRIFT, "serve", site.suite, "--port", port, "--cron", cron], log) as process:
        until(lambda: process.poll() is not None or "Prefect's UI" in log.read_text(), 240)
        assert process.poll() is None, log.read_text()
        children = psutil.Process(process.pid).children()
        pids = {child.pid for child in children}  # some may end at any moment
        sockets = [found for found in psutil.net_connections() if found.pid in pids and found.status == "LISTEN"]
        assert [tuple(found.laddr) for found in sockets] == [("127.0.0.1", port)]
        home = f"http://127.0.0.1:{port}"
        assert "Prefect" in httpx.get(home, trust_env=False, follow_redirects=True).text
        assert httpx.post(f"{home}/api/flows/count", trust_env=False).status_code == 401
        password = tmp_path / "prefect/tensordrift-password"
        assert password.stat().st_mode & 0o077 == 0
        server = Server(f"{home}/api", tuple(password.read_text().split(":")))

        nightly = until(lambda: deployments(server).get("suite"))
        asked = server.post(f"/deployments/{nightly['id']}/create_flow_run")
        by_hand = command("compare", site.folder / "golden", site.folder / "golden", "--name", "by-hand")
        assert by_hand.returncode == 0, by_hand.stderr
        [run] = sql("SELECT flow_run_id FROM runs WHERE name = 'by-hand'")
        assert server.get(f"/flow_runs/{run['flow_run_id']}")["state_type"] == "COMPLETED"
        until(lambda: "NotPassedError: fail: gpt" in log.read_text())
        assert sql("SELECT verdict FROM nights") == [{"verdict": "fail"}]
        assert server.get(f"/flow_runs/{asked['id']}")["state_name"] == "Failed"
        until(lambda: any(run["auto_scheduled"] for run in runs_of(server, nightly)))
        served = {found["entrypoint"] for found in deployments(server).values()}
        assert served == set(re.findall(r"entrypoint: (\S+)", (ROOT / "prefect.yaml").read_text()))

        process.send_signal(signal.SIGTERM)
        process.wait(60)
        assert not server.answers()
