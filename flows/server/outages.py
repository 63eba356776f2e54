"""When Prefect's server stops answering in the middle of a command."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, cast

import httpx

from tensordrift import startup
from tensordrift.errors import InputError
from tensordrift.pipeline.request import Request
from tensordrift.reports.summary import Summary
from tensordrift.tasks.compare import LATEST

_GONE = "The Prefect server stopped answering"


def run_flow(flow: Callable[..., Any], request: Request) -> Summary:
    """Return the flow's summary, even if the server is lost: stages need none, so the run is still published."""
    settings = request.settings.model_dump(mode="json")
    given = request.arguments() | {"config": settings, "name": request.name, "labels": request.labels}
    LATEST.clear()
    try:
        return cast("Summary", flow(*filter(None, (request.target, request.golden)), str(request.store), **given))
    except httpx.TransportError:
        if not LATEST:
            raise
        startup.abandon()
        print(f"tensordrift: {_GONE}. The run is in the store, but Prefect lacks its end.", file=sys.stderr)
        return LATEST[0]


@contextmanager
def reporting_outages() -> Iterator[None]:
    try:
        yield
    except httpx.TransportError as error:
        startup.abandon()
        raise InputError(f"{_GONE}. `tensordrift runs` lists what was finished. Start it, and run again.") from error
