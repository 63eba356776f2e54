"""Filling a page's template. Every value is escaped, and only our own scripts may run."""

import base64
import hashlib
import posixpath
from collections.abc import Sequence
from functools import cache
from importlib.resources import files
from typing import Any
from urllib.parse import quote

from jinja2 import Environment, FunctionLoader, StrictUndefined

from tensordrift.reports import text
from tensordrift.reports.console import counted, printable

FOLDER = "reports"  # of the store
OVERVIEW = f"{FOLDER}/index.html"


def render(template: str, scripts: Sequence[str], **values: Any) -> str:
    hashes = [base64.b64encode(hashlib.sha256(script.encode()).digest()).decode() for script in scripts]
    return _templates().get_template(template).render(scripts=scripts, hashes=hashes, **values)


def source(name: str) -> str:
    return files(__package__).joinpath(name).read_text("utf-8")


def report_name(run_id: str) -> str:
    return f"{FOLDER}/{run_id}.html"


@cache
def _templates() -> Environment:
    options: dict[str, Any] = {"trim_blocks": True, "lstrip_blocks": True, "undefined": StrictUndefined}
    templates = Environment(loader=FunctionLoader(source), autoescape=True, finalize=_shown, **options)
    templates.filters |= {"counted": counted, "href": _href, "short": text.short_commit, "time": _time}
    return templates


def _href(name: str) -> str:
    """Return the link from a page to another file of the store."""
    return quote(posixpath.relpath(f"/{name}", f"/{FOLDER}"))


def _time(time: Any) -> str:
    return f"{time:%Y-%m-%d %H:%M} UTC"


def _shown(value: Any) -> Any:
    return printable(value) if type(value) is str else value
