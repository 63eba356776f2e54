import gc
import json
import os
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import tensordrift
from tensordrift.cli.main import run
from tests.s3 import NO_ACCOUNT, running_s3
from tests.servers import running_server

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")

CASES = Path(__file__).resolve().parents[2] / "shared" / "cases"
IN_PROCESS = {"resources": {"workers": 0, "retry_delays_seconds": []}}


def pytest_collection_finish():
    """With torch, Prefect and all tests loaded, a full collection of garbage takes a second."""
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture(autouse=True)
def store(tmp_path, monkeypatch):
    """Each test has a store of its own, and none sees the user's Prefect settings or AWS account."""
    for name in [name for name in os.environ if name.startswith(("PREFECT_", "AWS_"))]:
        monkeypatch.delenv(name)
    for name, value in NO_ACCOUNT.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("PREFECT_HOME", str(tmp_path / "prefect"))
    monkeypatch.setenv("DO_NOT_TRACK", "1")
    monkeypatch.setenv("TENSORDRIFT_STORE", str(tmp_path / "store"))
    return tmp_path / "store"


@pytest.fixture(scope="session")
def cases():
    """The conformance cases, which are not part of the repository."""
    if not CASES.is_dir():
        pytest.skip("the conformance cases in ../shared/cases are absent")
    return CASES


@pytest.fixture
def compare():
    """`tensordrift.compare` with no worker processes, which would add a second to every test."""
    return lambda target, golden, config=None, **keywords: tensordrift.compare(
        target, golden, config=IN_PROCESS | (config or {}), **keywords
    )


@pytest.fixture
def compare_only(compare):
    """The same with no recomputing, for tests of the checks against the golden."""
    return partial(compare, recompute=False)


@pytest.fixture
def in_process(tmp_path):
    """The flags that make a command run as the `compare` fixture does."""
    path = tmp_path / "in-process.yaml"
    path.write_text(json.dumps(IN_PROCESS))
    return "--direct", "--config", path


@dataclass
class Output:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def cli(capsys):
    """Runs a command in this process. One that goes through Prefect needs `tests.servers.command` instead."""

    def call(*arguments):
        code = run([str(argument) for argument in arguments])
        return Output(code, *capsys.readouterr())

    return call


@pytest.fixture
def sql(cli):
    def call(query):
        output = cli("sql", query, "--format", "json")
        assert output.code == 0, output.err
        return output.json

    return call


@pytest.fixture(scope="session")
def _shared_server(tmp_path_factory):
    with running_server(tmp_path_factory.mktemp("server")) as server:
        yield server


@pytest.fixture
def server(_shared_server, store, monkeypatch):
    """A real Prefect server, shared by all tests, which commands started by this test will use."""
    monkeypatch.setenv("PREFECT_API_URL", _shared_server.url)
    return _shared_server


@pytest.fixture(scope="session")
def _shared_s3():
    with running_s3() as server:
        yield server


@pytest.fixture
def s3(_shared_s3, store, monkeypatch, tmp_path_factory):
    """A new, empty bucket on a real S3 server, which this test and the commands that it starts will use."""
    for name, value in _shared_s3.environment.items():
        monkeypatch.setenv(name, value)
    # Stores in S3 are cached in a folder of the test's own. The compiled kernel is still shared.
    kernels = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "tensordrift")
    (cache := tmp_path_factory.mktemp("cache")).joinpath("tensordrift").symlink_to(kernels)
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache))
    return _shared_s3.new_bucket()
