"""Jobs that make their own dumps."""

import os
import shlex
import signal
from pathlib import Path

import psutil
import pytest

from tests.manual.test_docs import blocks
from tests.nightly.sites import COPY, SECOND, Repository, write_model
from tests.servers import TENSORDRIFT, command, left_running, start, until


def commanded(site, text, name="gpt", **keys):
    return site.job(name, **{"command": text, "done": None, "target": f"dumps/{name}/*"} | keys)


def sleepers(site):
    """The processes that have written their ids into the site."""
    return [psutil.Process(int(text)) for file in site.folder.glob("*.pid") if (text := file.read_text().strip())]


def test_a_command_fills_a_new_folder_and_its_log_is_kept(site, sql, monkeypatch):
    monkeypatch.setenv("PREFECT_API_AUTH_STRING", "user:secret")
    told = 'ls -A "$TENSORDRIFT_DUMP"; echo "$TENSORDRIFT_JOB in $PWD${PREFECT_API_AUTH_STRING-}"; echo oh >&2'
    site.configure(commanded(site, f"{told}\n{COPY}", target="dumps $(touch hacked) `x`/run-*"))
    nights = site.outcome(), site.outcome()
    assert [night["code"] for night in nights] == [0, 0]
    assert Path(nights[1]["log"]).read_text() == f"gpt in {site.folder}\noh\n"
    targets = {Path(row["target"]) for row in sql("SELECT target FROM nights")}
    assert targets == set(site.folder.glob("dumps */run-*"))
    assert (len(targets), (site.folder / "hacked").exists()) == (2, False)


def test_a_command_has_the_users_threads_and_not_ours(site, monkeypatch):
    site.configure(commanded(site, 'echo "threads ${OPENBLAS_NUM_THREADS-unset}"; false'))
    for name in ("OPENBLAS_NUM_THREADS", "_TENSORDRIFT_SET_BLAS"):
        monkeypatch.delenv(name, raising=False)
    assert "threads unset" in command("nightly", site.suite, "--direct").stdout


@pytest.mark.parametrize(
    ("text", "keys", "message"),
    [
        (f"{COPY}; echo out of memory; exit 7", {}, "exited with 7"),
        (f"false\n{COPY}", {}, "exited with 1"),
        (f"{COPY}; false | cat", {}, "exited with 1"),
        (f"{COPY}; kill -9 $$", {}, "killed by signal 9"),
        ("true", {}, "must write its dump to $TENSORDRIFT_DUMP"),
        (COPY, {"done": "DONE"}, "which `done` names, is missing"),
    ],
)
def test_a_command_that_fails_is_its_jobs_error(site, sql, inbox, text, keys, message):
    site.configure(commanded(site, text, **keys), commanded(site, COPY, "next"), notify=inbox.address)
    output = site.run("--json")
    failed, following = output.json["jobs"]
    assert (output.code, failed["outcome"], following["outcome"]) == (2, "error", "pass")
    [missed] = sql("FROM missed_nights")
    assert (missed["job"], message in missed["cause"], failed["log"].endswith(missed["log"])) == ("gpt", True, True)
    [told] = inbox.messages
    assert message in told["message"]
    assert ("out of memory" in told["message"]) == ("echo" in text)


def test_the_time_limit_ends_the_command_with_all_that_it_started(site):
    started = "sleep 99 & echo $! > a.pid; setsid sleep 99 & echo $! > b.pid"
    site.configure(commanded(site, f"{COPY}; {started}; echo begun; wait", timeout_minutes=0.02))
    night = site.outcome()
    assert (night["code"], "limit of 0.02 minutes" in night["message"]) == (2, True)
    assert Path(night["log"]).read_text() == "begun\n"
    ids = [int(file.read_text()) for file in site.folder.glob("*.pid")]
    assert len(ids) == 2
    assert not left_running(psutil.Process(each) for each in ids if psutil.pid_exists(each))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_no_command_outlives_a_night_that_is_stopped(site, sql, number):
    text = 'sleep 99 & echo $! > "$TENSORDRIFT_JOB.pid"; wait'
    site.configure(*(commanded(site, text, name) for name in "abc"), parallel=2)
    process = start("nightly", site.suite, "--direct")
    until(lambda: len(sleepers(site)) == 2)
    sleeping = sleepers(site)
    process.send_signal(number)
    until(lambda: not left_running(sleeping), 60)
    process.communicate(timeout=30)
    assert process.returncode == (130 if number == signal.SIGINT else -9)
    assert not (site.folder / "c.pid").exists()


def test_jobs_run_side_by_side_up_to_the_limit(site):
    """The first two wait for each other, and the third finds that one of them has ended."""
    meeting = f'touch "$TENSORDRIFT_JOB"; until test -e a -a -e b; do sleep .01; done; {COPY}; touch ended'
    jobs = [commanded(site, meeting, name, timeout_minutes=0.5) for name in "ab"]
    site.configure(*jobs, commanded(site, f"test -e ended; {COPY}", "c"), parallel=2)
    outcomes = [(job["job"], job["outcome"]) for job in site.run("--json").json["jobs"]]
    assert outcomes == [("a", "pass"), ("b", "pass"), ("c", "pass")]


def test_again_takes_the_last_dump_that_was_made_whole(site):
    site.configure(commanded(site, f"{COPY}; test ! -e broken", commit_command="cat version"))
    assert site.outcome("--again")["outcome"] == "no new dump"
    (site.folder / "version").write_text("v1\r\n")
    first = site.outcome()
    (site.folder / "version").write_text("v2")
    (site.folder / "broken").touch()
    failed, again = site.outcome(), site.outcome("--again")
    assert [(night["code"], night["commit"]) for night in (first, failed, again)] == [(0, "v1"), (2, "v2"), (0, "v1")]
    assert again["log"] == first["log"]


def test_a_job_with_no_command_can_read_its_commit_from_the_dump(site):
    site.configure(site.job(commit_command='cat "$TENSORDRIFT_DUMP/COMMIT"'))
    without = site.night()
    assert (without["code"], without["commit"], "commit_command exited with 1" in without["warnings"]) == (
        0,
        None,
        True,
    )
    (site.dump() / "COMMIT").write_text("abc123\n")
    assert site.outcome()["commit"] == "abc123"


def test_the_range_of_commits_is_told_and_git_bisect_narrows_it(site, inbox, sql):
    repository = Repository(site.folder)
    write_model(site.folder / "wrong", {SECOND: 2})
    site.configure(commanded(site, "sh dump.sh"), notify=inbox.address, reports_url="https://example.org/ci/reports/")
    good = repository.commit("dump.sh", COPY)
    assert site.outcome()["commit"] == good
    repository.commit("notes", "harmless")
    repository.commit("dump.sh", "exit 1  # does not build")
    repository.commit("dump.sh", COPY)
    culprit = repository.commit("dump.sh", COPY.replace("golden", "wrong"))
    bad = repository.commit("notes", "harmless too")
    night = site.outcome()
    repository.commit("notes", "later")
    later = site.outcome()
    assert [(each["last_good_commit"], each["first_bad_commit"]) for each in (night, later)] == [(good, bad)] * 2
    [told] = inbox.messages
    assert f"{good[:10]}..{bad[:10]}" in told["message"]
    assert f"https://example.org/ci/reports/{night['run_id']}.html" in told["message"]

    [recipe] = [text for text in blocks("docs/nightly.md", "sh") if "git bisect" in text]
    recipe = recipe.replace("FIRST_BAD", bad).replace("LAST_GOOD", good).replace("tensordrift", shlex.join(TENSORDRIFT))
    said = "".join(repository.git(*shlex.split(line)[1:]) for line in recipe.splitlines())
    assert f"{culprit} is the first bad commit" in said
    assert (len(sql("FROM nights")), len(inbox.messages), len(os.listdir(site.folder / "dumps/gpt"))) == (3, 1, 3)
    tried = sql("SELECT verdict FROM runs WHERE name = 'gpt-bisect' AND labels['commit'] = '" + culprit + "'")
    assert tried == [{"verdict": "fail"}]


def test_bisect_skips_what_it_cannot_judge_and_stops_at_a_bad_suite(site):
    site.configure(commanded(site, "false"), site.job("plain"))
    codes = [site.run("--bisect", *flags).code for flags in (["--job", "gpt"], ["--job", "plain"], [], ["--job", "x"])]
    assert codes == [125, 128, 128, 128]


def test_a_command_may_write_an_archive(site):
    site.configure(commanded(site, 'touch golden/*/*; tar czf "$TENSORDRIFT_DUMP" golden', target="packed/*.tar.gz"))
    assert [site.outcome()["code"], site.run("--bisect").code] == [0, 0]
    assert [path.is_file() for path in (site.folder / "packed").iterdir()] == [True]
