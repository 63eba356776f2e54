"""The process of a Prefect server that we start, seen from its parent."""

import os
import socket
import subprocess
import sys
import threading
from typing import IO

_STARTS = 3


class ServerProcess:
    def __init__(
        self, listener: socket.socket, secret: str, log: IO[bytes], settings: dict[str, str], *mode: str
    ) -> None:
        self._listener, self._log = listener, log
        self._command = [sys.executable, "-P", "-m", "tensordrift.flows.private_server", str(listener.fileno()), *mode]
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
