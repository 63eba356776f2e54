"""From commits to an overview: `serve` under a real schedule, with the dumps and the store in S3."""

import re
import shlex
import signal
import sys
from pathlib import Path

import httpx
import psutil

from tensordrift.flows.server.pages import serving_reports
from tensordrift.flows.server.process import address, listen
from tests.nightly.sites import Repository
from tests.servers import TENSORDRIFT, Server, background, command, free_port, until

ROOT = Path(__file__).parents[2]
MODEL = """
import os, pathlib, tempfile
import numpy as np, obstore.store, tensordrift

SCALE = 1.0
with tempfile.TemporaryDirectory() as folder:
    random = np.random.default_rng(0)
    with tensordrift.record(folder) as run:
        hidden = run.add("embed", random.normal(size=(16, 64)).astype("f4"))
        for layer in range(3):
            hidden = np.tanh(hidden @ random.normal(size=(64, 64)).astype("f4") / 8) * (SCALE if layer == 1 else 1)
            run.add(f"layers.{layer}", hidden)
    bucket = obstore.store.from_url(os.environ["TENSORDRIFT_DUMP"], client_options={"allow_http": True})
    for file in filter(pathlib.Path.is_file, pathlib.Path(folder).rglob("*")):
        bucket.put(str(file.relative_to(folder)), file)
"""


def test_scheduled_nights_take_a_repository_from_good_to_bad(site, s3, sql, inbox, tmp_path, monkeypatch):
    monkeypatch.setenv("PREFECT_RUNNER_POLL_FREQUENCY", "1")
    monkeypatch.setenv("TENSORDRIFT_STORE", f"{s3.url}/store")
    upstream = Repository(tmp_path / "upstream")
    good = upstream.commit("model.py", MODEL)
    upstream.git("clone", "--quiet", ".", site.folder / "code")
    with monkeypatch.context() as patch:
        patch.setenv("TENSORDRIFT_DUMP", f"{s3.url}/golden")
        exec(MODEL, {})
    text = f"cd code\ngit pull --quiet --ff-only\n{shlex.quote(sys.executable)} model.py"
    job = site.job(command=text, target=f"{s3.url}/dumps/*", golden=f"{s3.url}/golden", done=None)
    site.configure(job, notify=inbox.address)

    port, log = free_port(), tmp_path / "serve.log"
    with background([*TENSORDRIFT, "serve", site.suite, "--port", port, "--cron", "* * * * * */10"], log) as process:
        until(lambda: process.poll() is not None or "The reports" in log.read_text(), 240)
        assert process.poll() is None, log.read_text()
        home, password = f"http://127.0.0.1:{port}", tmp_path / "prefect/tensordrift-password"
        assert password.stat().st_mode & 0o077 == 0
        server = Server(f"{home}/api", tuple(password.read_text().split(":")))
        web = httpx.Client(base_url=home, auth=server.auth, trust_env=False, follow_redirects=True, timeout=60)

        until(lambda: "store/jobs/gpt/made.json" in list(s3.keys()), 240)
        upstream.commit("notes.txt", "harmless")
        bad = upstream.commit("model.py", MODEL.replace("SCALE = 1.0", "SCALE = 1.1"))
        until(lambda: inbox.messages, 240)

        overview = web.get("/reports")
        assert f"{good[:10]}..{bad[:10]}" in overview.text
        assert overview.headers["content-security-policy"] == "sandbox allow-scripts"
        nights = sql("SELECT run_id, verdict, first_fault, flow_run_id FROM nights JOIN runs USING (run_id, verdict)")
        failed = min((night for night in nights if night["verdict"] == "fail"), key=lambda night: night["run_id"])
        assert (failed["first_fault"], f'href="{failed["run_id"]}.html"' in overview.text) == ("layers.1", True)
        links = dict(re.findall(r"^(Report|Log|Overview): (.*)", inbox.messages[0]["message"], re.MULTILINE))
        assert links["Report"] == f"{home}/reports/{failed['run_id']}.html"
        kinds = [web.get(link).raise_for_status().headers["content-type"].split(";")[0] for link in links.values()]
        assert kinds == ["text/html", "text/plain", "text/html"]
        until(lambda: any(links["Report"] in str(each["data"]) for each in server.post("/artifacts/filter")))
        until(lambda: "Finished in state Failed('fail: gpt')" in log.read_text())
        assert "Traceback" not in log.read_text()
        assert all(run["auto_scheduled"] for run in server.post("/flow_runs/filter") if run["deployment_id"])

        for path in ("/reports/", "/reports/index.html", "/api/flows/count"):
            assert web.get(path, auth=("tensordrift", "wrong")).status_code == 401
        assert web.get("/reports/%2e%2e/jobs/gpt/made.json").status_code == 404
        assert "Prefect" in web.get("/", auth=None).text
        pids = {child.pid for child in psutil.Process(process.pid).children()}  # some may end at any moment
        sockets = [found for found in psutil.net_connections() if found.pid in pids and found.status == "LISTEN"]
        assert [tuple(found.laddr) for found in sockets] == [("127.0.0.1", port)]
        served = {found["entrypoint"] for found in server.post("/deployments/filter")}
        assert served == set(re.findall(r"entrypoint: (\S+)", (ROOT / "prefect.yaml").read_text()))

        by_hand = command("compare", site.folder / "golden", site.folder / "golden", "--name", "by-hand")
        assert by_hand.returncode == 0, by_hand.stderr
        [run] = sql("SELECT flow_run_id FROM runs WHERE name = 'by-hand'")
        assert server.get(f"/flow_runs/{run['flow_run_id']}")["state_type"] == "COMPLETED"

        site.suite.write_text("jobs: [")
        until(lambda: inbox.messages[-1]["title"] == "tensordrift: gpt cannot run", 240)
        assert "suite.yaml" in web.get("/reports/").text

        process.send_signal(signal.SIGTERM)
        process.wait(60)
        assert not server.answers()


def test_the_reports_are_served_alone_beside_a_server_that_is_not_ours(site, store):
    listener = listen("127.0.0.1", 0)
    web = httpx.Client(base_url=address(*listener.getsockname()), auth=("ann", "pass:é"), trust_env=False)
    with listener, serving_reports(listener, str(store), "ann:pass:é"):
        assert web.get("/reports/").text == "No night has run yet."
        night = site.night()
        assert night["run_id"] in web.get("/", follow_redirects=True).text
        assert web.get(f"/reports/{night['run_id']}.html").content == Path(night["report"]).read_bytes()
        assert web.get("/reports/", auth=None).status_code == 401
