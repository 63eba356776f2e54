"""A store that the first release wrote must open in every later one; one from a later release is refused."""

import shutil
from xml.etree import ElementTree

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tensordrift.store.schema import FORMAT_VERSION
from tensordrift.store.sql import connect
from tests.dumps import SAMPLES

FAULTY = "Functional.linear.1.forward"


@pytest.fixture(autouse=True)
def stored(store):
    shutil.copytree(SAMPLES / "store-v1", store)


@pytest.fixture
def runs(sql):
    return sql("SELECT run_id, kind, name, verdict, format_version FROM runs ORDER BY started_at")


def test_every_stored_column_is_in_its_view_with_its_values(store):
    with connect(store) as database:
        for path in store.glob("runs/*/*.parquet"):
            kept = pq.read_table(path)
            query = f"FROM {path.stem} WHERE run_id = '{path.parent.name}'"
            shown = database.sql(query).to_arrow_table().select(kept.column_names)
            assert repr(shown.to_pylist()) == repr(kept.to_pylist())


def test_the_runs_and_their_history_are_as_they_were(cli, sql, runs):
    assert [(run["name"], run["verdict"], run["format_version"]) for run in runs] == [
        ("scaled", "fail", 1),
        ("fused", "pass", 1),
        ("gpt", "fail", 1),
        ("gpt", "pass", 1),
        ("graph", "fail", 1),
        ("sharded", "pass", 1),
    ]
    assert [run["first_fault"] for run in cli("runs", "--json").json] == [None, "conv1relu1", *[None, FAULTY] * 2]
    assert cli("runs", "scaled", "--json").json["first_fault"]["kind"] == "scaled"
    [baseline] = cli("baseline", "list", "--json").json
    assert (baseline["job"], baseline["run_id"]) == ("gpt", runs[2]["run_id"])
    views = [row["name"] for row in sql("SHOW TABLES")]
    [counts] = sql("SELECT " + ", ".join(f"(SELECT count(*) FROM {view}) AS {view}" for view in views))
    assert (counts["nights"], counts["key_pieces"], counts["faults"]) == (2, 2, 3)


@pytest.mark.parametrize("number", range(6))
def test_a_run_is_judged_reported_and_exported(cli, runs, tmp_path, number):
    run_id, verdict = runs[number]["run_id"], runs[number]["verdict"]
    assert cli("judge", run_id, "--json").json["verdict"] == verdict
    assert cli("report", run_id, "--out", tmp_path / "x.html").code == 0
    assert run_id in (tmp_path / "x.html").read_text()
    assert cli("report", run_id, "--format", "junit", "--out", tmp_path / "x.xml").code == 0
    assert len(ElementTree.parse(tmp_path / "x.xml").findall(".//failure")) == (verdict == "fail")
    assert cli("export", run_id, "--out", tmp_path / "x.duckdb").code == 0
    with duckdb.connect(tmp_path / "x.duckdb") as database:
        assert database.sql("SELECT verdict FROM runs").fetchall() == [(verdict,)]


def test_judging_again_fills_the_columns_that_were_not_stored(cli, sql):
    query = "SELECT failed_check FROM tensors JOIN runs USING (run_id) WHERE status = 'fault' AND runs.name = '{}'"
    assert sql(query.format("scaled")) == [{"failed_check": None}]
    before, after = (cli(*line.split(), "--json").json for line in ("runs scaled", "judge scaled --name again"))
    assert sql(query.format("again")) == [{"failed_check": "growth"}]
    assert after["first_fault"]["detail"].startswith(before["first_fault"]["detail"] + " (check: growth")


def test_judging_again_replaces_the_remarks_of_an_earlier_judge(cli, sql, store, runs):
    path = store / "runs" / runs[1]["run_id"] / "runs.parquet"
    [record] = (table := pq.read_table(path)).to_pylist()
    record |= {"problems": ["an old judge's words", "a rank is missing"], "judged_remarks": ["an old judge's words"]}
    pq.write_table(pa.Table.from_pylist([record], table.schema), path)
    assert cli("judge", "fused").code == 3
    assert sql("SELECT problems FROM runs WHERE kind = 'judge'") == [{"problems": ["a rank is missing"]}]


@pytest.mark.parametrize(
    "line",
    [
        *("runs", "runs scaled", 'sql FROM"tensors"', "judge scaled", f"inspect {FAULTY} --run scaled"),
        *("report scaled", "export scaled --out x.csv", "prune --keep-days 0", "nightly suite.yaml --direct"),
        *("merge scaled --direct", "merge {store} --store other --direct", "merge {run} --store other --direct"),
        *("baseline list", "baseline accept gpt --why x", "baseline revoke gpt --why x"),
    ],
)
def test_a_newer_format_is_refused_by_name(cli, store, tmp_path, monkeypatch, line):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "dump").mkdir()
    (tmp_path / "suite.yaml").write_text("jobs: [{name: gpt, target: dump, golden: golden}]")
    path = min(store.glob("runs/*/runs.parquet"))
    table = pq.read_table(path).drop_columns("format_version")
    pq.write_table(table.append_column("format_version", pa.array([FORMAT_VERSION + 1])), path)
    before = sorted(store.glob("runs/*")), sorted(store.glob("baselines/*"))
    output = cli(*(word.format(store=store, run=path.parent) for word in line.split()))
    assert output.code == 2
    assert f"store format {FORMAT_VERSION + 1}" in " ".join((output.out + output.err).split())
    assert (sorted(store.glob("runs/*")), sorted(store.glob("baselines/*"))) == before


@pytest.mark.parametrize(
    ("folder", "op", "kind"),
    [("capture-v1", "Module.2.Linear.forward.0", "scaled"), ("capture-v2", "Module.0.Embedding.update.0", "optimizer")],
)
def test_a_capture_of_an_earlier_release_opens_whole(compare, folder, op, kind):
    faulty, golden = SAMPLES / folder / "faulty", SAMPLES / folder / "golden"
    stored = sum(path.read_text().count('"role"') for path in golden.rglob("capture.json"))
    rows = compare(golden, golden).tensors
    is_operand = rows.reason.fillna("").str.startswith("an operand of the optimizer")
    assert (len(rows), set(rows.status[~is_operand])) == (stored, {"identical"})
    fault = compare(faulty, golden).first_fault
    assert (fault.step, fault.op, fault.kind) == (0, op, kind)
