"""Which Prefect server records a run: the user's, that of `tensordrift serve`, or else a private one for the command.

Prefect's own temporary server is slower to start, and loses task states when it stops. Ours starts before Prefect is
imported here, so that the two load side by side.
"""

import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from importlib import import_module

from tensordrift import startup
from tensordrift.flows.server import connection, home
from tensordrift.flows.server.process import ServerProcess, address, await_health, listen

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
}


@contextmanager
def prefect_server() -> Iterator[None]:
    """Connect to a server that records the flows called inside. Prefect's own log lines stay off the terminal."""
    os.environ.update(_NO_TELEMETRY)
    configured, served = connection.configured_url(), home.served_url()
    with ExitStack() as stack:
        if configured or served:
            _fork_workers(stack)
            _join(stack, configured, served)
        else:
            _start_private(stack)
        from tensordrift.flows.server.outages import reporting_outages

        with reporting_outages():
            yield


@contextmanager
def lasting_server(host: str, port: int, store: str) -> Iterator[bool]:
    """Yield whether we started the server, as none was there already.

    One that we start has the scheduler, the UI and the store's reports, and other commands find it.
    """
    os.environ.update(_NO_TELEMETRY)
    url = address({"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host), port) + "/api"
    configured, served = connection.configured_url(), home.served_url()
    if configured == url:  # a user may have pointed Prefect at us already
        configured = None
    with ExitStack() as stack:
        if configured or served:
            _join(stack, configured, served)
            yield False
            return
        with home.migration_lock():
            secret = home.password()
            log = stack.enter_context((home.folder() / "tensordrift-server.log").open("w+b"))
            ui = {"PREFECT_SERVER_UI_API_URL": "/api", "PREFECT_SERVER_UI_STATIC_DIRECTORY": str(home.folder() / "ui")}
            with listen(host, port) as listener:
                stack.enter_context(closing(ServerProcess(listener, secret, log, ui, store)))
            stack.enter_context(connection.using(url, secret))
            await_health(url, log)
            stack.enter_context(home.announcing(url))
        yield True


def _join(stack: ExitStack, configured: str | None, served: str | None) -> None:
    if served and configured in (None, served):
        stack.enter_context(connection.using(served, home.password()))
    stack.enter_context(connection.connected())


def _start_private(stack: ExitStack) -> None:
    secret, log = home.new_secret(), stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    with home.migration_lock():
        listener = stack.enter_context(listen("127.0.0.1", 0))
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/api"
        process = stack.enter_context(closing(ServerProcess(listener, secret, log, _PRIVATE_SERVER)))
        _fork_workers(stack)
        stack.enter_context(connection.using(url, secret))
        import_module("tensordrift.flows.compare")  # the server needs a while yet
        process.keep_alive()
        await_health(url, log)
    stack.callback(connection.flush)


def _fork_workers(stack: ExitStack) -> None:
    """Fork the workers with the library loaded, and if possible before Prefect is, so that they are small and ready."""
    startup.spare_pandas()
    from tensordrift.pipeline import compare, run  # noqa: F401
    from tensordrift.runtime import budget, workers

    stack.enter_context(workers.spares(budget.default_workers(), run.WORKERS_IMPORT))
