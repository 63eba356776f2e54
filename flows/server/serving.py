"""One process that holds a suite's schedule, and runs every flow that is asked for in Prefect's UI."""

import shlex
import socket
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any
from zoneinfo import ZoneInfo

from tensordrift.errors import InputError
from tensordrift.flows.server import home
from tensordrift.flows.server.choosing import lasting_server
from tensordrift.flows.server.process import address, listen
from tensordrift.reports.console import warn

ON_REQUEST = ("compare", "check", "checkpoint", "convert", "merge")  # as in prefect.yaml


def serve_suite(parameters: dict[str, Any], cron: str, timezone: str, host: str, port: int) -> None:
    """Serve the flows until stopped. Stopping pauses the schedule, so that no nights pile up meanwhile."""
    store, password = parameters["store"], home.folder() / home.PASSWORD
    with lasting_server(host, port, store) as is_ours, _reports(host, port, store, is_ours) as reports:
        home.keep_suite(parameters["suite"])
        from prefect import serve
        from prefect.settings import get_current_settings

        name = Path(parameters["suite"]).stem
        nightly = _deployment("nightly", name, parameters, schedules=[_schedule(cron, timezone)], concurrency_limit=1)
        others = [_deployment(flow, flow, {"store": parameters["store"]}) for flow in ON_REQUEST]
        url = str(get_current_settings().api.url)
        print(f"Running {parameters['suite']} at {cron!r} ({timezone}), into {parameters['store']}. Ctrl-C stops it.")
        if is_ours:
            print(f"Prefect's UI: {url.removesuffix('/api')}  (the password is in {password})")
            secret = f"$(cat {shlex.quote(str(password))})"
            print(f'For `prefect` commands: export PREFECT_API_URL={url} PREFECT_API_AUTH_STRING="{secret}"')
        else:
            print("The schedule is on the Prefect server that was already there.")
        if reports:
            print(f"The reports: {reports}/  (the user and the password are in {password}, around the colon)")
        sys.stdout.flush()
        serve(nightly, *others, print_starting_message=False)


@contextmanager
def _reports(host: str, port: int, store: str, is_served: bool) -> Iterator[str | None]:
    """Yield the address of the store's reports, to which nights then link. A thread serves them if need be."""
    with ExitStack() as stack:
        url = home.served_url(store)  # by another `serve`
        if not url:
            try:
                if not is_served:
                    from tensordrift.flows.server.pages import serving_reports

                    stack.enter_context(
                        serving_reports(stack.enter_context(listen(host, port)), store, home.password())
                    )
                url = address(socket.getfqdn() if host in ("0.0.0.0", "::") else host, port) + "/reports"
                stack.enter_context(home.announcing(url, store))
            except InputError as error:
                warn(f"The reports are not served. {error}")
        yield url


def _deployment(flow: str, name: str, parameters: dict[str, Any], **options: Any) -> Any:
    from prefect.types.entrypoint import EntrypointType

    function = getattr(import_module(f"tensordrift.flows.{flow}"), flow)
    parameters = {key: value for key, value in parameters.items() if key in function.parameters.properties}
    return function.to_deployment(name, parameters=parameters, entrypoint_type=EntrypointType.MODULE_PATH, **options)


def _schedule(cron: str, timezone: str) -> Any:
    from prefect.client.schemas.schedules import CronSchedule

    try:
        ZoneInfo(timezone)
    except (ValueError, KeyError, OSError) as error:
        raise InputError(f"--timezone {timezone!r} is not known. Give a name such as Europe/Paris.") from error
    try:
        return CronSchedule(cron=cron, timezone=timezone)
    except ValueError as error:
        raise InputError(f'--cron {cron!r} is not valid. Give five fields, such as "0 2 * * *".') from error
