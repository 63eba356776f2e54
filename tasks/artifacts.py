"""What a run shows in Prefect's UI: its name and tags, its progress and its summary."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import httpx
from prefect.artifacts import create_markdown_artifact, create_progress_artifact, update_progress_artifact
from prefect.context import FlowRunContext
from prefect.logging import get_run_logger
from prefect.runtime import flow_run

from tensordrift.reports.console import printable
from tensordrift.reports.markdown import as_markdown
from tensordrift.reports.progress import READING, Advance, terminal_progress
from tensordrift.reports.summary import Summary

_UPDATE_SECONDS = 1.0  # an update is a blocking request
_GATEWAY_ERRORS = (502, 503, 504)  # from a proxy whose server is down
_UNHEARD: set[str | None] = set()  # the flow runs whose server has stopped answering


@contextmanager
def progress(what: str, total: int) -> Iterator[Advance]:
    """Yield a function that advances the terminal and, for reading, an artifact. A short run makes one request."""
    created, done, sent = None, 0, time.monotonic()

    def send(percent: float) -> None:
        nonlocal created
        if what != READING:
            return
        if created:
            best_effort(update_progress_artifact, created, percent)
        else:
            created = best_effort(create_progress_artifact, percent, "tensordrift-progress", "Bytes read")

    with terminal_progress(what, total) as draw:

        def advance(size: int) -> None:
            nonlocal done, sent
            draw(size)
            done += size
            if done < total and time.monotonic() - sent >= _UPDATE_SECONDS:
                send(100 * done / total)
                sent = time.monotonic()

        yield advance
    send(100.0)


def show_name(name: str, labels: Mapping[str, str]) -> None:
    """Give the flow run this name, and a tag `key=value` for each label beside the tags that it has."""
    context = FlowRunContext.get()
    assert context
    assert context.flow_run
    run, name = context.flow_run, printable(name)
    tags = list(dict.fromkeys([*run.tags, *(printable(f"{key}={value}") for key, value in labels.items())]))
    if (name, tags) != (run.name, run.tags):
        run.name, run.tags = name, tags
        best_effort(context.client.update_flow_run, run.id, name=name, tags=tags)


def show_summary(summary: Summary) -> None:
    verdict = summary.verdict.value
    best_effort(create_markdown_artifact, as_markdown(summary), key="tensordrift-summary", description=verdict)


def best_effort(request: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """Return the request's result, or None if the server does not take it. That is no reason to lose a run."""
    if flow_run.get_id() in _UNHEARD:
        return None
    try:
        return request(*arguments, **keywords)
    except httpx.HTTPError as error:
        if is_outage(error):
            _UNHEARD.add(flow_run.get_id())
        get_run_logger().warning("Prefect did not record something that it was to show: %s", error)
        return None


def is_outage(error: httpx.HTTPError) -> bool:
    """Return whether the server is out of reach, as opposed to refusing this one request."""
    if isinstance(error, httpx.HTTPStatusError):
        return error.response.status_code in _GATEWAY_ERRORS
    return isinstance(error, httpx.TransportError)
