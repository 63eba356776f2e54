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


def open_report(browser, path):
    """The page once its charts are drawn, and a list of its errors and of whatever else it asks for."""
    page, complaints = browser.new_page(viewport={"width": 1280, "height": 900}, offline=True), []
    page.on("pageerror", lambda error: complaints.append(str(error)))
    page.on("console", lambda message: message.type == "error" and complaints.append(message.text))
    page.on("request", lambda request: request.url == path.as_uri() or complaints.append(request.url))
    page.goto(path.as_uri())
    page.wait_for_selector("body[data-drawn]")
    return page, complaints
