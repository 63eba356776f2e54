"""Telling people, through Apprise, that a job has begun to fail or has recovered: once, not every night."""

import hashlib
import json
import logging
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from tensordrift.errors import InputError
from tensordrift.pipeline.nightly.suite import Suite
from tensordrift.reports.nights import Night, Outcome, message
from tensordrift.store import documents


def notify(suite: Suite, store: Path, night: Night) -> list[str]:
    """Return a warning for each address that could not be told of a change. It is tried again on the next night."""
    if night.outcome is Outcome.NO_NEW_DUMP or not suite.notify:
        return []
    name = f"jobs/{night.job}/notified.json"
    told: dict[str, list[str]] = {}  # by address: the troubles that it has heard of since the last pass
    with suppress(ValueError):
        told = TypeAdapter(dict[str, list[str]]).validate_python(json.loads(documents.read(store, name) or "{}"))
    trouble, warnings = _trouble(night), []
    for number, address in enumerate(suite.notify):
        key = hashlib.sha256(address.encode()).hexdigest()  # an address may hold a secret
        heard = told.get(key, [])
        try:
            filled = _expanded(address)  # every night, so that a variable is missed before a failure needs it
            if trouble not in heard and (trouble or heard):
                _send(filled, night)
                told[key] = [*heard, trouble] if trouble else []
        except InputError as error:
            warnings.append(f"Nothing was sent to notify[{number}] of {suite.path}: {error}")
    documents.write(store, name, json.dumps(told))
    return warnings


def _trouble(night: Night) -> str | None:
    """What makes a failure the same one as before."""
    if night.summary and night.culprit:
        return f"{night.culprit} against {night.summary.golden}"
    return None if night.outcome is Outcome.PASS else night.outcome


def _send(address: str, night: Night) -> None:
    from apprise import Apprise

    logging.getLogger("apprise").disabled = True  # it quotes the address
    service: Any = Apprise()
    if not service.add(address):
        raise InputError("it is not an address that Apprise knows, such as json://HOST/PATH or mailto://...")
    title, body = message(night)
    kind = "success" if night.outcome is Outcome.PASS else "failure"
    if not service.notify(body, title, notify_type=kind, body_format="text"):
        raise InputError("the service cannot be reached, or refused it. `apprise -vv -b test ADDRESS` shows which.")


def _expanded(address: str) -> str:
    try:
        return re.sub(r"\$\{(\w+)\}", lambda found: os.environ[found[1]], address)
    except KeyError as error:
        raise InputError(f"the environment variable {error} is not set.") from error
