"""Taking turns among hosts, processes and threads, with no locks and no common clock.

Whoever wants the turn writes a ticket, and has the turn if the folder then holds no other. Its holder keeps rewriting
it, so a ticket that stays the same for long, by the clock of whoever waits, was left behind.
"""

import random
import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from tensordrift import startup
from tensordrift.errors import InputError
from tensordrift.store import documents, owners

RENEWAL_SECONDS, EXPIRY_SECONDS = 10.0, 300.0
_LONGEST_PAUSE = 2.0


@contextmanager
def turn(store: Path, folder: str) -> Iterator[None]:
    """Wait for the turn that one of the store's folders stands for, and hold it."""
    ticket, is_over = f"{folder}/{secrets.token_hex(6)}{owners.this_process()}", threading.Event()
    with ExitStack() as stack:
        stack.callback(_give_back, store, ticket)
        _take(store, folder, ticket)
        renewing = threading.Thread(target=_renew, name=startup.LOCK_FREE, args=(store, ticket, is_over), daemon=True)
        renewing.start()
        stack.callback(renewing.join)
        stack.callback(is_over.set)
        yield


def _take(store: Path, folder: str, ticket: str) -> None:
    first_seen: dict[tuple[str, bytes | None], float] = {}
    pause = 0.02
    while True:
        documents.write(store, ticket, "")
        others = [name for name in documents.names(store, folder) if name != ticket]
        if not others:
            return
        documents.remove(store, ticket)
        while others:
            for name in others:
                since = first_seen.setdefault((name, documents.read(store, name)), time.monotonic())
                if owners.has_ended(name) or time.monotonic() - since > EXPIRY_SECONDS:
                    documents.remove(store, name)
            time.sleep(random.uniform(0, pause := min(2 * pause, _LONGEST_PAUSE)))
            others = documents.names(store, folder)


def _renew(store: Path, ticket: str, is_over: threading.Event) -> None:
    while not is_over.wait(RENEWAL_SECONDS):
        with suppress(InputError):
            documents.write(store, ticket, secrets.token_hex(6))


def _give_back(store: Path, ticket: str) -> None:
    with suppress(InputError, OSError):  # it will expire
        documents.remove(store, ticket)
