"""Putting the page together: the facts as HTML, the figures as JSON, and the scripts that draw them."""

import base64
import hashlib
import json
import math
from importlib.resources import files
from pathlib import Path
from typing import Any

from jinja2 import Environment, StrictUndefined

from tensordrift.reports import text
from tensordrift.reports.console import printable
from tensordrift.reports.html.figures import figures
from tensordrift.reports.nights import Night
from tensordrift.reports.saving import save
from tensordrift.store import folders


def write_page(night: Night, path: Path | None = None) -> Path:
    """Return the report's file: `path`, or by default one in the store's folder of reports."""
    summary = night.summary
    assert summary is not None
    data = figures(summary.store, summary.run_id, summary.first_fault.op if summary.first_fault else None)
    plotly = files("plotly").joinpath("package_data/plotly.min.js").read_text("utf-8")
    scripts = [_own("table.js"), plotly, _own("charts.js")]
    templates = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    templates.filters["printable"] = printable
    page = templates.from_string(_own("page.html")).render(
        night=night,
        summary=summary,
        about=[*text.run_facts(summary), *text.paths(summary)],
        data=data,
        # With no "<" in it, no name can end the element that holds it.
        json=json.dumps(_plain(data), separators=(",", ":")).replace("<", "\\u003c"),
        style=_own("page.css"),
        scripts=scripts,
        hashes=[base64.b64encode(hashlib.sha256(script.encode()).digest()).decode() for script in scripts],
    )
    return save(path or folders.report_file(summary.store, summary.run_id), page)


def _own(name: str) -> str:
    return files(__package__).joinpath(name).read_text("utf-8")


def _plain(value: Any) -> Any:
    """JSON has no NaN or Infinity, so they go as the texts that JavaScript's Number() reads."""
    if isinstance(value, float):
        return float(f"{value:.7g}") if math.isfinite(value) else json.dumps(value)
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return printable(value) if isinstance(value, str) else value
