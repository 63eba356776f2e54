"""The system's Chromium, headless, with no way out to the network."""

import shutil
from contextlib import contextmanager

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "google-chrome", "chromium-browser"))), None)
MARKUP = "<!--<script><img src=x onerror=alert(1)><b>{{ 7*7 }} %{x} &amp; 层"
CLOSING = "</script><a href='x'>link</a>"


@contextmanager
def chromium():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        closed = ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND"]
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=closed)


class Tab:
    """A browser's page. `complaints` are its errors, and whatever it asks for beside the report."""

    def __init__(self, browser):
        self.page, self.complaints = browser.new_page(viewport={"width": 1280, "height": 900}, offline=True), []
        self.page.on("pageerror", lambda error: self.complaints.append(str(error)))
        self.page.on("console", lambda message: message.type == "error" and self.complaints.append(message.text))
        self.page.on("request", lambda request: request.url == self._url or self.complaints.append(request.url))

    def open(self, path):
        """The page, once the report's charts are drawn."""
        self._url = path.as_uri()
        self.page.goto(self._url)
        self.page.wait_for_selector("body[data-drawn]")
        return self.page
