"""What is worth trying again. Prefect's tasks and direct runs share this policy."""

import time
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import TypeVar

from tensordrift.errors import WorkerLostError

T = TypeVar("T")

TRANSIENT = (OSError, WorkerLostError)
_IS_LAST = ContextVar("is_last_attempt", default=True)


def is_last_attempt() -> bool:
    """Return whether no retry will follow. What fails then should become a row, and not end the run."""
    return _IS_LAST.get()


def attempt(function: Callable[[], T], is_last: bool) -> T:
    """Return the result of one attempt."""
    token = _IS_LAST.set(is_last)
    try:
        return function()
    finally:
        _IS_LAST.reset(token)


def with_retries(function: Callable[[], T], delays: Sequence[float]) -> T:
    """Return the result of the first attempt that meets no transient error."""
    for delay in delays:
        try:
            return attempt(function, is_last=False)
        except TRANSIENT:
            time.sleep(delay)
    return attempt(function, is_last=True)
