"""How a function becomes one of our flows."""

from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from prefect import Flow
from pydantic_core import to_jsonable_python

P = ParamSpec("P")
T = TypeVar("T")


class _PlainFlow(Flow[P, T]):
    def serialize_parameters(self, parameters: dict[str, Any]) -> dict[str, Any]:
        """Ours are plain values. Prefect would import FastAPI for them, which takes a tenth of a short run."""
        return {name: to_jsonable_python(value, fallback=repr) for name, value in parameters.items()}


def flow(name: str, run_name: str | None = None) -> Callable[[Callable[P, T]], Flow[P, T]]:
    """A result is in the store, so Prefect keeps none."""
    return lambda function: _PlainFlow(function, f"tensordrift-{name}", flow_run_name=run_name, persist_result=False)
