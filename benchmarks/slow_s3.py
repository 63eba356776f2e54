"""A folder's subfolders as read-only buckets on loopback, with 20 ms added to each request.

moto takes 5 ms of CPU a request, so it would be measured in our place. This has only what reading needs.
"""

import asyncio
import sys
from bisect import bisect_right
from collections import Counter
from pathlib import Path
from urllib.parse import parse_qsl, unquote, urlsplit

DELAY = 0.02
_PAGE = 1000  # keys, as in S3
_ROOT = Path(sys.argv[1])
_SIZES = {str(path.relative_to(_ROOT)): path.stat().st_size for path in _ROOT.rglob("*") if path.is_file()}
_KEYS = sorted(_SIZES)
_SERVED = Counter()


def _listing(bucket: str, query: dict[str, str]) -> bytes:
    prefix = f"{bucket}/{query.get('prefix', '')}"
    first = bisect_right(_KEYS, query.get("continuation-token", prefix))
    keys = [key for key in _KEYS[first : first + _PAGE] if key.startswith(prefix)]
    entries = "".join(
        f'<Contents><Key>{key[len(bucket) + 1 :]}</Key><Size>{_SIZES[key]}</Size><ETag>"1"</ETag>'
        "<LastModified>2026-01-01T00:00:00Z</LastModified></Contents>"
        for key in keys
    )
    token = f"<NextContinuationToken>{keys[-1]}</NextContinuationToken>" if len(keys) == _PAGE else ""
    return f"<ListBucketResult>{entries}{token}</ListBucketResult>".encode()


def _answer(request: str) -> tuple[str, bytes]:
    """Return the status line with the headers, and the body."""
    url = urlsplit(request.split(" ", 2)[1])
    if (key := unquote(url.path[1:])) == "requests":
        return "200 OK", b"%d" % _SERVED.pop("requests", 0)
    _SERVED["requests"] += 1
    if url.query:
        return "200 OK", _listing(key, dict(parse_qsl(url.query)))
    if key not in _SIZES:
        return "404 Not Found", b""
    first, last = map(int, request.partition("range: bytes=")[2].partition("\r")[0].split("-"))
    with open(f"{_ROOT}/{key}", "rb", buffering=0) as file:
        file.seek(first)
        content = file.read(last + 1 - first)
    return f'206 Partial Content\r\nETag: "1"\r\nContent-Range: bytes {first}-{last}/{_SIZES[key]}', content


class _Connection(asyncio.Protocol):
    def connection_made(self, transport: asyncio.Transport) -> None:
        self._transport, self._received = transport, b""

    def data_received(self, data: bytes) -> None:
        self._received += data
        if self._received.endswith(b"\r\n\r\n"):
            (head, body), self._received = _answer(self._received.decode()), b""
            response = f"HTTP/1.1 {head}\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body
            asyncio.get_running_loop().call_later(DELAY, self._transport.write, response)


async def _serve() -> None:
    server = await asyncio.get_running_loop().create_server(_Connection, "127.0.0.1", 0, backlog=1024)
    print(server.sockets[0].getsockname()[1], flush=True)
    await server.serve_forever()


asyncio.run(_serve())
