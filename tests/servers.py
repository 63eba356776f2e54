"""Real processes for the tests: the command line, and Prefect's server on loopback."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial

import httpx
import psutil

TENSORDRIFT = [sys.executable, "-m", "tensordrift"]
PREFECT = [sys.executable, "-m", "prefect"]


def command(*arguments, **options):
    return subprocess.run([*TENSORDRIFT, *map(str, arguments)], capture_output=True, text=True, timeout=300, **options)


def start(*arguments, **options):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    heeding = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a shell's background job ignores Ctrl-C
    return subprocess.Popen([*TENSORDRIFT, *map(str, arguments)], preexec_fn=heeding, **pipes, **options)


def until(condition, seconds=120):
    """The first true value of a condition that takes a while to come about."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
    return value


def left_running(processes):
    running = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            running += [process] if process.is_running() and process.status() != psutil.STATUS_ZOMBIE else []
    return running


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@dataclass
class Server:
    url: str
    auth: tuple[str, str] | None = None

    def request(self, method, path, **options):
        for _ in range(10):
            response = httpx.request(method, self.url + path, auth=self.auth, trust_env=False, timeout=60, **options)
            if response.status_code != 503:  # SQLite is busy; Prefect's own client tries again too
                break
            time.sleep(0.5)
        return response.raise_for_status().content and response.json()

    def get(self, path, **parameters):
        return self.request("GET", path, params=parameters)

    def post(self, path, **body):
        return self.request("POST", path, json=body)

    def of_flow_run(self, kind, flow_run_id):
        """A flow run's "task_runs" or "artifacts"."""
        return self.post(f"/{kind}/filter", flow_runs={"id": {"any_": [flow_run_id]}})

    def ended_tasks(self, flow_run_id, last="publish"):
        """Task states are recorded late, so wait until the last task, and all before it, have ended."""

        def ended():
            tasks = self.of_flow_run("task_runs", flow_run_id)
            final = all(task["state_type"] in ("COMPLETED", "FAILED") for task in tasks)
            return final and any(task["name"] == last for task in tasks) and tasks

        return until(ended)

    def answers(self):
        with suppress(httpx.HTTPError):
            return self.get("/health")


@contextmanager
def running_server(home):
    port = free_port()
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PREFECT_")} | {
        "PREFECT_HOME": str(home),
        "DO_NOT_TRACK": "1",
        "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
        "PREFECT_SERVER_UI_ENABLED": "false",
        "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_FLUSH_INTERVAL": "1",
    }
    for unused in ("CANCELLATION_CLEANUP", "EVENT_PERSISTER", "FOREMAN", "LATE_RUNS", "PAUSE_EXPIRATIONS", "TRIGGERS"):
        environment[f"PREFECT_SERVER_SERVICES_{unused}_ENABLED"] = "false"
    environment["PREFECT_SERVER_REGISTER_BLOCKS_ON_START"] = "false"
    serve = [*PREFECT, "server", "start", "--host", "127.0.0.1", "--port", str(port)]
    with background(serve, home / "server.log", env=environment, cwd=home) as process:
        server = Server(f"http://127.0.0.1:{port}/api")
        until(lambda: process.poll() is not None or server.answers(), 240)
        assert process.poll() is None, (home / "server.log").read_text()
        yield server


@contextmanager
def background(arguments, log, **options):
    with log.open("w") as file:
        process = subprocess.Popen(
            list(map(str, arguments)), stdout=file, stderr=file, stdin=subprocess.DEVNULL, **options
        )
    try:
        yield process
    finally:
        process.terminate()
        try:
            process.wait(20)
        except subprocess.TimeoutExpired:
            process.kill()


_RELAY = """
import asyncio, os, sys

async def pipe(reader, writer, client=None):
    while data := await reader.read(1 << 16):
        if client and os.path.exists(sys.argv[2]):
            client.write(b"HTTP/1.1 502 Bad Gateway\\r\\nContent-Length: 0\\r\\nConnection: close\\r\\n\\r\\n")
            break
        writer.write(data)
    writer.close()

async def serve(reader, writer):
    back, forth = await asyncio.open_connection("127.0.0.1", int(sys.argv[1]))
    await asyncio.gather(pipe(reader, forth, writer), pipe(back, writer), return_exceptions=True)

async def main():
    server = await asyncio.start_server(serve, "127.0.0.1", 0)
    print(server.sockets[0].getsockname()[1], flush=True)
    await server.serve_forever()

asyncio.run(main())
"""


@contextmanager
def relay(url, switch=""):
    """Another address of a server on loopback, and the process that serves it. It answers 502 once `switch` exists."""
    arguments = [sys.executable, "-c", _RELAY, str(httpx.URL(url).port), switch]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE) as process:
        try:
            yield f"http://127.0.0.1:{int(process.stdout.readline())}/api", process
        finally:
            process.kill()
