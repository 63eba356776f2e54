import os
import random
import shutil
from contextlib import suppress
from pathlib import Path
from xml.etree import ElementTree

import pytest

from tensordrift.errors import InputError
from tensordrift.pipeline.nightly import dumps
from tensordrift.pipeline.nightly.jobs import compare_night
from tensordrift.pipeline.nightly.request import find_dump
from tensordrift.pipeline.nightly.suite import Suite
from tensordrift.pipeline.nightly.tonight import Tonight
from tests.dumps import normal, write_npy
from tests.nightly.sites import FIRST, SECOND, THIRD, write_model

BAD = {SECOND: 2}


def test_five_nights(site, inbox, cli, sql):
    site.configure(notify=[inbox.address])
    first, second, third = site.night(), site.night(), site.night(BAD)
    assert [night["code"] for night in (first, second, third)] == [0, 0, 1]
    assert (third["change"], third["first_fault"]["op"]) == ("new", SECOND)

    site.dump(BAD)
    fourth = site.run()
    assert fourth.code == 1
    assert "failing since" in fourth.out.splitlines()[0]
    assert third["run_id"] in fourth.out.splitlines()[0]
    [failure] = inbox.messages
    assert (failure["title"], failure["type"], SECOND in failure["message"]) == (
        "tensordrift: gpt fails",
        "failure",
        True,
    )

    assert cli("baseline", "accept", "gpt", "--why", "the new kernel doubles it on purpose").code == 0
    fifth = site.night(BAD)
    assert (fifth["code"], Path(fifth["report"]).is_file()) == (0, True)
    assert [message["title"] for message in inbox.messages[1:]] == ["tensordrift: gpt has recovered"]
    assert [tuple(row.values()) for row in sql("SELECT verdict, change, since_run_id FROM nights ORDER BY night")] == [
        ("pass", None, None),
        ("pass", None, None),
        ("fail", "new", third["run_id"]),
        ("fail", "still failing", third["run_id"]),
        ("pass", "accepted", third["run_id"]),
    ]
    assert site.night()["code"] == 1, "the old values are now the wrong ones"


def test_no_new_dump_is_never_a_pass(site, sql):
    assert "No dump matches" in site.outcome()["message"]
    first = site.night()
    unfinished = site.dump(BAD, finished=False)
    again = site.outcome()
    assert (again["code"], again["outcome"], again["run_id"]) == (3, "no new dump", None)
    assert first["run_id"] in again["message"]
    assert f"{unfinished} is not finished" in again["message"]
    assert site.outcome("--again")["code"] == 0
    site.finish(unfinished)
    assert site.outcome()["code"] == 1
    shutil.rmtree(unfinished)
    assert site.outcome()["outcome"] == "no new dump", "an older, good dump must not end a failure"


def test_one_folder_may_be_overwritten_every_night(site):
    site.configure(site.job(target="latest", done=None))
    write_model(site.folder / "latest")
    assert [site.outcome()["code"] for _ in range(2)] == [0, 3]
    shutil.copytree(write_model(site.folder / "new", BAD), site.folder / "latest", dirs_exist_ok=True)
    assert site.outcome()["code"] == 1


def test_the_newest_dump_is_the_one_finished_last(tmp_path):
    for name, time in {"b.npy": 1, "a.npy": 2, "golden.npy": 9, "c.npy": None}.items():
        (tmp_path / name).touch()
        if time:
            (tmp_path / f"{name}.ok").touch()
            os.utime(tmp_path / f"{name}.ok", (time, time))
    found = dumps.newest(f"{tmp_path}/*", "../{name}.ok", [str(tmp_path / "golden.npy")])
    assert (found.path, "c.npy is not finished" in found.notes[0]) == (str(tmp_path / "a.npy"), True)


def test_a_dump_that_changes_while_it_is_read_does_not_pass(site, store):
    site.night()
    folder = site.dump()
    request = find_dump(tonight := Tonight(Suite(site.suite), "gpt", store))
    (folder / "late.log").touch()
    summary = compare_night(tonight, request)
    assert (summary.verdict, "changed while it was read" in summary.problems[0]) == ("incomplete", True)


def test_one_jobs_trouble_does_not_stop_the_others(site, tmp_path, sql):
    write_npy(site.folder / "loose/1", {"a <\x01\uffff": normal(99) * 2})
    write_npy(site.folder / "trusted", {"a <\x01\uffff": normal(99)})
    site.configure(
        site.job("no-golden", golden="nowhere"),
        site.job("typo", settings={"resourses": {}}),
        site.job("faulty", target="loose/*", done=None, golden="trusted"),
        site.job("idle", target="none/*"),
        site.job("good", labels={"tp": 4}),
    )
    site.dump()
    output = site.run("--json", "--junit", tmp_path / "ci/junit.xml")
    jobs = output.json["jobs"]
    assert (output.code, [job["outcome"] for job in jobs]) == (1, ["error", "error", "fail", "no new dump", "pass"])
    assert "job typo" in jobs[1]["message"]
    assert sql("SELECT labels['tp'] AS tp FROM runs WHERE name = 'good'") == [{"tp": "4"}]
    [suite] = ElementTree.parse(tmp_path / "ci/junit.xml").getroot()
    assert [suite.get(key) for key in ("tests", "failures", "errors")] == ["5", "1", "3"]
    assert [case[0].tag for case in suite] == ["error", "error", "failure", "error", "system-out"]
    assert site.run("--job", "idle", "--job", "typo").code == 2


def test_each_new_trouble_is_told_once(site, inbox, monkeypatch):
    monkeypatch.setenv("HOOK", inbox.address)
    site.configure(notify="${HOOK}")
    site.night({THIRD: 2})
    site.outcome()
    site.night({FIRST: 2})
    site.night({THIRD: 2})
    (site.folder / "golden").rename(site.folder / "gone")
    site.night()
    site.night()
    assert [message["title"].split("gpt ")[1] for message in inbox.messages] == ["fails", "fails", "cannot run"]


def test_a_notification_that_fails_is_sent_on_the_next_night(site, inbox):
    site.configure(notify=["${NOT_SET}", "nonsense", inbox.address])
    inbox.status = 500
    night = site.night(BAD)
    assert (night["code"], night["warnings"].count("Nothing was sent"), "secret" in night["warnings"]) == (1, 3, False)
    inbox.status = 200
    site.night(BAD)
    assert len(inbox.messages) == 1


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "expected lines of 'key: value'"),
        ("jobs: []", "jobs"),
        ("jobs: [{name: a, target: t}]", "jobs[0].golden"),
        ("jobs: [{name: a, target: t, golden: g, marker: x, don: x}]", "unknown key"),
        ("jobs: [{name: ../a, target: t, golden: g}]", "cannot name a job"),
        ("jobs: [{name: a, target: t, golden: 2026-01-01}]", "Put it in quotes"),
        ("jobs: [{name: a, target: t, golden: g, labels: {cuda: 12.10}}]", "Put it in quotes"),
        ("jobs: [{name: a, target: t, golden: g, noise_run: n, noise_nights: 2}]", "Keep one"),
        ("jobs: [&a {name: a, target: t, golden: g}, *a]", "2 jobs are named 'a'"),
        ("jobs: [{name: b, target: t, golden: g}]", "has no job 'a'"),
    ],
)
def test_a_bad_suite_is_explained(site, text, message):
    site.suite.write_text(text)
    output = site.run("--job", "a")
    assert (output.code, message in output.err, len(output.err.splitlines())) == (2, True, 1), output.err


def test_a_mangled_suite_is_read_or_explained(site):
    site.configure(site.job(steps=[0], mapping="m.yaml", labels={"a": "b"}), notify=["${A}"], keep_days=9)
    lines, chance = site.suite.read_text().splitlines(), random.Random(0)
    values = [
        "",
        "[]",
        "{}",
        "[[1]]",
        "{1: 2}",
        "-1",
        ".nan",
        "true",
        '"\\0"',
        "!!binary AA==",
        "2026-01-01",
        "*a",
        "'",
    ]
    for _ in range(300):
        at = chance.randrange(len(lines))
        mangled = f"{lines[at].partition(':')[0]}: {chance.choice(values)}"
        site.suite.write_text("\n".join([*lines[:at], mangled, *lines[at + chance.choice((1, 1, 2)) :]]))
        with suppress(InputError):
            for job in Suite(site.suite).chosen(None):
                assert "\0" not in "".join([job.target, job.golden, *job.mapping])


def test_the_repositorys_suite_finds_the_samples_fault(cli):
    output = cli("nightly", Path(__file__).parents[2] / "conf/nightly.yaml", "--direct", "--json")
    assert (output.code, output.json["jobs"][0]["change"]) == (1, "new")


def test_again_never_holds_an_older_dump_against_the_baseline(site, cli):
    site.night(), site.night(BAD)
    assert cli("baseline", "accept", "gpt", "--why", "intended").code == 0
    for night in site.outcome(), site.outcome("--again"):
        assert (night["outcome"], "is the baseline itself" in night["message"]) == ("no new dump", True)


def test_a_target_that_can_never_match_is_explained(site, inbox):
    (site.folder / "1.tar").write_bytes(b"")
    targets = {"$HOME/*": "Variables are not", "nowhere/*": "There is no folder", "golden": "other than the golden"}
    targets["*.tar"] = "must lie beside it"
    site.configure(*(site.job(f"job{at}", target=target) for at, target in enumerate(targets)))
    messages = [job["message"] for job in site.run("--json").json["jobs"]]
    assert [words in message for words, message in zip(targets.values(), messages, strict=True)] == [True] * 4


def test_a_variable_of_an_address_is_missed_before_a_failure_needs_it(site):
    site.configure(notify="${NOT_SET}")
    night = site.night()
    assert (night["code"], "NOT_SET" in night["warnings"]) == (0, True)
