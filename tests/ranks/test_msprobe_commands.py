import json
import re
import shutil

import pytest

from tests.dumps import SAMPLES, normal, write_npy
from tests.workbooks import near, read_csv, read_xlsx

MERGES = [
    "merge_statistics",
    "merge_tensor",
    *(f"{v}_{m}" for v in ("v1_2_1", "v8_3_3") for m in ("statistics", "tensor")),
]
COMPARES = [
    "debug_points",
    "md5_fault",
    "ranks4_allreduce",
    "renamed_modules",
    "statistics_fault",
    "tensor_healthy_bf16",
]
OURS = ("Result", "Err_message", "MaxRelativeErr")  # verdicts, and a metric that we define otherwise at zero


def timeless(name):
    return re.sub(r"\d{14,}", "<time>", name)


def runs_of(folder, command):
    runs = json.loads((folder / "case.json").read_text())["runs"]
    return [run for run in runs if command in run["peer_args"]]


def value(cell):
    try:
        return float(cell.removesuffix("%"))
    except ValueError:
        return cell.strip()


def test_compare_writes_a_file_a_rank_with_our_verdicts(write_results):
    results = write_results(bad=2, text="-x")
    assert sorted(timeless(path.name) for path in results.iterdir()) == [
        f"compare_result_rank{rank}_<time>.csv" for rank in range(4)
    ]
    verdicts = [[row["Result"] for row in read_csv(path)][:4] for path in sorted(results.iterdir())]
    assert verdicts[2] == ["pass", "pass", "error", "warning"]
    assert verdicts[0] == ["pass"] * 4  # though the dtypes differ
    [row] = [row for row in read_csv(sorted(results.iterdir())[2]) if row["Result"] == "error"]
    assert json.loads(row["Err_message"])[0].startswith("error: fault: scaled")


@pytest.mark.parametrize("bad", [None, 2])
def test_the_first_difference_is_written_only_if_there_is_one(write_results, bad):
    results = write_results("-da", bad=bad)
    found = [json.loads(path.read_text()) for path in results.glob("diff_analyze_*.json")]
    assert [{rank: ops[0]["op_name"] for rank, ops in first.items()} for first in found] == (
        [{"rank_2": "Torch.mul.0.forward"}] if bad else []
    )
    [ops] = [json.loads(path.read_text()) for path in results.glob("compare_result_rank2_*.json")]
    assert ops["Torch.mul.0.forward"]["is_same"] == (bad is None)


def test_two_files_and_the_older_command_line(write_ranks, cli, in_process, tmp_path):
    target, golden = (str(side / "step0/rank0/dump.json") for side in write_ranks(1))
    (tmp_path / "pair.json").write_text(json.dumps({"npu_path": target, "bench_path": golden}))
    flags = (
        "-f",
        "pytorch",
        "compare",
        "-i",
        tmp_path / "pair.json",
        "-o",
        tmp_path / "out",
        "-s",
        "-c",
        "-cm",
        "--xlsx",
    )
    assert cli("msprobe", *flags, *in_process).code == 0
    assert [timeless(path.name) for path in (tmp_path / "out").iterdir()] == ["compare_result_<time>.xlsx"]


def test_every_kind_of_value_is_written_and_read_back(cli, in_process, tmp_path):
    sample = SAMPLES / "msprobe" / "edge_values"
    cli("msprobe", "compare", "-tp", sample / "target", "-gp", sample / "golden", "-o", tmp_path / "out", *in_process)
    [path] = (tmp_path / "out").iterdir()
    rows = {row["NPU Name"].split(".")[1]: row for row in read_csv(path)}
    cosines = {name: rows[name]["Cosine"] for name in ("other_shape", "target_nan", "empty", "identical")}
    assert list(cosines.values()) == ["shape unmatched", "N/A", "unsupported", "1.0"]
    assert rows["golden_nan"]["Result"] != "pass"
    assert cli("merge", tmp_path / "out", *in_process).code == 1


def test_a_rank_that_cannot_be_read_still_gets_its_file(write_ranks, cli, in_process, tmp_path):
    target, golden = write_ranks()
    (target / "step0/rank1/dump.json").write_text("{")
    shutil.rmtree(golden / "step0/rank2")
    assert cli("msprobe", "compare", "-tp", target, "-gp", golden, "-o", tmp_path / "out", *in_process).code == 3
    verdicts = [{row["Result"] for row in read_csv(path)} for path in sorted((tmp_path / "out").iterdir())]
    assert verdicts == [{"pass"}, {"warning"}, {"warning"}, {"pass"}]


def test_offline_data_goes_to_the_graph_comparison(cases, cli, in_process, tmp_path, monkeypatch):
    monkeypatch.chdir(cases / "ascend" / "fusion_fault")
    peer = json.loads((cases / "ascend/fusion_fault/case.json").read_text())["peer_args"]
    given = dict(zip(peer[1::2], peer[2::2], strict=False))
    flags = "-m", "offline_data", "-tp", given["-m"], "-gp", given["-g"], "-fr", given["-f"], "-o", tmp_path / "out"
    assert cli("msprobe", "compare", *flags, *in_process).code == 1
    assert [timeless(path.name) for path in (tmp_path / "out").iterdir()] == ["result_<time>.csv"]


def test_bad_usage_names_the_cause(write_results, cli, tmp_path):
    results, loose = write_results(count=2), write_npy(tmp_path / "loose", {"a": normal(3)})
    (tmp_path / "m.yaml").write_text("api: [mul]\ncompare_index: [Max diff]")
    merging = "merge_result", "-i", results, "-o", tmp_path / "out", "-config", tmp_path / "m.yaml"
    for flags, message in (
        (["compare", "-tp", "a"], "the golden with -gp"),
        (["compare", "-tp", loose, "-gp", loose], "is no dump.json"),
        (["compare", "-zz"], "unrecognized arguments"),
        (merging, "tensor mode have no 'Max diff'. Choose from: Cosine"),
    ):
        output = cli("msprobe", *flags)
        assert (output.code, message in output.err) == (2, True), output.err


@pytest.mark.parametrize("name", MERGES)
def test_merge_result_conformance(cases, cli, tmp_path, monkeypatch, name):
    monkeypatch.chdir(folder := cases / "msprobe" / name)
    for number, run in enumerate(runs_of(folder, "merge_result")):
        output = cli("msprobe", *run["peer_args"], "-o", tmp_path / str(number))
        assert output.code == (name == "merge_tensor"), output
        [path], [(expected, theirs)] = (tmp_path / str(number)).iterdir(), run["expected"].items()
        assert timeless(path.name) == timeless(theirs)
        ours, wanted = (
            [(title, sorted(rows, key=lambda row: row["NPU Name"])) for title, rows in read_xlsx(book).items()]
            for book in (path, expected)
        )
        assert ours == [(title, [near(row, rel=1e-14, abs=0) for row in rows]) for title, rows in wanted]


@pytest.mark.parametrize("name", COMPARES)
def test_compare_conformance(cases, cli, in_process, tmp_path, monkeypatch, name):
    monkeypatch.chdir(folder := cases / "msprobe" / name)
    for number, run in enumerate(run for run in runs_of(folder, "compare") if "-da" not in run["peer_args"]):
        cli("msprobe", *run["peer_args"], "-o", tmp_path / str(number), *in_process)
        written = {timeless(path.name): read_csv(path) for path in (tmp_path / str(number)).iterdir()}
        assert written.keys() == set(map(timeless, run["expected"].values()))
        for expected, theirs in run["expected"].items():
            ours, wanted = written[timeless(theirs)], read_csv(expected)
            assert list(ours[0]) == list(wanted[0])
            assert [row["NPU Name"] for row in ours] == [row["NPU Name"] for row in wanted]
            for own, row in zip(ours, wanted, strict=True):
                # We also measure single elements, and take no zero for a mismatch.
                skipped = (*OURS, *(key for key in row if row[key] == "unsupported" or "Ratio" in key))
                cells = [{key: value(line[key]) for key in row if key not in skipped} for line in (own, row)]
                if row["Bench Name"] != "N/A" and not any(abs(v) > 1e30 for v in cells[1].values() if type(v) is float):
                    assert cells[0] == near(cells[1], rel=1e-5, abs=1e-6), row["NPU Name"]
