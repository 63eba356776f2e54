import json

import numpy as np
import pytest

from tests.checkpoints.writers import write_safetensors
from tests.conftest import IN_PROCESS
from tests.dumps import BF16, normal
from tests.servers import command

W = normal(64, 64)


def changed(array, index, value):
    copy = array.copy()
    copy[index] = value
    return copy


def test_every_key_gets_its_status_and_wrong_values_come_first(check, sql):
    target = {"extra": W, "flat": W[:1], "same": W, "off": changed(W, (3, 4), np.nextafter(W[3, 4], 9))}
    found = check(target, {"lost": W, "flat": W[0], "same": W, "off": W})
    statuses = {"lost": "only_golden", "extra": "only_target", "flat": "shape_mismatch", "off": "fault"}
    assert (found.code, found.statuses) == (1, statuses | {"same": "identical"})
    kinds = [fault["kind"] for fault in sql("FROM faults ORDER BY position")]
    assert (kinds[0], kinds[2:], found.rows["off"]["n_diff"]) == ("shape", ["missing", "unexpected"], 1)


@pytest.mark.parametrize(("coarse", "fine"), [(BF16, "f4"), ("f2", "f4"), ("f4", "f8"), (BF16, "f2"), ("f2", BF16)])
@pytest.mark.parametrize("way", [1, -1])
def test_equal_after_rounding_is_ok_and_one_step_further_is_not(check, coarse, fine, way):
    exact = (W.astype("f8") * 1.1e-3).astype(fine)
    rounded = exact.astype(coarse)
    found = check(*[{"w": rounded}, {"w": exact}][::way])
    assert (found.code, found.statuses, found.rows["w"]["n_diff"] > 0) == (0, {"w": "ok"}, True)
    assert "equal after rounding" in found.rows["w"]["reason"]
    rounded.view(f"u{rounded.itemsize}")[5, 5] += 1
    assert check(*[{"w": rounded}, {"w": exact}][::way]).statuses == {"w": "fault"}


@pytest.mark.parametrize("dtype", ["f4", BF16])
def test_a_differing_key_gets_its_kind(check, dtype):
    wrong = {"transposed": W.T, "reordered": np.roll(W, 16, 0), "scaled": W / 8, "localised": changed(W, 9, 0)}
    wrong |= {"unexplained": normal(64, 64, seed=1)}
    target = {name: array.astype(dtype) for name, array in (wrong | {"right": W}).items()}
    assert check(target, dict.fromkeys(target, W)).faults == {kind: kind for kind in wrong}


def test_a_large_weight_that_was_not_turned_is_named(check):
    square, wide = normal(1024, 1024), normal(4100, 1100)  # more than a chunk, and more than is read ahead
    golden, aoa = {"square": square, "wide": wide}, "square^T -> square\nwide^T -> wide"
    assert check({"square": square.T, "wide": wide.T}, golden, aoa=aoa).code == 0
    found = check({"square": square, "wide": changed(wide, (4000, 7), 9).T}, golden, aoa=aoa)
    assert found.faults == {"square": "transposed", "wide": "localised"}
    assert (found.rows["wide"]["n_diff"], found.rows["wide"]["worst_index"]) == (1, 4000 * 1100 + 7)


def test_truncating_is_not_rounding(check):
    truncated = (W.view("u4") >> 16).astype("u2").view(BF16)
    assert check({"w": truncated}, {"w": W}).code == 1
    assert check({"w": (W * 9).astype("i1")}, {"w": W * 9}).code == 1


def test_nan_matches_nan_and_an_overflow_is_a_fault(check):
    holed, large = changed(W, (0, 0), np.nan), changed(W, (0, 0), 1e6)
    with np.errstate(over="ignore"):
        found = check({"a": holed, "b": holed, "c": large.astype("f2")}, {"a": holed, "b": W, "c": large})
    assert found.faults == {"b": "nonfinite", "c": "nonfinite"}


def test_masks_of_two_kinds_are_not_called_identical(check):
    found = check({"m": changed(W, 0, np.finfo("f4").min)}, {"m": changed(W, 0, -np.inf)})
    assert (found.statuses, "64 elements" in found.rows["m"]["reason"]) == ({"m": "ok"}, True)


def test_a_setting_gives_a_tolerance(check, tmp_path):
    (config := tmp_path / "c.yaml").write_text(json.dumps(IN_PROCESS | {"checkpoint": {"tolerance": 0.01}}))
    target = {"near": W * 1.005, "far": W * 1.02, "nan": changed(W, 0, np.nan)}
    found = check(target, dict.fromkeys(target, W), config=config)
    assert found.statuses == {"near": "ok", "far": "fault", "nan": "fault"}


def test_keys_only_judges_no_values_and_says_so(check):
    found = check({"w": W * 2, "h": W.astype(BF16)}, {"w": W, "h": W}, "--keys-only")
    assert (found.code, "none were read" in found.text, "bfloat16 against float32" in found.text) == (0, True, True)
    assert {(row["status"], row["evidence"], row["n"]) for row in found.rows.values()} == {("ok", "shape", None)}
    assert check({"w": W[:1]}, {"w": W[0], "x": W}, "--keys-only").faults == {"w": "shape", "x": "missing"}


def test_reverse_needs_a_file(check):
    found = check({"w": W}, {"w": W}, "--aoa-reverse")
    assert (found.code, "with --aoa" in found.text) == (2, True)


@pytest.mark.xdist_group("prefect")
def test_the_flow_runs_its_stages_and_shows_the_report(server, tmp_path, sql):
    write_safetensors(tmp_path / "t.safetensors", {"a": W.T, "b": W * 2})
    write_safetensors(tmp_path / "g.safetensors", {"c": W, "b": W})
    (tmp_path / "m.aoa").write_text("a^T -> c")
    finished = command("checkpoint", "t.safetensors", "g.safetensors", "--aoa", "m.aoa", "--json", cwd=tmp_path)
    answer = json.loads(finished.stdout)
    assert (finished.returncode, answer["counts"]) == (1, {"identical": 1, "fault": 1}), finished.stderr
    assert (answer["first_fault"]["tensor"], answer["first_fault"]["kind"]) == ("b", "scaled")
    [run] = sql("SELECT kind, flow_run_id FROM runs")
    tasks = server.ended_tasks(run["flow_run_id"], last="report keys")
    assert (run["kind"], {task["state_type"] for task in tasks}) == ("checkpoint", {"COMPLETED"})
    artifacts = {found["key"]: found["data"] for found in server.of_flow_run("artifacts", run["flow_run_id"])}
    assert "c[0:64, 0:64] <- a[0:64, 0:64]" in artifacts["tensordrift-keys"]
