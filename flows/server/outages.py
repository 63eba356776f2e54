"""When Prefect's server stops answering in the middle of a command."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import httpx

from tensordrift import startup
from tensordrift.errors import InputError
from tensordrift.pipeline.request import Request
from tensordrift.store import documents
from tensordrift.tasks.artifacts import is_outage

T = TypeVar("T")

_GONE = "The Prefect server stopped answering"
_RESULTS: ContextVar[list[Any]] = ContextVar("results")


def run_flow(flow: Callable[..., T], request: Request) -> T:
    """Return the result of a flow that compares or checks dumps, for a request that has been checked."""
    settings = request.settings.model_dump(mode="json")
    given = request.arguments() | {"config": settings, "name": request.name, "labels": request.labels}
    return outlasting(flow, *filter(None, (request.target, request.golden)), documents.location(request.store), **given)


def outlasting(flow: Callable[..., T], *arguments: Any, **keywords: Any) -> T:
    """Return the flow's result, even if the server is lost once it has begun: its steps need none."""
    results: list[T] = []
    token = _RESULTS.set(results)
    try:
        return flow(*arguments, **keywords)
    except httpx.HTTPError as error:
        if not (results and is_outage(error)):
            raise
        startup.abandon()
        print(f"tensordrift: {_GONE}. The work is done, but Prefect lacks its end.", file=sys.stderr)
        return results[-1]
    finally:
        _RESULTS.reset(token)


def keep_result(result: Any) -> None:
    """Note a flow's result for `outlasting`, before its end is sent to the server."""
    _RESULTS.get([]).append(result)


@contextmanager
def reporting_outages() -> Iterator[None]:
    try:
        yield
    except httpx.HTTPError as error:
        if not is_outage(error):
            raise
        startup.abandon()
        raise InputError(f"{_GONE}. `tensordrift runs` lists what was finished. Start it, and run again.") from error
