"""Our rows and metrics against the tables that msprobe itself wrote for the same dumps."""

import csv
import json
import math

import pytest
from python_calamine import CalamineWorkbook

NAMES = [
    "debug_points",
    "edge_values",
    "edge_values_statistics",
    "md5_fault",
    "nan_mid_model",
    "ranks4_allreduce",
    "renamed_modules",
    "shifted_counters",
    "statistics_fault",
    "statistics_ranks2",
    "tensor_fault_bf16",
    "tensor_healthy_bf16",
    "two_steps",
    "v1_2_1_modules",
    "v1_2_1_statistics",
    "v1_2_1_tensor",
    "v8_3_3_modules",
    "v8_3_3_statistics",
    "v8_3_3_tensor",
]


def tables(case):
    """Each expected table, with its step and rank."""
    for path in sorted(case.glob("expected/step*.csv")):
        step, worker = path.stem.split("_")
        with path.open(encoding="utf-8-sig", newline="") as file:
            yield int(step[4:]), int(worker[4:]) if worker.startswith("rank") else 0, list(csv.DictReader(file))
    for path in sorted(case.glob("inputs/*.xlsx")):
        header, *rows = CalamineWorkbook.from_path(path).get_sheet_by_index(0).to_python()
        rank = path.name.split("_")[2].split("-")[0][4:]
        yield 0, int(rank or 0), [dict(zip(header, row, strict=True)) for row in rows]


def number(cell):
    try:
        return float(cell)
    except (TypeError, ValueError):
        return math.nan


def check_values(ours, theirs, old):
    """Masks, NaN, Inf, complex numbers and tiny norms are where the reference is wrong, or defined otherwise."""
    special = ours.n_masked or ours.n < math.prod(ours.shape) or "complex" in ours.dtype or ours.golden_norm < 1e-15
    if special or math.isnan(number(theirs["MaxAbsErr"])):
        return 0
    loose = 2e-3 if old else 1e-6  # release 1.2.1 computes in the tensors' own dtype
    assert ours.max_abs_err == pytest.approx(number(theirs["MaxAbsErr"]), 1e-6, 1e-12)
    if not math.isnan(number(theirs["Cosine"])):
        assert ours.cosine == pytest.approx(number(theirs["Cosine"]), abs=loose)
        assert ours.l2_dist == pytest.approx(number(theirs.get("EucDist", ours.l2_dist)), 1e-6, 1e-12)
        # In float16 the epsilon of release 1.2.1 vanishes, so it leaves out the positions where both sides are 0.
        zeros = (ours.n - ours.n_diff) / ours.n if old and ours.golden_min <= 0 <= ours.golden_max else 0
        for share, column in (ours.within_1e3, "One Thousandth"), (ours.within_5e3, "Five Thousandths"):
            assert -2.01 / ours.n <= share - number(theirs[f"{column} Err Ratio"]) <= zeros + 2.01 / ours.n
    # Where the golden is 0, the reference divides by an epsilon and we count 0.
    if ours.max_rel_err != pytest.approx(number(theirs["MaxRelativeErr"]), max(loose, 2e-6), 1e-12):
        assert number(theirs["MaxRelativeErr"]) > ours.max_rel_err
        assert ours.golden_min <= 0 <= ours.golden_max
    return 1


def check_statistics(ours, theirs):
    for side, prefix in ("target", "NPU"), ("golden", "Bench"):
        for name, column in ("max", "max"), ("min", "min"), ("mean", "mean"), ("norm", "l2norm"):
            expected = number(theirs[f"{prefix} {column}"])
            if not math.isnan(expected):
                assert getattr(ours, f"{side}_{name}") == pytest.approx(abs(expected) if name == "norm" else expected)
    return 1


@pytest.mark.parametrize("name", NAMES)
def test_rows_and_metrics_agree(cases, compare, name):
    case = cases / "msprobe" / name
    old = json.loads((case / "case.json").read_text())["peer_version"] == "1.2.1"
    everything, checked = compare(case / "target", case / "golden").tensors, 0
    for step, rank, table in tables(case):
        unit = everything[(everything.step == step) & (everything["rank"] == rank)]
        rows = {row.name: row for row in unit.itertuples()}
        expected = [row["NPU Name"] for row in table]
        assert [row for row in rows if row in expected] == expected
        assert {row.status for row in rows.values() if row.name not in expected} <= {"only_golden", "skipped"}
        for theirs in table:
            ours = rows[theirs["NPU Name"]]
            if name == "shifted_counters" and "__mul__" in ours.name:
                continue  # the reference pairs these with the wrong calls
            if theirs["Bench Name"] == "N/A":
                assert ours.status in ("only_target", "only_golden", "skipped") or ours.dtype != ours.golden_dtype
                continue
            assert ours.golden_name == theirs["Bench Name"]
            if ours.evidence == "values":
                checked += check_values(ours, theirs, old)
            elif ours.evidence == "statistics":
                checked += check_statistics(ours, theirs)
            elif ours.evidence == "checksum":
                assert (ours.target_checksum, ours.golden_checksum) == (theirs["NPU MD5"], theirs["BENCH MD5"])
                checked += 1
    assert checked >= 0.5 * everything.evidence.isin(["values", "statistics", "checksum"]).sum() > 0
