import psutil
import pytest

import tensordrift
from tensordrift.formats import discovery
from tests.dumps import rows_of
from tests.pipeline import troubles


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
