"""The process of a Prefect server that we start: `python -m tensordrift.flows.server.private SOCKET [STORE]`.

It serves a socket that its parent has bound, and stops when its standard input closes, so it cannot outlive even a
parent that is killed. Given a store, it is a lasting one, which also has the scheduler, the UI and the store's reports.
"""

import gc
import logging
import os
import sys
import threading
from typing import Any

_GRACE_SECONDS = 5.0
_USED = ("/flows", "/flow_runs", "/task_runs", "/artifacts", "/logs", "/events", "/admin", "")


def serve(descriptor: int, store: str | None = None) -> None:
    servers: list[Any] = []
    threading.Thread(target=_stop_with_parent, args=(servers,), daemon=True).start()
    gc.disable()  # collecting during these imports takes a third of the start
    import socket

    import uvicorn
    from prefect.logging import configuration
    from prefect.server.api import server as api
    from prefect.settings import Settings

    # Each of these serialises all settings, in two seconds together. One keys a cache of apps, and we make one app;
    # the other styles a log that nobody reads.
    Settings.hash_key = lambda self: "private"  # type: ignore[method-assign]
    configuration.setup_logging = lambda incremental=None: {}
    # A route is prepared when a request first passes it, so those that a run uses go first.
    api.API_ROUTERS = sorted(api.API_ROUTERS, key=lambda router: router.prefix not in _USED)  # type: ignore[assignment]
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
