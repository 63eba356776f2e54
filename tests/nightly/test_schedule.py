import json
import subprocess
from pathlib import Path

import pytest

from tests.nightly.sites import COPY, SECOND, write_model
from tests.servers import PREFECT, command, relay, until

ROOT = Path(__file__).parents[2]


def deployments(server):
    return {deployment["name"]: deployment for deployment in server.post("/deployments/filter")}


def runs_of(server, deployment):
    return server.post("/flow_runs/filter", deployments={"id": {"any_": [deployment["id"]]}})


@pytest.mark.xdist_group("prefect")
def test_each_job_is_a_subflow_and_a_fault_fails_it_once(site, server, sql, inbox):
    write_model(site.folder / "doubled", {SECOND: 2})
    made = {"command": f"{COPY}; echo copied", "target": "made/*", "done": None, "labels": {"commit": "abc"}}
    jobs = site.job("faulty", golden="doubled"), site.job("idle", target="none"), site.job("Good_1", **made)
    site.configure(*jobs, notify=inbox.address, parallel=2)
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
    states = {child["name"]: (child["state_name"], child["tags"]) for child in children}
    assert states == {"faulty": ("Failed", []), "idle": ("Failed", []), "Good_1": ("Completed", ["commit=abc"])}
    for child in children:
        artifacts = server.of_flow_run("artifacts", child["id"])
        [own] = [found for found in artifacts if found["key"].startswith("tensordrift-job-")]
        assert f"`{child['name']}`" in own["data"]
    logs = server.post("/logs/filter", logs={"flow_run_id": {"any_": [run["id"] for run in (parent, *children)]}})
    said = "\n".join(log["message"] for log in logs)
    assert ("copied" in said, "No dump matches" in said, "Traceback" in said) == (True, True, False)
    assert "secret-token" not in json.dumps([parent, children])


@pytest.mark.xdist_group("prefect")
def test_a_suite_goes_on_when_a_proxy_answers_for_its_server(site, server, sql, monkeypatch):
    breaking = site.job("first", command=f"{COPY}; touch down", target="made/*", done=None)
    site.configure(breaking, site.job("second"))
    site.dump({SECOND: 2})
    with relay(server.url, site.folder / "down") as (url, _):
        monkeypatch.setenv("PREFECT_API_URL", url)
        monkeypatch.setenv("PREFECT_CLIENT_MAX_RETRIES", "0")
        finished = command("nightly", site.suite)
    assert (finished.returncode, "Traceback" in finished.stderr) == (1, False), finished.stderr
    assert "The Prefect server stopped answering" in finished.stderr
    assert [row["verdict"] for row in sql("SELECT verdict FROM nights ORDER BY job")] == ["pass", "fail"]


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
