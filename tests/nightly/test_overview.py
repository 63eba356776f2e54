from datetime import UTC, datetime, timedelta
from pathlib import Path
from urllib.parse import unquote

import pytest

from tensordrift.reports.html import overview
from tensordrift.store import documents, missed
from tests.browsers import CLOSING, MARKUP
from tests.store.nights import write_night

pytestmark = pytest.mark.xdist_group("browser")


def miss(store, age, job="gpt", outcome="error", cause="The command exited with 7.", **more):
    missed.record(store, job, outcome, cause, started_at=datetime.now(UTC) - timedelta(days=age), **more)


def states(page):
    return dict(zip(*(page.locator(f"tbody {part}").all_inner_texts() for part in ("th", ".verdict")), strict=True))


def marks(page, job):
    return "".join(page.locator(f"[data-job='{job}'] .mark").all_inner_texts())


def linked(store, links):
    return [store / "reports" / unquote(link.get_attribute("href")) for link in links.all()]


def test_it_says_what_broke_since_when_and_between_which_commits(report, store):
    verdicts = ["pass", "pass", "fail", "incomplete", "fail"]
    ids = [write_night(store, 4 - at, verdict, commit=f"{at}" * 40) for at, verdict in enumerate(verdicts)]
    for run_id in ids[1:]:
        documents.write(store, f"reports/{run_id}.html", "")
    for age in range(6):
        write_night(store, age, "pass", "bert", error=1e-3 if age < 3 else 1e-4)
    page = report("--overview")
    assert page.inner_text("h1") == "FAIL 1 of 2 jobs needs attention"
    assert (states(page), marks(page, "gpt")) == ({"gpt": "FAIL", "bert": "PASS"}, "✕?✕✓✓")
    failing, drifting = page.locator("article").all_inner_texts()
    for fact in ("scaled by 2", f"{datetime.strptime(ids[2][:8], '%Y%m%d'):%F}", "1111111111..2222222222"):
        assert fact in failing
    assert "op 0.0001 to 0.001" in drifting
    assert [path.stem for path in linked(store, page.locator(".mark[href]"))] == ids[:0:-1]
    assert [path.stem for path in linked(store, page.locator("a.first"))] == [ids[2]]
    assert all(path.is_file() for path in linked(store, page.locator("[href]:not(link)")))


def test_a_job_that_stopped_running_never_looks_green(report, store):
    log = "reports/logs/a #1?%.log"
    documents.write(store, log, "out of memory")
    for job, age in {"crashes": 1, "stale": 1, "silent": 1.3, "retired": 40, "healthy": 1}.items():
        write_night(store, age, "pass", job)
    miss(store, 0, "crashes", log=log)
    miss(store, 0, "stale", "no new dump", log="reports/logs/deleted.log")
    miss(store, 0, "never ran", "bug", "Traceback:\n  somewhere\nKeyError: 1\n")
    for age in (17, 10, 3):
        write_night(store, age, "pass", "weekly")
    for age in (2, 3, 4, 5, 6, 9, 10):
        write_night(store, age, "pass", "weekdays")
    write_night(store, 2, "fail", "broken")
    for minute in range(overview.NIGHTS + 1):
        miss(store, minute / 1440, "broken", "no new dump")
    page = report("--overview")
    assert list(states(page).items()) == [
        *{"never ran": "BUG", "broken": "FAIL", "crashes": "ERROR", "stale": "NO NEW DUMP"}.items(),
        *{"silent": "OVERDUE", "healthy": "PASS", "weekdays": "PASS", "weekly": "PASS"}.items(),
        ("retired", "STOPPED"),
    ]
    assert (marks(page, "crashes"), marks(page, "broken")) == ("!✓", "○" * overview.NIGHTS + "✕")
    assert all(cause in page.inner_text("#attention") for cause in ("exited with 7", "KeyError: 1"))
    assert linked(store, page.locator("a[href]")) == [store / log] * 2


def test_a_page_that_is_no_longer_written_stops_being_green(report, store, request):
    write_night(store, 0, "pass")
    page = report("--overview")
    assert (page.inner_text("h1"), page.is_visible("#stale")) == ("PASS every job that runs has passed", False)
    request.addfinalizer(lambda: page.clock.set_system_time(datetime.now(UTC)))
    page.clock.set_fixed_time(datetime.now(UTC) + timedelta(hours=30))
    page.reload()
    assert "PASS" not in (page.title() + page.inner_text("header") + page.inner_text("table")).upper()
    assert (states(page), "gpt" in page.inner_text("#stale")) == ({"gpt": "OVERDUE"}, True)


def test_a_damaged_night_is_named_and_the_page_is_not_green(cli, store):
    write_night(store, 1, "pass")
    (store / "runs" / (run_id := write_night(store, 0, "fail")) / "runs.parquet").write_text("cut")
    page = Path(cli("report", "--overview").out.strip()).read_text()
    assert ("<title>INCOMPLETE" in page, run_id in page) == (True, True)


def test_users_text_stays_text(report, store):
    job = f'"{MARKUP}'
    write_night(store, 2, "pass", job, commit=CLOSING)
    write_night(store, 1, "fail", job, commit=MARKUP)
    miss(store, 0, job, cause=f'"{CLOSING}\x1b', commit=CLOSING)
    page = report("--overview")
    assert all(text in page.inner_text("article") for text in (job, f"{CLOSING}..{MARKUP}", f'"{CLOSING}\\x1b'))
    assert f'"{CLOSING}' in page.locator("a.mark").first.get_attribute("title")
    assert page.locator("img, a[href], b b").count() == 0


def test_pruning_leaves_no_dead_link(cli, store):
    old, new = (write_night(store, age, "pass") for age in (9, 0))
    assert cli("report", old).code == 0
    assert f'href="{old}.html"' in (store / "reports/index.html").read_text()
    assert cli("report", new).code == cli("prune", "--keep-days", 5).code == 0
    page = (store / "reports/index.html").read_text()
    assert (old in page, f'href="{new}.html"' in page) == (False, True)


def test_the_links_work_below_any_address_in_a_sandbox(browser, cli, store):
    documents.write(store, "reports/logs/夜 1.log", "out of memory")
    write_night(store, 0, "fail", log="reports/logs/夜 1.log")
    assert cli("report").code == 0
    page, root, errors = browser.new_page(offline=True), "http://127.0.0.1/bucket/reports/", []
    page.on("pageerror", lambda error: errors.append(error))

    def from_disk(route):
        path = store / "reports" / unquote(route.request.url.removeprefix(root))
        kind = {".html": "text/html", ".log": "text/plain"}[path.suffix]
        route.fulfill(path=path, content_type=kind, headers={"Content-Security-Policy": "sandbox allow-scripts"})

    page.route("**", from_disk)
    page.goto(root + "index.html")
    page.click("a.mark")
    page.wait_for_selector("body[data-drawn] .culprit")
    page.click("text=All jobs")
    page.click("article >> text=log")
    page.wait_for_url("**/*.log")
    assert (page.inner_text("body"), errors) == ("out of memory", [])


def test_a_store_with_no_nights_and_flags_that_do_not_fit(cli, store, tmp_path):
    assert "There is no store" in cli("report", "--overview").err
    (store / "runs").mkdir(parents=True)
    assert "no job is running" in Path(cli("report", "--overview").out.strip()).read_text()
    for more in (["latest"], ["--out", tmp_path / "x.html"], ["--format", "junit"]):
        assert "Give no run, --out or --format" in cli("report", "--overview", *more).err
