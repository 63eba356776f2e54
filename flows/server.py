"""Which Prefect server records a run: the user's, or else a private one that lives as long as the command.

Prefect's own temporary server is slower to start, and loses task states when it stops. This module imports Prefect
only after starting the server, so that the two load side by side.
"""

import fcntl
import gc
import logging
import os
import secrets
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib import import_module
from pathlib import Path
from typing import IO, Any
from urllib.parse import urlsplit

from tensordrift.errors import InputError

_START_SECONDS = 180.0  # a new database on a busy machine
_FLUSH_SECONDS = 60.0
_NO_TELEMETRY = {
    "DO_NOT_TRACK": "1",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
}
_PRIVATE_SERVER = {
    "PREFECT_SERVER_UI_ENABLED": "false",
    "PREFECT_SERVER_API_BASE_PATH": "/api",
    "PREFECT_SERVER_REGISTER_BLOCKS_ON_START": "false",
    "PREFECT_SERVER_SERVICES_TRIGGERS_ENABLED": "false",
    "PREFECT_SERVER_SERVICES_EVENT_PERSISTER_ENABLED": "false",
    "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_BATCH_SIZE": "200",
    "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_FLUSH_INTERVAL": "1",
}


@contextmanager
def prefect_server() -> Iterator[None]:
    """Flows called inside are recorded by a server that answers. Prefect's own log lines stay off the terminal."""
    os.environ.update(_NO_TELEMETRY)
    with ExitStack() as stack:
        if _configured():
            _import_prefect()
            _check_reachable()
        else:
            stack.enter_context(_private_server())
        yield


def _home() -> Path:
    return Path(os.environ.get("PREFECT_HOME") or "~/.prefect").expanduser()


def _configured() -> bool:
    """Prefect itself is asked, which takes a second, only if one of the files that it reads might name a server."""
    if os.environ.get("PREFECT_API_URL"):
        return True
    profiles = os.environ.get("PREFECT_PROFILES_PATH") or _home() / "profiles.toml"
    marks = {profiles: b"url", "prefect.toml": b"url", ".env": b"prefect", "pyproject.toml": b"tool.prefect"}
    for path, mark in marks.items():
        with suppress(OSError):
            if mark in Path(path).expanduser().read_bytes().lower():
                return bool(_import_prefect().api.url)
    return False


def _import_prefect() -> Any:
    """Prefect's settings."""
    gc.disable()  # as in the server
    from prefect.settings import get_current_settings

    import tensordrift.flows.compare  # noqa: F401

    gc.freeze()
    gc.enable()
    if "PREFECT_LOGGING_LEVEL" not in os.environ:
        for handler in logging.getLogger().handlers:
            handler.setLevel(logging.CRITICAL)
    return get_current_settings()


def _check_reachable() -> None:
    import httpx
    from prefect.client.orchestration import get_client

    with get_client(sync_client=True) as client:
        try:
            client.request("POST", "/flows/count", json={}).raise_for_status()
        except httpx.HTTPError as error:
            url = urlsplit(str(client.api_url))
            refused = isinstance(error, httpx.HTTPStatusError)
            cause = f"answers {error.response.status_code}" if refused else "cannot be reached"  # type: ignore[attr-defined]
            raise InputError(
                f"The Prefect server at {url.netloc.rpartition('@')[2]}{url.path} {cause}. "
                "Start it, correct PREFECT_API_URL or your profile, or pass --direct."
            ) from error


@contextmanager
def _private_server() -> Iterator[None]:
    secret = f"tensordrift:{secrets.token_urlsafe()}"  # loopback is open to every local user
    with ExitStack() as stack:
        log = stack.enter_context(tempfile.TemporaryFile())
        with _migration_lock():
            with socket.create_server(("127.0.0.1", 0)) as listener:
                url = f"http://127.0.0.1:{listener.getsockname()[1]}/api"
                stack.enter_context(_process(listener, secret, log))
            # Proxies in the environment must not be handed our loopback traffic.
            os.environ["no_proxy"] = f"127.0.0.1,{os.environ.get('no_proxy') or os.environ.get('NO_PROXY', '')}"
            _import_prefect()
            # The server needs a few seconds more. Use them for what the run would otherwise wait for.
            from tensordrift.pipeline.workers import spares

            stack.enter_context(spares(2))
            import_module("fastapi.encoders")
            _await(url, log)
        from prefect.settings import PREFECT_API_AUTH_STRING, PREFECT_API_KEY, PREFECT_API_URL, temporary_settings

        stack.enter_context(
            temporary_settings(
                {PREFECT_API_URL: url, PREFECT_API_AUTH_STRING: secret}, restore_defaults=[PREFECT_API_KEY]
            )
        )
        stack.callback(_flush)
        yield


@contextmanager
def _migration_lock() -> Iterator[None]:
    """Two servers that create the same database at once would race."""
    try:
        _home().mkdir(parents=True, exist_ok=True, mode=0o700)
        lock = (_home() / "tensordrift.lock").open("a")
    except OSError as error:
        raise InputError(f"Prefect cannot write to {_home()}. Set PREFECT_HOME, or pass --direct.") from error
    with lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


@contextmanager
def _process(listener: socket.socket, secret: str, log: IO[bytes]) -> Iterator[None]:
    command = [sys.executable, "-P", "-m", "tensordrift.flows.private_server", str(listener.fileno())]
    environment = os.environ | _PRIVATE_SERVER | {"PREFECT_SERVER_API_AUTH_STRING": secret}
    # In a session of its own, so that Ctrl-C reaches it only after we have recorded the interruption.
    with subprocess.Popen(
        command,
        env=environment,
        pass_fds=[listener.fileno()],
        stdin=subprocess.PIPE,
        stdout=log,
        stderr=log,
        start_new_session=True,
    ):
        yield


def _await(url: str, log: IO[bytes]) -> None:
    """The socket is listening already, so one request waits for the server, or fails with it."""
    import httpx

    try:
        httpx.get(f"{url}/health", timeout=_START_SECONDS, trust_env=False, verify=False).raise_for_status()
    except httpx.HTTPError as error:
        log.seek(0)
        last_words = " ".join(log.read().decode(errors="replace").strip().splitlines()[-4:])
        raise InputError(
            f"The private Prefect server did not start: {last_words or error}\n"
            f"Its database is in {_home()}. Set PREFECT_HOME to another folder, or pass --direct."
        ) from error


def _flush() -> None:
    """Task states reach the database late, as events. Wait until every task that ran is there, and has ended."""
    import httpx
    from prefect.client.orchestration import get_client
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker

    from tensordrift.tasks.policy import ENDED

    EventsWorker.drain_all()
    APILogWorker.drain_all()
    deadline = time.monotonic() + _FLUSH_SECONDS
    ended = {
        "id": {"any_": [str(task_run) for task_run in ENDED]},
        "state": {"type": {"any_": ["COMPLETED", "FAILED"]}},
    }
    with suppress(httpx.HTTPError), get_client(sync_client=True) as client:
        while ENDED and time.monotonic() < deadline:
            if client.request("POST", "/task_runs/count", json={"task_runs": ended}).json() >= len(ENDED):
                return
            time.sleep(0.05)
