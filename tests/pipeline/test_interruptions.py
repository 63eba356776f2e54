"""Runs that are killed, starved or disturbed, as real processes."""

import json
import os
import random
import resource
import shutil
import signal
import subprocess
import time
from contextlib import suppress

import numpy as np
import psutil
import pytest

from tests.dumps import normal, write_npy
from tests.servers import TENSORDRIFT, command, left_running, start, until

FILES, SIZE = 12, 48 << 20


@pytest.fixture
def sides(tmp_path):
    """Sparse files, a batch each, which take no space and a second or two to compare."""
    for side in "tg":
        (tmp_path / side).mkdir()
        for number in range(FILES):
            with (tmp_path / side / f"x{number}.bin").open("wb") as file:
                file.write(normal(256, seed=number).tobytes())
                file.truncate(SIZE)
    return tmp_path / "t", tmp_path / "g", "--direct", "--json", *settings(tmp_path)


def settings(tmp_path, dtype="float32", workers=1):
    content = {"raw_files": [{"dtype": dtype}], "resources": {"workers": workers, "memory_mb": 128}}
    (tmp_path / f"{dtype}.yaml").write_text(json.dumps(content))
    return "--config", tmp_path / f"{dtype}.yaml"


def paused_midway(sides, store):
    """A run and its workers, stopped once a batch is done."""
    process = start("compare", *sides)
    until(lambda: len(list(store.glob("unfinished/*/*"))) > 1 or process.poll() is not None)
    family = [psutil.Process(process.pid), *psutil.Process(process.pid).children()]
    for member in family:
        member.suspend()
    return process, family


def interrupted(sides, store):
    process, family = paused_midway(sides, store)
    for member in family:
        member.kill()
    process.communicate()


def leftovers(store):
    return [path for path in store.rglob("*") if path.is_file() and path.relative_to(store).parts[0] != "runs"]


def test_a_rerun_resumes_from_finished_batches(sides, store, sql):
    interrupted(sides, store)
    assert [command("compare", *sides).returncode for _ in range(2)] == [0, 0]
    resumed, fresh = (row["notes"] for row in sql("SELECT notes FROM runs ORDER BY started_at"))
    assert (len(resumed), fresh) == (1, [])
    assert f"of {FILES} batches were taken from a run that was interrupted" in resumed[0]
    assert len(sql("SELECT DISTINCT * EXCLUDE run_id FROM tensors")) == FILES
    assert not leftovers(store)


def test_a_batch_whose_file_changed_is_read_again(sides, store):
    interrupted(sides, store)
    changed = sides[0] / "x0.bin"
    before = changed.stat()
    with changed.open("r+b") as file:
        file.write(normal(256, seed=99).tobytes())
    os.utime(changed, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert json.loads(command("compare", *sides).stdout)["first_fault"]["tensor"] == "x0"


def test_a_batch_of_other_settings_or_a_damaged_one_is_read_again(tmp_path, sides, store, sql):
    interrupted(sides, store)
    kept = shutil.copytree(store / "unfinished", tmp_path / "kept")
    assert command("compare", *sides[:4], *settings(tmp_path, "bfloat16")).returncode == 0
    for path in shutil.copytree(kept, store / "unfinished").glob("*/*"):
        path.write_bytes(path.read_bytes()[:-1] + b"\x7f")
    assert command("compare", *sides).returncode == 0
    assert not sql("FROM runs WHERE notes::VARCHAR LIKE '%interrupted%'")


@pytest.mark.parametrize(
    ("disturb", "cause"),
    [(lambda path: os.truncate(path, SIZE + 4), "changed during the run"), (os.remove, "is missing")],
)
def test_a_dump_that_changes_or_vanishes_midway_does_not_pass(sides, store, disturb, cause):
    process, family = paused_midway(sides, store)
    disturb(sides[0] / f"x{FILES - 1}.bin")
    for member in family:
        member.resume()
    out, err = process.communicate()
    assert (process.returncode, json.loads(out)["counts"]) == (3, {"identical": FILES - 1, "unreadable": 1})
    assert cause in err


def test_kills_at_random_moments_leave_whole_runs_and_nothing_else(tmp_path, store, sql, monkeypatch):
    arrays = {f"x{number}": normal(64, 64, seed=number) for number in range(200)}
    pair = write_npy(tmp_path / "t", arrays), write_npy(tmp_path / "g", arrays), "--direct"
    (tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    assert command("compare", *pair).returncode == 0
    [first] = sql("SELECT run_id, seconds FROM runs")
    moments = random.Random(0)
    for number in [signal.SIGKILL, signal.SIGKILL, signal.SIGTERM, signal.SIGINT] * 2:
        known = set(store.glob("staging/*"))
        process = start("compare", *pair, start_new_session=True)
        until(lambda: set(store.glob("staging/*")) - known or process.poll() is not None)  # noqa: B023
        time.sleep(moments.uniform(0, first["seconds"]))
        children = []
        with suppress(psutil.Error, ProcessLookupError):
            children = psutil.Process(process.pid).children()
            (os.killpg if number == signal.SIGINT else os.kill)(process.pid, number)  # Ctrl-C reaches the whole group
        _, err = process.communicate()
        assert process.returncode in (0, 130, -number), err
        assert "Traceback" not in err
        until(lambda: not left_running(children), 10)  # noqa: B023
    assert command("compare", *pair).returncode == 0
    counts = sql("SELECT run_id, count(name) FILTER (status = 'identical') AS n FROM tensors GROUP BY ALL")
    assert {row["n"] for row in counts} == {200}
    assert first["run_id"] in {row["run_id"] for row in counts} == {path.name for path in store.glob("runs/*")}
    assert not leftovers(store)
    assert not list((tmp_path / "tmp").iterdir())


def test_two_runs_share_a_store(sides, store, sql):
    both = [start("compare", *sides) for _ in range(2)]
    assert [json.loads(process.communicate()[0])["counts"] for process in both] == [{"identical": FILES}] * 2
    assert len(sql("FROM runs")) == 2


@pytest.mark.parametrize("room", [300, 8_000])
def test_a_store_with_no_room_says_so_and_keeps_its_runs(tmp_path, compare, store, sql, room):
    """A limit on the size of files stands in for a full disk, where none can be mounted."""
    pair = [write_npy(tmp_path / side, {"x": normal(8)}) for side in "tg"]
    compare(*pair)
    full = command(
        "compare", *pair, "--direct", preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))
    )
    assert (full.returncode, "Free some space" in full.stderr, "Traceback" in full.stderr) == (2, True, False)
    assert len(sql("FROM runs")) == 1
    assert not [path for path in leftovers(store) if "unfinished" not in path.parts]


def test_a_full_disk(tmp_path):
    pair = [write_npy(tmp_path / side, {f"x{n}": normal(8) for n in range(50)}) for side in "tg"]
    (tmp_path / "small").mkdir()
    mounted = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=40k none "$0" && exec "$@"', tmp_path / "small"]
    if not shutil.which("unshare") or subprocess.run([*mounted, "true"], capture_output=True).returncode:
        pytest.skip("this system does not let a user mount a small file system")
    arguments = "compare", *pair, "--direct", "--store", tmp_path / "small"
    full = subprocess.run([*mounted, *TENSORDRIFT, *arguments], capture_output=True, text=True)
    assert (full.returncode, "No space left" in full.stderr, "Traceback" in full.stderr) == (2, True, False)


def test_a_file_that_cannot_be_opened_is_a_row(tmp_path, compare):
    pair = [write_npy(tmp_path / side, {"a": np.ones(3), "b": np.ones(3)}) for side in "tg"]
    (pair[0] / "b.npy").unlink()
    os.mkfifo(pair[0] / "b.npy")  # no mode keeps root out, and a pipe would block a careless reader for ever
    assert compare(*pair).verdict == "incomplete"
