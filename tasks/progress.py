"""Progress, in the terminal and as a Prefect artifact."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import cast
from uuid import UUID

import httpx
from prefect.artifacts import create_progress_artifact, update_progress_artifact
from prefect.logging import get_run_logger

from tensordrift.reports.progress import Advance, terminal_progress

_UPDATE_SECONDS = 1.0  # an update is a blocking request


@contextmanager
def progress(total: int) -> Iterator[Advance]:
    artifact = cast("UUID", create_progress_artifact(0.0, key="tensordrift-progress", description="Bytes read"))
    done, sent = 0, time.monotonic()

    def send(percent: float) -> None:
        with best_effort():
            update_progress_artifact(artifact, percent)

    with terminal_progress(total) as draw:

        def advance(size: int) -> None:
            nonlocal done, sent
            draw(size)
            done += size
            if done < total and time.monotonic() - sent >= _UPDATE_SECONDS:
                send(100 * done / total)
                sent = time.monotonic()

        yield advance
    send(100.0)


@contextmanager
def best_effort() -> Iterator[None]:
    """An artifact that the server does not take is no reason to lose a run."""
    try:
        yield
    except httpx.HTTPError as error:
        get_run_logger().warning("An artifact was not recorded: %s", error)
