"""How a stage becomes a Prefect task: its name, no caching, and which failures are retried."""

from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, TypeVar
from uuid import UUID

from prefect import State, Task
from prefect.cache_policies import NO_CACHE
from prefect.context import TaskRunContext

from tensordrift.pipeline.retries import TRANSIENT
from tensordrift.pipeline.run import Run

P = ParamSpec("P")
T = TypeVar("T")

ENDED: set[UUID] = set()  # the task runs of this process, which a private server must record before it stops


def stage(name: str, run_name: str | None = None) -> Callable[[Callable[P, T]], Task[P, T]]:
    """Results are paths into a scratch folder, so a cached or persisted one would be stale."""
    return lambda function: Task(
        _noting_end(function),
        name=name,
        task_run_name=run_name or name,
        cache_policy=NO_CACHE,
        persist_result=False,
    )


def retried(task: Task[..., T]) -> Callable[..., T]:
    """The task, retried after an I/O error or a dead worker, with the delays of the run's settings."""

    def attempts(run: Run, *arguments: Any) -> T:
        delays = list(run.settings.resources.retry_delays_seconds)
        again = task.with_options(
            retries=len(delays), retry_delay_seconds=delays or 0, retry_condition_fn=_is_transient
        )
        return again(run, *arguments)

    return attempts


def is_last_attempt() -> bool:
    context = TaskRunContext.get()
    return context is None or context.task_run.run_count > context.task.retries


def _is_transient(_task: Any, _task_run: Any, state: State[Any]) -> bool:
    return isinstance(state.data, TRANSIENT)


def _noting_end(function: Callable[P, T]) -> Callable[P, T]:
    """State hooks could do this, but each writes two lines into every task's log."""

    @wraps(function)
    def noting(*arguments: P.args, **keywords: P.kwargs) -> T:
        task_run = {context.task_run.id} if (context := TaskRunContext.get()) else set()
        try:
            result = function(*arguments, **keywords)
        except Exception as error:
            if is_last_attempt() or not isinstance(error, TRANSIENT):
                ENDED.update(task_run)
            raise
        ENDED.update(task_run)
        return result

    return noting
