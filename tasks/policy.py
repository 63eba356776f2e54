"""How a stage becomes a Prefect task: its name, no caching, and which failures are retried."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any, ParamSpec, TypeVar
from uuid import UUID

from prefect import State, Task
from prefect.cache_policies import NO_CACHE
from prefect.context import TaskRunContext

from tensordrift.runtime import retries

P = ParamSpec("P")
T = TypeVar("T")

ENDED: set[UUID] = set()  # the task runs of this process, which a private server must record before it stops


def task(name: str, *, suffix: str = "", retried: bool = False) -> Callable[[Callable[P, T]], Task[P, T]]:
    """Return Prefect's decorator, with no cache: results are paths into a scratch folder, and would be stale.

    `suffix` tells the runs of one task apart, by its arguments.
    A `retried` task takes a run first. It is retried after an I/O error or a dead worker, as that run's settings say.
    """
    return lambda function: (_RetriedTask if retried else Task)(
        _as_attempt(function),
        name=name,
        task_run_name=f"{name} {suffix}".strip(),
        cache_policy=NO_CACHE,
        persist_result=False,
    )


class _RetriedTask(Task[P, T]):
    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        delays = list(arguments[0].settings.resources.retry_delays_seconds)
        plain = self.with_options(
            retries=len(delays), retry_delay_seconds=delays or 0, retry_condition_fn=_is_transient
        )
        return plain(*arguments, **keywords)


def _is_transient(_task: Any, _task_run: Any, state: State[Any]) -> bool:
    return isinstance(state.data, retries.TRANSIENT)


def _as_attempt(function: Callable[P, T]) -> Callable[P, T]:
    """Return the function, which now knows its last attempt and notes its end. State hooks would clutter the log."""

    @wraps(function)
    def attempt(*arguments: P.args, **keywords: P.kwargs) -> T:
        context = TaskRunContext.get()
        assert context
        is_last = context.task_run.run_count > context.task.retries
        try:
            result = retries.attempt(partial(function, *arguments, **keywords), is_last)
        except Exception as error:
            if is_last or not isinstance(error, retries.TRANSIENT):
                ENDED.add(context.task_run.id)
            raise
        ENDED.add(context.task_run.id)
        return result

    return attempt
