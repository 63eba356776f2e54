"""Several hosts, processes and threads on one store."""

import errno
import fcntl
import os
import shutil
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timedelta

import pytest

from tensordrift.pipeline import run
from tensordrift.reports.saving import replacing
from tensordrift.store import baselines, documents, folders, owners, pruning, sql, turns, views
from tests.nightly.sites import FIRST, Site
from tests.store.nights import write_night

ID = "20260101-000000-abcdef"


@pytest.fixture(autouse=True)
def _no_flock(monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    monkeypatch.setattr(fcntl, "flock", refuse)


@pytest.fixture
def ended(monkeypatch):
    """The ends of the names that a process which has ended held, on this host and on another."""
    with subprocess.Popen([sys.executable, "-S", "-c", ""]) as process:
        pass
    here = owners.this_process().replace(f".{os.getpid()}", "")
    with monkeypatch.context() as patch:
        patch.setattr(socket, "gethostname", lambda: "another")
        there = owners.this_process().rpartition(".")[0]
    return f"{here}.{process.pid}", f"{there}.{process.pid}"


def test_only_what_is_known_to_be_abandoned_is_swept(store, ended):
    here, there = (store / "staging" / f"{ID}{end}" for end in ended)
    of_release, busy, idle = (store / "staging" / f"{ID[:-1]}{number}" for number in range(3))
    with folders.staging(store, ID) as own:
        for folder in (here, there, of_release, busy, idle):
            (folder / "tables").mkdir(parents=True)
        for path in (busy, idle, idle / "tables"):
            os.utime(path, (time.time() - 8 * 86400,) * 2)
        os.utime(there, (time.time() - 86400,) * 2)  # a clock that is a day behind
        write_night(store, 0, "pass")
        assert set(own.parent.iterdir()) == {own, there, of_release, busy}


@pytest.mark.parametrize("place", ["folder", "s3"])
def test_a_job_has_one_turn_at_a_time(store, place, request):
    store = folders.locate(request.getfixturevalue("s3").url) if place == "s3" else store
    inside, seen = [], []

    def take_turn(number):
        with folders.turn_of_job(store, "gpt"):
            inside.append(number)
            time.sleep(0.03)
            seen.append(inside[:])
            inside.remove(number)

    with ThreadPoolExecutor(4) as pool, folders.turn_of_job(store, "another"):
        list(pool.map(take_turn, range(4)))
    assert sorted(seen) == [[0], [1], [2], [3]]
    assert documents.names(store, "jobs/gpt/turn") == []


def test_another_hosts_turn_lasts_while_it_is_renewed(store, ended, monkeypatch):
    documents.write(store, f"jobs/gpt/turn/a{ended[0]}", "")
    with folders.turn_of_job(store, "gpt"):  # at once, as its holder is known to be gone
        pass
    monkeypatch.setattr(turns, "EXPIRY_SECONDS", 0.6)
    monkeypatch.setattr(turns, "RENEWAL_SECONDS", 0.02)
    monkeypatch.setattr(turns, "_LONGEST_PAUSE", 0.05)
    has_turn = threading.Event()

    def wait():
        with folders.turn_of_job(store, "gpt"):
            has_turn.set()

    with ThreadPoolExecutor(1) as pool:
        with folders.turn_of_job(store, "gpt"):
            pool.submit(wait)
            assert not has_turn.wait(1.2)
            left = documents.write(store, f"jobs/gpt/turn/b{ended[1]}", "")
            os.utime(left, (0, 0))  # its time does not count
        assert not has_turn.wait(0.3)
        assert has_turn.wait(20)


def test_a_clock_that_is_ahead_does_not_reorder_nights_or_decisions(tmp_path, cli, store, monkeypatch):
    class Ahead(datetime):
        @classmethod
        def now(cls, zone=None):
            return datetime.now(zone) + timedelta(hours=3)

    site = Site(tmp_path / "site", cli)
    with monkeypatch.context() as patch:
        for module in (run, baselines):
            patch.setattr(module, "datetime", Ahead)
        site.night({FIRST: 2})
        baselines.accept(store, "gpt", "meant")
    baselines.revoke(store, "gpt", "a mistake")
    assert site.night()["change"] == "fixed"


def test_two_threads_write_files_in_one_folder(tmp_path):
    with replacing(tmp_path / "a.html") as first, replacing(tmp_path / "b.html") as second:
        first.write_text("a")
        second.write_text("b")
    assert [(tmp_path / name).read_text() for name in ("a.html", "b.html")] == ["a", "b"]


@pytest.fixture
def prune_midway(store, monkeypatch):
    """Three nights, two of which are pruned just after the next connection has listed them."""
    ids, create = [write_night(store, age, "pass") for age in (9, 8, 0)], views.create

    def create_then_prune(*arguments):
        create(*arguments)
        monkeypatch.setattr(views, "create", create)
        assert pruning.prune(store, 1) == ids[:2]

    monkeypatch.setattr(views, "create", create_then_prune)
    return ids


def test_prune_beside_a_query(prune_midway, cli):
    output = cli("sql", "SELECT run_id FROM tensors JOIN runs USING (run_id)", "--format", "csv")
    assert (output.code, output.out.split(), output.err) == (0, ["run_id", prune_midway[2]], "")


def test_prune_beside_a_reports_history(prune_midway, store):
    with sql.connect(store, "op_errors", prune_midway) as database:
        assert len(database.execute("FROM op_errors").fetchall()) == 3


def test_prune_beside_prune(prune_midway, cli):
    output = cli("prune", "--keep-days", 1)
    assert (output.code, output.out, output.err) == (0, "Removed 0 runs.\n", "")


def test_queries_and_two_prunes_at_once(store):
    kept = [write_night(store, 12 - age, "pass") for age in range(12)][-1]
    shutil.rmtree(store / "staging")

    def work(days):
        sql.records(store, "FROM op_history JOIN tensors USING (run_id)")
        return pruning.prune(store, days) + sql.damage(store)

    with ThreadPoolExecutor(4) as pool:
        removed = [run_id for each in pool.map(work, [9, 9, 6, 6, 3, 3, 0, 0]) for run_id in each]
    assert (len(removed), len(set(removed)), os.listdir(store / "runs")) == (11, 11, [kept])


def test_a_job_that_holds_its_turn_may_still_fork_its_workers(store):
    check = (
        "import pathlib, sys; from tensordrift import startup; from tensordrift.store import folders\n"
        "startup.claim_process()\n"
        "with folders.turn_of_job(pathlib.Path(sys.argv[1]), 'job'): assert startup.may_fork()"
    )
    subprocess.run([sys.executable, "-c", check, store], check=True)
