"""A run's report: the facts as HTML, the figures as JSON, and the scripts that draw them."""

import json
import math
from importlib.resources import files
from pathlib import Path
from typing import Any

from tensordrift.reports import text
from tensordrift.reports.console import printable
from tensordrift.reports.html.changes import since_last_good
from tensordrift.reports.html.figures import figures
from tensordrift.reports.html.rendering import OVERVIEW, render, report_name, source
from tensordrift.reports.nights import Night
from tensordrift.reports.saving import save
from tensordrift.store import documents, sql

_RUN = """
SELECT started_at, labels, log, coalesce("commit", target_environment['commit']) AS "commit",
       target_environment['uncommitted_changes'] = 'yes' AS is_dirty
FROM runs LEFT JOIN night_inputs USING (run_id)
"""


def write_page(night: Night, path: Path | None = None) -> str:
    """Return the report's location: `path`, or by default one in the store. Only there has it links to other files."""
    summary, place = night.summary, night.place
    assert summary is not None
    store, data = summary.store, figures(summary.store, summary.run_id, summary.first_fault)
    [run] = sql.records(store, _RUN, (), [summary.run_id])
    plotly = files("plotly").joinpath("package_data/plotly.min.js").read_text("utf-8")
    links = {"All jobs": place["job"] and OVERVIEW, "Log": run["log"]}
    page = render(
        "page.html",
        [source("table.js"), source("tree.js"), plotly, source("charts.js")],
        night=night,
        summary=summary,
        run=run,
        commits=text.commit_range(place["last_good_commit"], place["first_bad_commit"]),
        about=[*text.run_facts(summary), *text.paths(summary)],
        links={} if path else {words: name for words, name in links.items() if name},
        changes=place["last_good_run_id"] and since_last_good(store, place),
        data=data,
        # With no "<" in it, no name can end the element that holds it.
        json=json.dumps(_plain(data), separators=(",", ":")).replace("<", "\\u003c"),
    )
    return str(save(path, page)) if path else documents.write(store, report_name(summary.run_id), page)


def _plain(value: Any) -> Any:
    """JSON has no NaN or Infinity, so they go as the texts that JavaScript's Number() reads."""
    if isinstance(value, float):
        if value.is_integer() and abs(value) < 2**53:  # an index must not be rounded
            return int(value)
        return float(f"{value:.7g}") if math.isfinite(value) else json.dumps(value)
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return printable(value) if isinstance(value, str) else value
