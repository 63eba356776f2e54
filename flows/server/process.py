"""The process of a Prefect server that we start, seen from its parent."""

import os
import socket
import subprocess
import sys
import threading
from typing import IO

from tensordrift.errors import InputError
from tensordrift.flows.server import home

_STARTS = 3
_START_SECONDS = 180.0  # a new database on a busy machine


class ServerProcess:
    def __init__(
        self, listener: socket.socket, secret: str, log: IO[bytes], settings: dict[str, str], *store: str
    ) -> None:
        self._listener, self._log = listener, log
        self._command = [sys.executable, "-P", "-m", "tensordrift.flows.server.private", str(listener.fileno()), *store]
        own = {"PREFECT_SERVER_API_BASE_PATH": "/api", "PREFECT_SERVER_API_AUTH_STRING": secret}
        self._environment = os.environ | settings | own
        self._lock, self._closed = threading.Lock(), False
        self._process = self._start()

    def keep_alive(self) -> None:
        """Start it again if it is killed. Requests wait at the socket meanwhile, which the caller must keep open."""
        threading.Thread(target=self._watch, daemon=True).start()

    def close(self) -> None:
        with self._lock:
            self._closed = True
        self._process.communicate()  # it stops when its standard input closes

    def _start(self) -> "subprocess.Popen[bytes]":
        # In a session of its own, so that Ctrl-C reaches it only after we have recorded the interruption.
        return subprocess.Popen(
            self._command,
            env=self._environment,
            pass_fds=[self._listener.fileno()],
            stdin=subprocess.PIPE,
            stdout=self._log,
            stderr=self._log,
            start_new_session=True,
        )

    def _watch(self) -> None:
        for start in range(1, _STARTS + 1):
            was_killed = self._process.wait() < 0
            with self._lock:
                if self._closed:
                    return
                if not was_killed or start == _STARTS:
                    break
                self._process = self._start()
        self._listener.shutdown(socket.SHUT_RDWR)  # so that requests fail, and do not wait


def listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else "No such host"
        raise InputError(f"Cannot listen on {host}, port {port}: {cause}. Choose another --host or --port.") from error


def address(host: str, port: int) -> str:
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def await_health(url: str, log: IO[bytes]) -> None:
    """The socket is listening already, so one request waits for the server, or fails with it."""
    import httpx

    try:
        httpx.get(f"{url}/health", timeout=_START_SECONDS, trust_env=False, verify=False).raise_for_status()
    except httpx.HTTPError as error:
        log.seek(0)
        last_words = " ".join(log.read().decode(errors="replace").strip().splitlines()[-4:])
        raise InputError(
            f"The Prefect server did not start: {last_words or error}\n"
            f"Its database is in {home.folder()}. Set PREFECT_HOME to another folder, or pass --direct."
        ) from error
