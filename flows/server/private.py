"""The process of a Prefect server that we start: `python -m tensordrift.flows.server.private SOCKET [lasting]`.

It serves a socket that its parent has bound, and stops when its standard input closes, so it cannot outlive even a
parent that is killed. A lasting one also runs the scheduler and the UI.
"""

import gc
import os
import sys
import threading

_GRACE_SECONDS = 5.0
_USED = ("/flows", "/flow_runs", "/task_runs", "/artifacts", "/logs", "/events", "/admin", "")


def serve(descriptor: int, lasting: bool) -> None:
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
    app = api.create_app(ephemeral=not lasting)
    server = uvicorn.Server(uvicorn.Config(app, log_level="error", access_log=False, ws="auto"))
    gc.freeze()
    gc.enable()

    def stop_with_parent() -> None:
        sys.stdin.read()
        server.should_exit = True
        threading.Event().wait(_GRACE_SECONDS)
        os._exit(0)

    threading.Thread(target=stop_with_parent, daemon=True).start()
    server.run([socket.socket(fileno=descriptor)])
    os._exit(0)  # the database is closed, and tearing down the interpreter takes a second


if __name__ == "__main__":
    serve(int(sys.argv[1]), "lasting" in sys.argv)
