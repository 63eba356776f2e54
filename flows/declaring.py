"""How a function becomes one of our flows, and how it opens its run."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, ParamSpec, TypeVar

from prefect import Flow
from prefect.runtime import flow_run
from pydantic_core import to_jsonable_python

from tensordrift.pipeline.request import Request
from tensordrift.pipeline.run import Run, open_run
from tensordrift.tasks.artifacts import progress

P = ParamSpec("P")
T = TypeVar("T")


class _PlainFlow(Flow[P, T]):
    def serialize_parameters(self, parameters: dict[str, Any]) -> dict[str, Any]:
        """Return the parameters as JSON. Prefect would import FastAPI for that, which takes a tenth of a short run."""
        return {name: to_jsonable_python(value, fallback=repr) for name, value in parameters.items()}


def flow(name: str, run_name: str | None = None) -> Callable[[Callable[P, T]], Flow[P, T]]:
    """Return Prefect's decorator. A result is in the store, so Prefect keeps none."""
    return lambda function: _PlainFlow(function, f"tensordrift-{name}", flow_run_name=run_name, persist_result=False)


def open_flow_run(request: Request) -> AbstractContextManager[Run]:
    """Return a run, with its workers and its scratch folder, that shows its progress in Prefect."""
    return open_run(request, flow_run.get_id(), progress)
