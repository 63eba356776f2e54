"""Against what msaccucmp itself wrote, with the right values where a case says that it is wrong."""

import csv
import json
import re
from pathlib import Path

import numpy as np
import pytest

from tensordrift.compat.msaccucmp.results import METRICS
from tensordrift.pairing.fusion.graph import Edge
from tensordrift.pairing.fusion.rule_files import read_rules
from tests.ascend.graphs import write_golden, write_op
from tests.conftest import CASES, IN_PROCESS
from tests.dumps import normal

NAMES = sorted(path.parent.name for path in (CASES / "ascend").glob("*/case.json")) or ["convert_absent", "absent"]
CONVERSIONS = [name for name in NAMES if name.startswith("convert")]
COMPARISONS = [name for name in NAMES if name not in CONVERSIONS]
OF_FUSION_FAULT = ("mapping_only", "metric_subset", "range", "select", "single_op")  # its dumps, with other flags
EXITS = {"missing_dumps": 3, "truncated_dump": 3, "nan_inf": 1, "mapping_only": 0, "convert_failures": 3}


@pytest.fixture
def run_case(cases, cli, in_process, tmp_path, monkeypatch):
    """Recomputing adds nothing to msaccucmp's files. The test of the planted faults has it."""
    in_process[-1].write_text(json.dumps(IN_PROCESS | {"recompute": False}))

    def run(name):
        monkeypatch.chdir(cases / "ascend" / name)
        case = json.loads(Path("case.json").read_text())
        output = cli("msaccucmp", *case["peer_args"], "-out", tmp_path / "out", *in_process)
        assert output.code == EXITS.get(name, 1 if case.get("fault") else 0), output.out + output.err
        return case, {re.sub(r"_\d{14}(?=\.csv)", "", path.name): path for path in (tmp_path / "out").iterdir()}

    return run


def table(path):
    with path.open(newline="") as file:
        header, *rows = csv.reader(file)
    names = [f"golden {name}" if name in header[:at] else name for at, name in enumerate(header)]
    return header, [dict(zip(names, row, strict=True)) for row in rows]


def numbers(text):
    return [float(word) for word in re.findall(r"-?(?:[\d.]+|inf|nan)", text.lower())]


def assert_rows_agree(ours, expected, slack=2e-6):
    for column, cell in expected.items():
        if column in METRICS or column.endswith("Error") or cell.endswith("\t"):
            allowed = 1.1e-3 if column == "StandardDeviation" else slack
            assert (ours[column] == "NaN") == (cell == "NaN"), (column, ours)
            np.testing.assert_allclose(numbers(ours[column]), numbers(cell), 1e-4, allowed, err_msg=f"{column} {ours}")
        elif column.endswith("Path") and cell != "NaN":
            assert Path(ours[column]).resolve() == Path(cell).resolve()
        elif column != "CompareFailReason":
            assert ours[column] == cell, (column, ours)


def without(row, *columns):
    return {name: cell for name, cell in row.items() if name.removeprefix("golden ") not in columns}


def corrected(name, case, row, rows):
    """What a row of the reference should have been."""
    for wrong in case.get("reference_wrong", []):
        if wrong.get("op") == row["NPUDump"]:
            return without(row, "TensorIndex")
        if wrong.get("tensor") == row["TensorIndex"]:
            right = wrong.get("right") or dict.fromkeys(METRICS, "NaN")
            row = without(row | right, "StandardDeviation", "Shape", "DataType", "Address")
    if name == "device_vs_device_nhwc" and row.get("Shape", "").endswith(",16]"):
        row = without(row, "StandardDeviation")  # of the few channels that the reference sees
    if name.startswith("ffts") and ":input:" in row["TensorIndex"]:  # joined, it is its producer's output
        producer = rows[rows.index(row) - 1]
        return row | {key: producer[key] for key in (*METRICS, "Shape", "DataType", "golden DataType")}
    if row.get("CosineSimilarity") == "nan":  # the other metrics cover the finite positions
        matched = row["NPUDump"] == "both_inf"
        return without(row, *METRICS) | (
            {} if matched else {"CosineSimilarity": "nan", "RelativeEuclideanDistance": "inf"}
        )
    return row


@pytest.mark.parametrize("name", COMPARISONS)
def test_a_comparison_writes_the_references_files(name, run_case):
    case, written = run_case(name)
    expected = {path.name: path for path in Path("expected").glob("*")}
    if Path("expected.csv").exists():
        expected["mapping.csv" if "-map" in case["peer_args"] else "result.csv"] = Path("expected.csv")
    assert written.keys() == expected.keys()
    for file, path in expected.items():
        if path.suffix == ".npy":
            np.testing.assert_array_equal(np.load(written[file]), np.load(path), strict=True)
        elif file == "advisor_summary.txt":
            assert written[file].read_text().splitlines()[:2] == path.read_text().splitlines()[:2]
        elif path.suffix == ".txt":
            ours, theirs = (dict(line.split(":") for line in p.read_text().splitlines()) for p in (written[file], path))
            assert_rows_agree(ours, theirs)
        else:
            (our_header, ours), (header, rows) = table(written[file]), table(path)
            if "-cf" in case["peer_args"]:  # the reference drops inserted ops
                ours = [row for row in ours if row["Index"] in {row["Index"] for row in rows}]
            assert (our_header, len(ours)) == (header, len(rows))
            for our_row, row in zip(ours, rows, strict=True):
                assert_rows_agree(our_row, corrected(name, case, row, rows) if "TensorIndex" in row else row)


@pytest.mark.parametrize("name", CONVERSIONS)
def test_a_conversion_writes_the_references_files(name, run_case):
    case, written = run_case(name)
    if case.get("reference_wrong"):
        expected = sorted(Path("correct").iterdir())
        for ours, path in zip(sorted(written.values()), expected, strict=True):
            assert f".{path.stem}." in ours.name
            np.testing.assert_array_equal(np.load(ours), np.load(path), strict=True)
        return
    assert written.keys() == {path.name for path in Path("expected").iterdir()}
    for path in Path("expected").iterdir():
        ours = written[path.name]
        if path.suffix == ".npy":
            np.testing.assert_array_equal(np.load(ours), np.load(path), strict=True)
        elif path.suffix == ".txt":
            assert set(ours.read_text().split()) == {f"{Path.cwd()}/{line}" for line in path.read_text().split()}
        else:
            assert ours.read_bytes() == path.read_bytes()


@pytest.mark.parametrize("name", sorted({*COMPARISONS} - {"nan_inf", *OF_FUSION_FAULT}))
def test_a_comparison_names_the_planted_fault(name, cases, compare):
    folder = cases / "ascend" / name
    case = json.loads((folder / "case.json").read_text())
    rules = {key: folder / case[key] for key in ("fusion_rules", "quant_rules", "unfused_rules") if case[key]}
    result = compare(folder / case["target"], folder / case["golden"], **rules)
    if fault := case.get("fault"):
        assert [(found.tensor, found.rank) for found in result.faults.itertuples()] == [
            (fault["first_bad_tensor"], int(name == "dump_tree"))
        ]
    else:
        assert result.verdict == ("incomplete" if EXITS.get(name) == 3 else "pass")


@pytest.mark.parametrize("name", ["nms", "tdnn", "resnet50_int8"])
def test_a_real_graph_pairs_as_the_reference_pairs_it(name, cases):
    folder = cases / "ascend" / "public" / name
    graph, differences = read_rules(str(folder / "fusion.json")), []
    for row in table(folder / "expected_pairs.csv")[1]:
        node = graph.by_name[row["Op"]]
        relation = graph.relation(node).title().replace("_", "").replace("Many", "Multi")
        assert (node.group, node.id, relation) == (int(row["Index"]), int(row["OpSequence"]), row["Relation"])
        assert node.is_inner == int(row["Inner"])
        if row["Tensor"]:
            role, number = row["Tensor"].split(":")
            source = graph.source(Edge(node.name, int(number)) if role == "output" else node.inputs[int(number)])
            if source.origin != (Edge(row["GoldenName"], int(row["GoldenIndex"])) if row["GoldenName"] else None):
                differences.append((row["Tensor"], *source.origin))
    cast = "PartitionedCall_RandomNormalLike_327_mul_171", 0
    right = {"nms": [("input:1", "onnx::Gather_1764_0", 0)], "tdnn": [("output:0", *cast), ("input:0", *cast)]}
    assert differences == right.get(name, [])


def test_every_convolution_of_the_int8_resnet_is_accounted_for(cases, compare, sql, tmp_path):
    rules = cases / "ascend/public/resnet50_int8/fusion.json"
    nodes, real = read_rules(str(rules)).nodes, normal(4, 64)
    codes = np.round(real * 30)
    for node in (node for node in nodes if node.runs):
        outputs = [codes.astype(np.int8) if out.dtype == "DT_INT8" else real.astype(np.float16) for out in node.outputs]
        write_op(tmp_path / "t", node.name, outputs, kind=node.type, task=node.id)
        write_golden(tmp_path / "quantised", {o.origin: codes if o.codes else real for o in node.outputs if o.origin})
        write_golden(tmp_path / "plain", {o.origin: real for o in node.outputs if o.origin and not o.codes})
    convolutions = "SELECT count(DISTINCT op) AS n FROM tensors WHERE op_type = 'Conv2D' AND run_id = '{}' AND {}"
    result = compare(tmp_path / "t", tmp_path / "quantised", fusion_rules=rules)
    assert result.verdict == "pass"
    assert sql(convolutions.format(result.run_id, "evidence = 'values'")) == [{"n": 53}]
    result = compare(tmp_path / "t", tmp_path / "plain", fusion_rules=rules)
    assert sql(convolutions.format(result.run_id, "(evidence = 'values' OR reason IS NOT NULL)")) == [{"n": 53}]
    assert sql(convolutions.format(result.run_id, "evidence = 'values' AND dtype = 'float16'")) == [{"n": 18}]
