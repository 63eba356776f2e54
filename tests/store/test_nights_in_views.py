from datetime import UTC, datetime

import pytest

from tensordrift.errors import InputError
from tensordrift.store import documents, missed, trends
from tensordrift.store.sql import records
from tests.store.nights import write_night


def test_a_failure_lies_between_the_last_good_commit_and_the_first_bad_one(store, sql):
    story = [("fail", "a"), ("pass", "b"), ("incomplete", "c"), ("fail", "d"), ("fail", "e"), ("pass", "f")]
    ids = [write_night(store, 9 - at, verdict, commit=commit) for at, (verdict, commit) in enumerate(story)]
    write_night(store, 5.5, "pass", job="other", commit="x")
    write_night(store, 1, "fail", captured="g")
    rows = sql("FROM nights WHERE job = 'gpt' ORDER BY night")
    ranges = [(row["commit"], row["last_good_commit"], row["first_bad_commit"]) for row in rows]
    assert ranges == [
        ("a", None, "a"),
        ("b", None, "a"),
        ("c", "b", None),
        ("d", "b", "d"),
        ("e", "b", "d"),
        ("f", "b", "d"),
        ("g", "f", "g"),
    ]
    assert rows[4]["last_good_run_id"] == ids[1]


def test_a_missed_night_is_a_row(store, sql):
    write_night(store, 1, "pass")
    assert sql("FROM missed_nights") == []
    missed.record(store, "夜", "error", "no \udcff", "a", "logs/1.log", datetime(2026, 1, 2, tzinfo=UTC))
    [row] = sql("FROM missed_nights")
    assert row.pop("started_at").startswith("2026-01-02")
    assert row == {"job": "夜", "outcome": "error", "cause": "no \\udcff", "commit": "a", "log": "logs/1.log"}


def test_documents_stay_inside_the_store(store, tmp_path):
    (source := tmp_path / "source").write_text("二")
    assert documents.write(store, "logs/a b.log", source) == str(store / "logs/a b.log")
    assert documents.names(store, "logs") == ["logs/a b.log"]
    assert documents.read(store, "logs/a b.log") == "二".encode()
    documents.remove(store, "logs/a b.log")
    assert documents.read(store, "logs/a b.log") is None
    for name in ("../source", str(source), "logs/../../source"):
        with pytest.raises(InputError, match="not the name of a file inside"):
            documents.read(store, name)


def test_changes_and_drift_from_few_nights_are_those_of_the_views(store):
    verdicts = ["pass"] * 4 + ["incomplete", "fail", "incomplete", "fail"] + ["pass"] * 3 + ["fail"]
    ids = [write_night(store, 20 - at, verdict, error=1e-3 * 2**at) for at, verdict in enumerate(verdicts)]
    write_night(store, 3, "pass", job="young")
    whole = records(store, "SELECT * EXCLUDE (night) FROM changes ORDER BY started_at")
    assert [row for run_id in ids[4:] for row in trends.changes(store, run_id)] == whole != []
    assert trends.drift(store) == trends.drift(store, "gpt") == records(store, "FROM drift") != []
    assert trends.drift(store, "young") == []
