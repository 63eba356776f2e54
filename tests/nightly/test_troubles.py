"""The files that nights keep beside their runs: mangled, short of room, and with two writers."""

import json
import random
import resource

import pytest

from tensordrift.reports.html import overview
from tensordrift.reports.html.overview import write_overview
from tensordrift.store import index, missed
from tests.inputs.mutations import ROUNDS, mangled, mutated
from tests.nightly.sites import COPY, SECOND
from tests.servers import command, start
from tests.store.nights import write_night


def test_an_odd_missed_night_is_shown_or_named(store, cli):
    write_night(store, 2, "pass")
    missed.record(store, "gpt", "error", "no GPU", "a" * 40, "reports/logs/x.log")
    [path] = store.glob("missed/*")
    row = json.loads(path.read_text())
    zoned = row | {"started_at": row["started_at"] + "+08:00"}
    for odd in [zoned, *(mutated(row, random.Random(seed)) for seed in range(2 * ROUNDS))]:
        path.write_text(json.dumps(odd))
        write_overview(store)
        assert cli("prune", "--keep-days", "9").code == 0, odd
        output = cli("sql", "SELECT count(*) AS n FROM missed_nights", "--format", "json")
        assert output.json == [{"n": 1}] or path.name in (store / "reports/index.html").read_text(), odd


def test_a_mangled_index_changes_no_answer(store, sql, monkeypatch):
    monkeypatch.setattr(index, "SAVED_AFTER", 1)
    for age, verdict in enumerate(("fail", "pass")):
        write_night(store, age, verdict)
    expected = sql("FROM nights ORDER BY night")
    content = (path := next(store.glob("index/*"))).read_bytes()
    for seed in range(2 * ROUNDS):
        path.write_bytes(mangled(content, random.Random(seed)))
        index._latest.clear()
        assert sql("FROM nights ORDER BY night") == expected, seed


@pytest.mark.parametrize("text", ['{"dump": "/a', "[]", '{"dump": 3}'])
def test_a_damaged_note_of_the_last_dump_is_named(site, store, text):
    site.configure(site.job(command=COPY, target="made/*", done=None))
    (store / "jobs/gpt").mkdir(parents=True)
    (store / "jobs/gpt/made.json").write_text(text)
    night = site.outcome("--again")
    assert (night["outcome"], "made.json" in night["message"]) == ("error", True)


def test_no_room_for_a_log_or_a_page_costs_no_verdict(site, store):
    site.night()
    earlier = (store / "reports/index.html").read_text()
    site.configure(site.job(), site.job("loud", command="head -c 900000 /dev/zero", target="made/*", done=None))
    site.dump({SECOND: 2})
    limit = resource.RLIMIT_FSIZE, (500_000, 500_000)
    done = command("nightly", site.suite, "--direct", "--json", preexec_fn=lambda: resource.setrlimit(*limit))
    assert [job["outcome"] for job in json.loads(done.stdout)["jobs"]] == ["fail", "error"]
    assert ("The report was not written" in done.stderr, "Traceback" in done.stderr) == (True, False)
    assert (store / "reports/index.html").read_text() != earlier
    assert not list(store.rglob(".tensordrift-*"))


def test_two_suites_share_a_store(site, store, sql):
    site.configure(*(site.job(name, command="echo $TENSORDRIFT_JOB; false", target=f"{name}/*") for name in "ab"))
    both = [start("nightly", site.suite, "--direct", "--job", name) for name in "ab"]
    assert ["Traceback" in process.communicate()[1] for process in both] == [False, False]
    assert {row["job"]: (store / row["log"]).read_text() for row in sql("FROM missed_nights")} == {
        "a": "a\n",
        "b": "b\n",
    }
    assert all(
        row["log"].removeprefix("reports/") in (store / "reports/index.html").read_text()
        for row in sql("FROM missed_nights")
    )


def test_a_damaged_note_of_who_was_told_silences_no_failure(site, store, inbox):
    site.configure(site.job(golden="none"), notify=inbox.address)
    (store / "jobs/gpt").mkdir(parents=True)
    (store / "jobs/gpt/notified.json").write_text("[]")
    site.night()
    assert len(inbox.messages) == 1


def test_an_overtaken_writer_leaves_no_overview_with_older_news(store, monkeypatch):
    write_night(store, 1, "pass")
    render = overview.render

    def overtaken(*arguments, **values):
        monkeypatch.setattr(overview, "render", render)
        write_night(store, 0, "fail", job="llama")
        write_overview(store)
        return render(*arguments, **values)

    monkeypatch.setattr(overview, "render", overtaken)
    write_overview(store)
    assert "llama" in (store / "reports/index.html").read_text()
