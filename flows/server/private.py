"""The process of a Prefect server that we start: `python -m tensordrift.flows.server.private SOCKET [STORE]`.

It serves a socket that its parent has bound, and stops when its standard input closes, so it cannot outlive even a
parent that is killed. Given a store, it is a lasting one, which also has the scheduler, the UI and the store's reports.
"""

import gc
import logging
import os
import re
import sys
import threading
from typing import Any

_GRACE_SECONDS = 5.0
_FLUSH_SECONDS = 0.1  # a command ends only once its tasks are recorded. Prefect's setting takes whole seconds
_USED = re.compile(
    r"GET /(admin/(version|storage)|csrf-token|flow(_run)?s/{id:uuid})|PATCH /(flow_runs|artifacts)/{id:uuid}"
    r"|POST /((flows|flow_runs|artifacts|logs)/|flow_runs/{id:uuid}/set_state|task_runs/count)|WS /events/in"
)


def serve(descriptor: int, store: str | None = None) -> None:
    servers: list[Any] = []
    threading.Thread(target=_stop_with_parent, args=(servers,), daemon=True).start()
    gc.disable()  # collecting during these imports takes a third of the start
    import socket

    import uvicorn
    from fastapi import APIRouter
    from prefect.logging import configuration
    from prefect.server.api import server as api
    from prefect.server.services import task_run_recorder as recorder
    from prefect.settings import Settings

    # Each of these serialises all settings, in two seconds together. One keys a cache of apps, and we make one app;
    # the other styles a log that nobody reads.
    Settings.hash_key = lambda self: "private"  # type: ignore[method-assign]
    configuration.setup_logging = lambda incremental=None: {}
    if not store:
        # A router is prepared when a request first passes it, so the routes that a run uses also go into a first one.
        used = APIRouter()
        used.routes += [route for router in api.API_ROUTERS for route in router.routes if _is_used(route)]
        api.API_ROUTERS = (used, *api.API_ROUTERS)  # type: ignore[assignment]
        consumer: Any = recorder.consumer
        recorder.consumer = lambda **options: consumer(**options | {"flush_every": _FLUSH_SECONDS})
    app: Any = api.create_app(ephemeral=not store)
    if store:
        from tensordrift.flows.server.pages import with_reports

        app = with_reports(store, os.environ["PREFECT_SERVER_API_AUTH_STRING"], app)
    server = uvicorn.Server(uvicorn.Config(app, log_level="error", access_log=False, ws="auto"))
    gc.freeze()
    gc.enable()
    servers.append(server)
    server.run([socket.socket(fileno=descriptor)])
    os._exit(0)  # the database is closed, and tearing down the interpreter takes a second


def _is_used(route: Any) -> bool:
    return any(_USED.fullmatch(f"{method} {route.path}") for method in getattr(route, "methods", ["WS"]))


def _stop_with_parent(servers: list[Any]) -> None:
    """End this process once standard input closes: at once while it imports, or else in good order."""
    os.read(0, 1)
    if servers:
        servers[0].should_exit = True
        # Alembic logs before each migration, which is a safe moment. Half of one would spoil the database.
        migrations = logging.getLogger("alembic.runtime.migration")
        migrations.addFilter(lambda _: os._exit(0))
        migrations.setLevel(logging.INFO)
        threading.Event().wait(_GRACE_SECONDS)
    os._exit(0)


if __name__ == "__main__":
    serve(int(sys.argv[1]), *sys.argv[2:])
