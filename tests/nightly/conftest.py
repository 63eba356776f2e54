import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from tests.browsers import CHROMIUM, Tab, chromium
from tests.nightly.sites import Site


@pytest.fixture
def site(tmp_path, cli):
    return Site(tmp_path / "a [site] 夜", cli)


@pytest.fixture(scope="module")
def browser():
    pytest.importorskip("playwright")
    if not CHROMIUM:
        pytest.skip("needs chromium on PATH")
    with chromium() as opened:
        yield opened


@pytest.fixture(scope="module")
def tab(browser):
    """One for many tests: a new one takes seconds to compile plotly.js again."""
    return Tab(browser)


@pytest.fixture
def report(tab, cli):
    """Runs `tensordrift report`, and opens its page, which must raise no error and ask for nothing."""
    tab.complaints.clear()

    def open_page(*arguments):
        output = cli("report", *arguments)
        assert output.code == 0, output.err
        return tab.open(Path(output.out.strip()))

    yield open_page
    assert tab.complaints == []


@pytest.fixture
def inbox(monkeypatch):
    """A webhook on loopback. It keeps what it is sent, unless its `status` is set to a refusal."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            if server.status == 200:
                server.messages.append(body)
            self.send_response(server.status)
            self.end_headers()

        def log_message(self, *_):
            pass

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.status, server.messages, server.address = 200, [], f"json://127.0.0.1:{server.server_port}/secret-token"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
