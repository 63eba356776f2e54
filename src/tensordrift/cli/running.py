"""Running a request: directly, or as a flow on a Prefect server."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any, TypeVar

from tensordrift import startup

T = TypeVar("T")


@contextmanager
def running(flow: str, directly: Callable[..., T], *request: Any, direct: bool) -> Iterator[T]:
    """Yield the result. A private server then takes a moment more, to record the last states.

    The flow goes by its module's name, as it is imported only once the server is starting.
    """
    if direct:
        startup.spare_pandas()
        yield directly(*request)
        return
    from tensordrift.flows.server.choosing import prefect_server

    with prefect_server():
        yield import_module(f"tensordrift.flows.{flow}").run_request(*request)
