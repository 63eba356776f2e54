"""What is worth trying again. Prefect's tasks and the direct runner share this policy."""

import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from tensordrift.errors import WorkerLostError

T = TypeVar("T")

TRANSIENT = (OSError, WorkerLostError)


def retrying(delays: Sequence[float], stage: Callable[..., T], *arguments: Any) -> T:
    """Call a stage until it works. Its last argument says whether this is its last attempt."""
    for delay in delays:
        try:
            return stage(*arguments, False)
        except TRANSIENT:
            time.sleep(delay)
    return stage(*arguments, True)
