"""Pairs that were rebuilt after public bug reports and other tools' source."""

import json

import pytest

from tests.conftest import CASES

FOLDERS = [path.parent for path in sorted(CASES.glob("field/*/case.json"))]


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_the_verdict_and_the_first_op(folder, cli, monkeypatch):
    case = json.loads((folder / "case.json").read_text())
    monkeypatch.chdir(folder)
    output = cli(case["command"], "target", "golden", *case["args"], "--direct", "--json")
    assert output.code in case["exit"], output.out + output.err
    if case["op"]:
        assert output.json["first_fault"]["op"].startswith(tuple(case["op"]))
    if case["rank"] is not None:
        assert output.json["first_fault"]["rank"] == case["rank"]
