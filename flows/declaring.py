"""How a function becomes one of our flows, and how it opens its run."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any, ParamSpec, TypeVar

from prefect import Flow
from prefect.runtime import flow_run
from pydantic_core import to_jsonable_python

from tensordrift.errors import InputError, NoNewDumpError
from tensordrift.flows.server.outages import keep_result
from tensordrift.flows.states import state_of
from tensordrift.pipeline.request import Request
from tensordrift.pipeline.run import Run, open_run
from tensordrift.tasks.artifacts import progress, show_name
from tensordrift.vocabulary import Side

P = ParamSpec("P")
T = TypeVar("T")


class _PlainFlow(Flow[P, T]):
    def serialize_parameters(self, parameters: dict[str, Any]) -> dict[str, Any]:
        """Return the parameters as JSON. Prefect would import FastAPI for that, which takes a tenth of a short run."""
        return {name: to_jsonable_python(value, fallback=repr) for name, value in parameters.items()}


def flow(name: str, run_name: str | None = None) -> Callable[[Callable[P, T]], Flow[P, T]]:
    """Return Prefect's decorator. The flow's state tells its verdict. Its result is in the store, not in Prefect."""

    def declare(function: Callable[P, T]) -> Flow[P, T]:
        @wraps(function)
        def ending(*arguments: P.args, **keywords: P.kwargs) -> Any:
            keep_result(result := function(*arguments, **keywords))
            return state_of(result)

        return _PlainFlow(ending, f"tensordrift-{name}", flow_run_name=run_name, persist_result=False)

    return declare


@contextmanager
def open_flow_run(request: Request) -> Iterator[Run]:
    """Yield a run, with its workers and its scratch folder, that shows its name, labels and progress in Prefect."""
    with open_run(request, flow_run.get_id(), progress) as run:
        show_name(request.name or run.id, request.labels)
        yield run
    if captured := run.setups.get(Side.TARGET):
        show_name(request.name or run.id, {**captured.labels, **request.labels})


def _without_foreseen_tracebacks(record: logging.LogRecord) -> bool:
    """Return True, so that the line is logged. Bad input has a message for users, which a traceback would bury."""
    if record.exc_info and isinstance(error := record.exc_info[1], InputError | NoNewDumpError | KeyboardInterrupt):
        record.msg, record.args, record.exc_info = "%s", (str(error) or "Interrupted.",), None
    return True


for _logger in ("prefect.engine", "prefect.flow_runs", "prefect.task_runs"):
    logging.getLogger(_logger).addFilter(_without_foreseen_tracebacks)
