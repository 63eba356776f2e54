"""Which Prefect server records a run: the user's, that of `tensordrift serve`, or else a private one for the command.

Prefect's own temporary server is slower to start, and loses task states when it stops. This module imports Prefect
only after starting the server, so that the two load side by side.
"""

import fcntl
import gc
import logging
import os
import secrets
import socket
import tempfile
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from importlib import import_module
from pathlib import Path
from typing import IO, Any
from urllib.parse import urlsplit

from tensordrift import startup
from tensordrift.errors import InputError
from tensordrift.flows.server_process import ServerProcess

_START_SECONDS = 180.0  # a new database on a busy machine
_FLUSH_SECONDS = 60.0
_ANNOUNCEMENT, _PASSWORD = "tensordrift-server.url", "tensordrift-password"  # in Prefect's home
_NO_TELEMETRY = {
    "DO_NOT_TRACK": "1",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
}
_PRIVATE_SERVER = {
    "PREFECT_SERVER_UI_ENABLED": "false",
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
        if _join(stack, _configured_url()):
            stack.enter_context(_spare_workers())
        else:
            stack.enter_context(_private_server())
        from tensordrift.flows.outages import reporting_outages

        with reporting_outages():
            yield


@contextmanager
def lasting_server(host: str, port: int) -> Iterator[Path | None]:
    """As `prefect_server`, but one that we start has the scheduler and the UI, and other commands find it.

    Gives the file that holds its password, if we started it.
    """
    os.environ.update(_NO_TELEMETRY)
    name = {"0.0.0.0": "127.0.0.1", "::": "[::1]"}.get(host, f"[{host}]" if ":" in host else host)
    url = f"http://{name}:{port}/api"
    with ExitStack() as stack:
        configured = _configured_url()
        if _join(stack, None if configured == url else configured):  # a user may have pointed Prefect at us already
            yield None
            return
        with _migration_lock():
            secret = _password()
            log = stack.enter_context((_home() / "tensordrift-server.log").open("w+b"))
            ui = {"PREFECT_SERVER_UI_API_URL": "/api", "PREFECT_SERVER_UI_STATIC_DIRECTORY": str(_home() / "ui")}
            with _listen(host, port) as listener:
                stack.enter_context(closing(ServerProcess(listener, secret, log, ui, "lasting")))
            stack.enter_context(_using(url, secret))
            _await(url, log)
            announcement = stack.enter_context((_home() / _ANNOUNCEMENT).open("w"))
            print(url, file=announcement, flush=True)
            fcntl.flock(announcement, fcntl.LOCK_EX)
        yield _home() / _PASSWORD


def _join(stack: ExitStack, configured: str | None) -> bool:
    """Use a server that is there already, if one is."""
    served = _served_url()
    if served and configured in (None, served):
        stack.enter_context(_using(served, _password()))
    elif configured:
        _import_prefect()
    else:
        return False
    _check_reachable()
    return True


def _served_url() -> str | None:
    """The announcement of `tensordrift serve` counts only while that holds its lock."""
    with suppress(OSError), (_home() / _ANNOUNCEMENT).open() as announcement:
        try:
            fcntl.flock(announcement, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return announcement.read().strip()
    return None


def _password() -> str:
    """Whoever reaches a server that runs flows can run code, and loopback is open to every local user."""
    path = _home() / _PASSWORD
    if not (path.exists() and path.read_text().strip()):
        path.touch(0o600)
        path.write_text(f"tensordrift:{secrets.token_urlsafe()}")
    return path.read_text().strip()


@contextmanager
def _using(url: str, secret: str) -> Iterator[None]:
    # Proxies in the environment must not be handed this machine's own traffic.
    os.environ["no_proxy"] = f"{urlsplit(url).hostname},{os.environ.get('no_proxy') or os.environ.get('NO_PROXY', '')}"
    _import_prefect()
    from prefect.settings import PREFECT_API_AUTH_STRING, PREFECT_API_KEY, PREFECT_API_URL, temporary_settings

    with temporary_settings(
        {PREFECT_API_URL: url, PREFECT_API_AUTH_STRING: secret}, restore_defaults=[PREFECT_API_KEY]
    ):
        yield


def _home() -> Path:
    return Path(os.environ.get("PREFECT_HOME") or "~/.prefect").expanduser()


def _configured_url() -> str | None:
    """Prefect itself is asked, which takes a second, only if one of the files that it reads might name a server."""
    if url := os.environ.get("PREFECT_API_URL"):
        return url
    profiles = os.environ.get("PREFECT_PROFILES_PATH") or _home() / "profiles.toml"
    marks = {profiles: b"url", "prefect.toml": b"url", ".env": b"prefect", "pyproject.toml": b"tool.prefect"}
    for path, mark in marks.items():
        with suppress(OSError):
            if mark in Path(path).expanduser().read_bytes().lower():
                return _import_prefect().api.url or None
    return None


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
            listener = stack.enter_context(_listen("127.0.0.1", 0))
            url = f"http://127.0.0.1:{listener.getsockname()[1]}/api"
            process = stack.enter_context(closing(ServerProcess(listener, secret, log, _PRIVATE_SERVER)))
            stack.enter_context(_using(url, secret))
            # The server needs a few seconds more. Use them for what the run would otherwise wait for.
            stack.enter_context(_spare_workers())
            import_module("fastapi.encoders")
            process.keep_alive()
            _await(url, log)
        stack.callback(_flush)
        yield


def _spare_workers() -> AbstractContextManager[None]:
    from tensordrift.pipeline import budget, workers

    return workers.spares(budget.default_workers())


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
        fcntl.flock(lock, fcntl.LOCK_UN)  # forked workers share it, so closing is not enough


def _listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else "No such host"
        raise InputError(f"Cannot listen on {host}, port {port}: {cause}. Choose another --host or --port.") from error


def _await(url: str, log: IO[bytes]) -> None:
    """The socket is listening already, so one request waits for the server, or fails with it."""
    import httpx

    try:
        httpx.get(f"{url}/health", timeout=_START_SECONDS, trust_env=False, verify=False).raise_for_status()
    except httpx.HTTPError as error:
        log.seek(0)
        last_words = " ".join(log.read().decode(errors="replace").strip().splitlines()[-4:])
        raise InputError(
            f"The Prefect server did not start: {last_words or error}\n"
            f"Its database is in {_home()}. Set PREFECT_HOME to another folder, or pass --direct."
        ) from error


def _flush() -> None:
    """Task states reach the database late, as events. Wait until every task that ran is there, and has ended."""
    import httpx
    from prefect.client.orchestration import get_client
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker

    from tensordrift.tasks.policy import ENDED

    if startup.is_abandoned():
        return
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
