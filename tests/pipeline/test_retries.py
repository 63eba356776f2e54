import errno
import os
import shutil
import traceback
from collections import Counter

import psutil
import pytest

import tensordrift
from tensordrift.formats import discovery
from tests.checkpoints.test_quantised import WEIGHT, by_channel
from tests.dumps import SAMPLES, rows_of, write_safetensors
from tests.pairing.test_samples import SERVED, WHOLE, serve
from tests.pipeline import troubles
from tests.sharding import write_mlps


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr(discovery, "FINDERS", [troubles.find])

    def compare(script, **resources):
        for side in "tg":
            (tmp_path / side).mkdir()
            for name in "abc":
                (tmp_path / side / name).write_text(script if side + name == "tb" else "fine")
        config = {"resources": {"workers": 1, "retry_delays_seconds": [0.01]} | resources}
        return tensordrift.compare(tmp_path / "t", tmp_path / "g", config=config)

    return compare


def test_a_passing_io_error_is_retried(run):
    assert run("error fine", workers=0).counts == {"identical": 3}


def test_a_lasting_io_error_is_a_row(run):
    result = run("error", workers=0)
    assert result.counts == {"identical": 2, "unreadable": 1}
    assert "Input/output error" in rows_of(result)["b"].reason


def test_a_dead_worker_is_replaced(run):
    assert run("kill fine").counts == {"identical": 3}


def test_a_file_that_keeps_killing_its_worker_is_isolated(run, tmp_path, store):
    result = run("kill")
    assert (result.verdict, result.counts) == ("incomplete", {"identical": 2, "unreadable": 1})
    assert str(tmp_path / "t/b") in rows_of(result)["b"].reason
    assert "the worker died" in rows_of(result)["b"].reason
    assert not list((store / "staging").iterdir())
    assert not [child for child in psutil.Process().children() if "popen_loky" in " ".join(child.cmdline())]


def test_a_worker_that_hangs_is_killed(run):
    assert run("hang fine", timeout_seconds=6).counts == {"identical": 3}


def shards(folder):
    return tensordrift.compare, (write_mlps(folder / "t", {"tp": 2}), write_mlps(folder / "g")), {"shards": "auto"}


def samples(folder):
    return tensordrift.compare, (serve(folder / "t", SERVED), serve(folder / "g", WHOLE)), {}


def training(folder):
    sides = [shutil.copytree(SAMPLES / "capture-v1" / side, folder / side) for side in ("faulty", "golden")]
    return tensordrift.compare, sides, {}


def quantised(folder):
    codes = by_channel()
    sides = {"t": codes["w.weight"] * codes["w.weight_scale"], "g": WEIGHT}
    paths = [write_safetensors(folder / f"{side}.safetensors", {"w.weight": array}) for side, array in sides.items()]
    return tensordrift.checkpoint, paths, {}


@pytest.mark.parametrize("make", [shards, samples, training, quantised])
def test_an_io_error_at_each_place_that_reads_changes_no_result(make, tmp_path, monkeypatch):
    (folder := tmp_path / "dumps").mkdir()
    function, sides, options = make(folder)
    config = {"resources": {"workers": 0, "retry_delays_seconds": [0] * 99}}
    expected, places, real_open = function(*sides, config=config, **options), Counter(), os.open

    def failing_at_first(path, *arguments, **keywords):
        """One probe of a placement seldom decides it, so more of those fail."""
        place = frozenset(frame.f_code.co_filename for frame, _ in traceback.walk_stack(None))
        if str(path).startswith(str(folder)) and places[place] < (9 if "probing.py" in str(place) else 1):
            places[place] += 1
            raise OSError(errno.EIO, "Input/output error")
        return real_open(path, *arguments, **keywords)

    monkeypatch.setattr(os, "open", failing_at_first)
    found = function(*sides, config=config, **options)
    assert len(places) > 2
    assert (found.verdict, found.first_fault) == (expected.verdict, expected.first_fault)
    assert found.tensors.drop(columns="run_id").equals(expected.tensors.drop(columns="run_id"))
