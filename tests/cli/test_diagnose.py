import shutil

import numpy as np
import pytest

from tests.diagnosis.models import changed, linear, network, write_pair
from tests.dumps import BF16, normal, write_npy

OUTPUT = f"{linear(2)}.output.0"
FAULT = {(2, "output"): changed(np.s_[5, :8], np.arange(8) - 2)}


@pytest.fixture
def faulty(tmp_path, compare):
    return compare(*write_pair(tmp_path / "dumps", FAULT))


def config(tmp_path, text):
    (tmp_path / "rules.yaml").write_text(text)
    return "--config", tmp_path / "rules.yaml"


def test_judging_again_needs_no_dumps_and_keeps_the_original(tmp_path, faulty, store, cli, sql):
    shutil.rmtree(tmp_path / "dumps")
    original = {path: path.read_bytes() for path in (store / "runs" / faulty.run_id).iterdir()}
    same = cli("judge", "--json")
    assert (same.code, same.json["counts"]) == (1, faulty.counts)
    assert same.json["first_fault"]["detail"] == faulty.first_fault.detail
    assert same.json["first_fault"]["kind"] == "localised"

    lenient = cli("judge", faulty.run_id, "--json", *config(tmp_path, "rules: {overrides: [{match: '*', rel_l2: 9}]}"))
    assert (lenient.code, lenient.json["verdict"]) == (0, "pass")
    [record] = sql(f"SELECT kind, parent_run_ids FROM runs WHERE run_id = '{lenient.json['run_id']}'")
    assert record == {"kind": "judge", "parent_run_ids": [faulty.run_id]}
    assert len(sql("SELECT DISTINCT seq, name, rel_l2, golden_norm FROM tensors")) == len(faulty.tensors)
    assert all(path.read_bytes() == content for path, content in original.items())


def test_judging_again_drops_only_the_problems_that_the_rules_made(tmp_path, compare, cli):
    x = normal(8, 8)
    target, golden = write_npy(tmp_path / "t", {"a": x, "b": x}), write_npy(tmp_path / "g", {"a": x})
    lenient = config(tmp_path, "rules: {max_unpaired: 1}")
    assert compare(target, golden).verdict == "incomplete"
    assert cli("judge", *lenient).code == 0
    assert compare(target, golden, noise_run=write_npy(tmp_path / "n", {"c": x})).verdict == "incomplete"
    assert "The noise run has no values in common" in cli("judge", *lenient).out


def test_a_new_rtol_that_the_stored_run_cannot_settle_is_incomplete(tmp_path, compare, cli):
    golden = np.array([1, 100], np.float32)
    compare(write_npy(tmp_path / "t", {"x": golden + 0.5}), write_npy(tmp_path / "g", {"x": golden}))
    assert cli("judge", *config(tmp_path, "rules: {overrides: [{match: x, rtol: 0.1}]}")).code == 3


@pytest.mark.parametrize("name", [OUTPUT, linear(2)])
def test_inspect_shows_where_the_error_lies(faulty, cli, name):
    found = cli("inspect", name, "--json").json
    assert (found["name"], found["status"]) == (OUTPUT, "fault")
    assert [element["index"] for element in found["worst"][:3]] == [[5, 7], [5, 6], [5, 5]]
    assert found["worst"][0]["abs_err"] == pytest.approx(5, abs=0.05)
    assert found["axes"] == [{"axis": 0, "off": [5]}, {"axis": 1, "off": [0, 1, 3, 4, 5, 6, 7]}]
    assert sum(found["histogram"].values()) == 32 * 64
    assert all(part in cli("inspect", name).out for part in ("[5, 7]", "###", "0-1, 3-7"))


def test_inspect_saves_both_arrays_and_overwrites_nothing(tmp_path, faulty, cli):
    assert cli("inspect", OUTPUT, "--save", tmp_path / "out").code == 0
    for side, (ops, _) in ("target", network(BF16, FAULT)), ("golden", network()):
        np.testing.assert_array_equal(np.load(tmp_path / f"out/{side}.npy"), ops[linear(2)]["output"][0].astype("f4"))
    again = cli("inspect", OUTPUT, "--save", tmp_path / "out")
    assert (again.code, "exists" in again.err) == (2, True)


def test_inspect_names_what_is_wrong(tmp_path, faulty, cli):
    assert f"Did you mean {linear(2)}" in cli("inspect", "net.2.fc").err
    assert "in rank 3" in cli("inspect", OUTPUT, "--rank", "3").err
    shutil.rmtree(tmp_path / "dumps")
    assert "does not exist" in cli("inspect", OUTPUT).err
    write_pair(tmp_path / "dumps")
    assert "The dumps have changed" in cli("inspect", OUTPUT).err


def test_inspect_shows_the_statistics_of_a_pair_without_values(tmp_path, compare, cli):
    compare(*write_pair(tmp_path, mode="statistics"))
    output = cli("inspect", OUTPUT)
    assert (output.code, "norm" in output.out) == (0, True)
