"""A store's reports over HTTP, behind the password of `tensordrift serve`."""

import base64
import hmac
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import uvicorn
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import PlainTextResponse, RedirectResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from tensordrift.errors import InputError

_HEADERS = {
    # A page gets an origin of its own. Whoever can write to the store must not reach Prefect's API through a reader.
    "Content-Security-Policy": "sandbox allow-scripts",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def with_reports(store: str, secret: str, others: ASGIApp | None = None) -> ASGIApp:
    """Return an app that serves the store's folder `reports` under /reports/, and leaves other paths to `others`."""
    expected = b"Basic " + base64.b64encode(secret.encode())

    def send_file(request: Request) -> Response:
        if not hmac.compare_digest(request.headers.get("authorization", "").encode("latin-1"), expected):
            asking = {"WWW-Authenticate": 'Basic realm="tensordrift", charset="UTF-8"'}
            return PlainTextResponse("Give the user and the password of `tensordrift serve`.", 401, asking)
        return _file(store, request.path_params["name"] or "index.html")

    to_overview = RedirectResponse("/reports/")
    own = Starlette(routes=[Route("/reports/{name:path}", send_file), Route("/", to_overview)])

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        is_ours = scope["type"] == "http" and f"{scope['path']}/".startswith("/reports/")
        await (own if is_ours or not others else others)(scope, receive, send)

    return app


@contextmanager
def serving_reports(listener: socket.socket, store: str, secret: str) -> Iterator[None]:
    """Serve the reports alone, in a thread, for when the Prefect server is not ours."""
    server = uvicorn.Server(uvicorn.Config(with_reports(store, secret), log_config=None, access_log=False))
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
    thread.start()
    try:
        yield
    finally:
        server.should_exit = True
        thread.join(5)


def _file(store: str, name: str) -> Response:
    from tensordrift.store import documents, folders  # not before the server is up

    with suppress(InputError):  # a name that leads out of the folder
        if (content := documents.read(folders.locate(store), f"reports/{name}")) is not None:
            return Response(
                content, headers=_HEADERS, media_type="text/html" if name.endswith(".html") else "text/plain"
            )
    cause = "No night has run yet." if name == "index.html" else "There is no such report. It may have been pruned."
    return PlainTextResponse(cause, 404)
