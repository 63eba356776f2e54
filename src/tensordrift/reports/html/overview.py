"""The overview: every job of a store by night, with those that need attention first."""

import statistics
from collections import Counter, defaultdict
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from itertools import pairwise
from pathlib import Path
from typing import Any

from tensordrift.reports import text
from tensordrift.reports.html.rendering import FOLDER, OVERVIEW, render, report_name, source
from tensordrift.reports.nights import Outcome
from tensordrift.store import documents, published, sql, trends

Row = dict[str, Any]

NIGHTS = 90  # of a job; and the days that are shown
_WRITES = 5
_GRACE = timedelta(hours=4)
_RETIRED = timedelta(days=30)  # overdue for so long, a job no longer decides the page's headline
_MARKS = {"bug": "!", "fail": "✕", "error": "!", "incomplete": "?", "no new dump": "○", "pass": "✓"}
_STATES = (*list(Outcome)[:-1], "overdue", Outcome.PASS, "stopped")  # of a job, the gravest first
# A job's latest run is kept however many nights have made none since, so that its failure stays in sight.
_NIGHTS = f"""
FROM (
    SELECT nights.*, nights.verdict AS outcome, log, problems[1] AS cause
    FROM nights JOIN runs USING (run_id) LEFT JOIN night_inputs USING (run_id)
    UNION ALL BY NAME FROM missed_nights
)
QUALIFY row_number() OVER (PARTITION BY job ORDER BY started_at DESC) <= {NIGHTS}
    OR night = max(night) OVER (PARTITION BY job)
ORDER BY started_at DESC
"""
_FAULTS = "SELECT run_id, arg_min(detail, position) AS detail, count(*) AS count FROM faults GROUP BY run_id"


@dataclass
class _Job:
    name: str
    nights: list[Row]  # the latest first
    drift: list[Row]
    now: datetime

    @property
    def run(self) -> Row | None:
        """The latest night that made a run."""
        return next((night for night in self.nights if night["run_id"]), None)

    @property
    def missed(self) -> list[Row]:
        """The nights since then."""
        return self.nights[: self.nights.index(self.run)] if self.run else self.nights

    @property
    def due(self) -> datetime:
        """The time after which the next night is overdue. The job's schedule is known only from its latest nights."""
        times: list[datetime] = [night["started_at"] for night in self.nights[:10]]
        gaps = [later - earlier for later, earlier in pairwise(times)]
        usual = statistics.median_low([gap.total_seconds() for gap in gaps] or [0])
        due = times[0] + max(timedelta(seconds=usual), timedelta(days=1))
        if times[0] - times[-1] > timedelta(days=6):  # it may rest at weekends
            while due.weekday() not in {time.weekday() for time in times}:
                due += timedelta(days=1)
        return due + _GRACE

    @property
    def state(self) -> str:
        if self.now > self.due + _RETIRED:
            return "stopped"
        states = {self.nights[0]["outcome"], self.run and self.run["outcome"], self.now > self.due and "overdue"}
        return next(state for state in _STATES if state in states)

    @property
    def days(self) -> dict[date, list[Row]]:
        days = defaultdict(list)
        for night in self.nights:
            days[night["started_at"].date()].append(night)
        return dict(days)


def write_overview(store: Path) -> str:
    """Return the location of `reports/index.html`, once it shows the store as it is now."""
    for _ in range(_WRITES):  # another process may have shown a later night meanwhile, in the page that ours replaces
        before, location = _listed(store), _write(store)
        if _listed(store) == before:
            break
    return location


def _listed(store: Path) -> set[str]:
    return {*published.names(store), *documents.names(store, "missed")}


def _write(store: Path) -> str:
    now = datetime.now(UTC).replace(tzinfo=None)
    nights, drift = _by_job(sql.records(store, _NIGHTS)), _by_job(trends.drift(store))
    jobs = [_Job(name, rows, drift[name], now) for name, rows in sorted(nights.items())]
    jobs.sort(key=lambda job: (_STATES.index(job.state), job.nights[0]["change"] != "new"))
    failed = [job.run["run_id"] for job in jobs if job.run and job.run["outcome"] == Outcome.FAIL]
    page = render(
        "overview.html",
        [source("overview.js")],
        jobs=jobs,
        states=Counter(job.state for job in jobs),
        days=sorted({now.date(), *(day for job in jobs for day in job.days)}, reverse=True)[:NIGHTS],
        faults={row["run_id"]: row for row in sql.records(store, _FAULTS, (), failed)} if failed else {},
        files={*documents.names(store, FOLDER), *documents.names(store, f"{FOLDER}/logs")},
        damage=sql.damage(store),
        now=now,
        marks=_MARKS,
        report_name=report_name,
        commit_range=text.commit_range,
    )
    return documents.write(store, OVERVIEW, page)


def _by_job(rows: list[Row]) -> dict[str, list[Row]]:
    found = defaultdict(list)
    for row in rows:
        found[row["job"]].append(row)
    return found
