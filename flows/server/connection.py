"""This process as a client of a Prefect server. Prefect is imported only when it is needed, as that takes a second."""

import gc
import logging
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib import import_module
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from tensordrift import startup
from tensordrift.errors import InputError
from tensordrift.flows.server import home

_FLUSH_SECONDS = 60.0


def configured_url() -> str | None:
    """Return the user's server, if any. Prefect takes a second, so it is asked only if its files might name one."""
    if url := os.environ.get("PREFECT_API_URL"):
        return url
    profiles = os.environ.get("PREFECT_PROFILES_PATH") or home.folder() / "profiles.toml"
    marks = {profiles: b"url", "prefect.toml": b"url", ".env": b"prefect", "pyproject.toml": b"tool.prefect"}
    for path, mark in marks.items():
        with suppress(OSError):
            if mark in Path(path).expanduser().read_bytes().lower():
                return import_prefect().api.url or None
    return None


def import_prefect() -> Any:
    """Return Prefect's settings, once it is imported."""
    gc.disable()  # as in the server
    import_module("prefect.main")  # sets up its logging
    from prefect.settings import get_current_settings

    gc.freeze()
    gc.enable()
    if "PREFECT_LOGGING_LEVEL" not in os.environ:
        for handler in logging.getLogger().handlers:
            handler.setLevel(logging.CRITICAL)
    return get_current_settings()


@contextmanager
def using(url: str, secret: str) -> Iterator[None]:
    # Proxies in the environment must not be handed this machine's own traffic.
    os.environ["no_proxy"] = f"{urlsplit(url).hostname},{os.environ.get('no_proxy') or os.environ.get('NO_PROXY', '')}"
    import_prefect()
    from prefect.settings import PREFECT_API_AUTH_STRING, PREFECT_API_KEY, PREFECT_API_URL, temporary_settings

    with temporary_settings(
        {PREFECT_API_URL: url, PREFECT_API_AUTH_STRING: secret}, restore_defaults=[PREFECT_API_KEY]
    ):
        yield


@contextmanager
def connected() -> Iterator[None]:
    """Check that the server answers. Flows inside use the same client."""
    import_prefect()
    import httpx
    from prefect.context import SyncClientContext

    context = SyncClientContext()
    with ExitStack() as stack:
        try:
            stack.enter_context(context)  # which asks for the server's version
            context.client.request("POST", "/flows/count", json={}).raise_for_status()
        except (httpx.HTTPError, RuntimeError) as error:
            url = urlsplit(str(context.client.api_url))
            raise InputError(
                f"The Prefect server at {url.netloc.rpartition('@')[2]}{url.path} {_trouble(error)}. "
                "Start it, correct PREFECT_API_URL or your profile, or pass --direct."
            ) from error
        yield


def _trouble(error: BaseException) -> str:
    import httpx

    while not isinstance(error, httpx.HTTPError) and error.__cause__:
        error = error.__cause__
    if isinstance(error, httpx.HTTPStatusError):
        return f"answers {error.response.status_code}"
    return "cannot be reached" if isinstance(error, httpx.HTTPError) else f"cannot be used: {str(error).rstrip('.')}"


def flush() -> None:
    """Wait until every task that ran has ended in the database. Their states reach it late, as events."""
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
