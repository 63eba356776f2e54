import json
import shutil
import zipfile

import duckdb
import pyarrow.parquet as pq
import pytest

from tensordrift.reports import sheets
from tests.servers import command
from tests.sharding import write_mlps
from tests.workbooks import read_csv, read_xlsx

TERM, TOTAL = "Torch.mul.0.forward.output.0", "Distributed.all_reduce.0.forward.output.0"


def by_name(rows):
    return {row["name"]: row for row in rows}


@pytest.mark.parametrize("bad", [None, 10])
def test_ranks_stand_side_by_side_in_numeric_order(write_ranks, compare, cli, tmp_path, bad):
    result = compare(*write_ranks(12, bad))
    output = cli("merge", "--direct", "--metric", "rel_l2", "MaxAbsErr", "--out", tmp_path / "ranks.xlsx")
    assert output.code == (0 if bad is None else 1)
    book = read_xlsx(tmp_path / "ranks.xlsx")
    assert list(book) == ["rel_l2", "MaxAbsErr"]
    rows = by_name(book["MaxAbsErr"])
    assert list(rows[TERM])[5:] == [f"rank{rank}" for rank in range(12)]
    stored = result.tensors[result.tensors.name == TERM]
    assert [rows[TERM][f"rank{rank}"] for rank in stored["rank"]] == pytest.approx(list(stored.max_abs_err))
    assert rows["Torch.abs.0.forward.output.0"]["rank1"] == ""
    assert rows[TOTAL]["groups"] == "0-11"
    assert (rows[TERM]["stands_out"], rows[TOTAL]["stands_out"]) == (bad or "", "")
    assert ("rank10" in output.out, "stands out" in output.out) == (bad is not None,) * 2


def test_every_format_holds_the_same_numbers(write_ranks, compare, cli, tmp_path):
    compare(*write_ranks(bad=2, mode="statistics"))
    for suffix in ("csv", "parquet", "xlsx"):
        cli("merge", "--direct", "--op", "Torch.*", "--out", tmp_path / f"ranks.{suffix}")
    [(metric, sheet)] = read_xlsx(tmp_path / "ranks.xlsx").items()
    tables = [sheet, read_csv(tmp_path / "ranks.csv"), pq.read_table(tmp_path / "ranks.parquet").to_pylist()]
    assert metric == "NormRelativeErr"
    assert [float(by_name(rows)[TERM]["rank2"]) for rows in tables] == pytest.approx([2] * 3, rel=0.01)
    assert all(TOTAL not in by_name(rows) for rows in tables)


def test_msprobes_file_selects_ops_and_metrics(write_ranks, compare, cli, tmp_path):
    compare(*write_ranks())
    (tmp_path / "m.yaml").write_text("api:\n- reduce\n- nothing\ncompare_index:\n- Cosine\n- Max diff\n")
    output = cli("merge", "--direct", "--config", tmp_path / "m.yaml", "--out", tmp_path / "ranks.xlsx")
    book = read_xlsx(tmp_path / "ranks.xlsx")
    assert list(book) == ["Cosine", "Max diff"]
    assert all("all_reduce" in row["name"] for row in book["Cosine"])
    assert "'nothing' selects no tensor" in output.err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--metric", "cosin"], "no metric 'cosin'"),
        (["--metric", "1; DROP VIEW runs"], "no metric"),
        (["--op", "reduce"], "No tensor of run"),
        (["--step", "4"], "No tensor of run"),
        (["--out", "ranks.txt"], "ends in .xlsx, .csv, .parquet"),
        (["--out", "/dev/null/ranks.csv"], "Cannot write"),
        (["no/such/folder"], "does not exist"),
        (["nameless"], "no run 'nameless'"),
    ],
)
def test_bad_usage_names_the_cause(write_ranks, compare, cli, flags, message):
    compare(*write_ranks(2))
    output = cli("merge", *flags, "--direct")
    assert (output.code, message in output.err) == (2, True), output.err


@pytest.mark.parametrize("text", ["=1+1", "-x", "<r><t>x</t></r>", "http://example.invalid"])
def test_text_stays_text(write_ranks, compare, cli, tmp_path, text):
    compare(*write_ranks(2, text=text))
    for name, table, column in (("merge", "rel_l2", "rank0"), ("export", "tensors", "target_value")):
        for suffix in ("csv", "xlsx"):
            assert cli(name, "--out", tmp_path / f"out.{suffix}", *["--direct"] * (name == "merge")).code == 0
        argument = "Torch.mul.0.forward.input.1"
        assert by_name(read_xlsx(tmp_path / "out.xlsx")[table])[argument][column].rstrip() == text
        assert by_name(read_csv(tmp_path / "out.csv"))[argument][column] == "'" * (text[0] in "=+-@") + text
        with zipfile.ZipFile(tmp_path / "out.xlsx") as book:
            pages = b"".join(book.read(page) for page in book.namelist() if "worksheets/" in page)
        assert b"<f>" not in pages
        assert b"<hyperlink" not in pages


def test_a_sharded_run_has_one_column(tmp_path, compare, cli):
    compare(write_mlps(tmp_path / "target", {"tp": 2}), write_mlps(tmp_path / "golden"), shards="auto")
    assert cli("merge", "--direct", "--out", tmp_path / "ranks.csv").code == 0
    assert list(read_csv(tmp_path / "ranks.csv")[0])[-2:] == ["stands_out", "whole"]


@pytest.mark.parametrize("bad", [None, 3])
def test_hosts_are_judged_as_a_whole(write_ranks, compare, cli, sql, tmp_path, bad):
    target, golden = write_ranks(bad=bad)
    whole = compare(target, golden)
    # One host sees all of the golden, and the other has a store of its own.
    for rank in (0, 1):
        shutil.copytree(target / f"step0/rank{rank}", tmp_path / f"host/step0/rank{rank}")
    first, second = compare(tmp_path / "host", golden), compare(target, golden, ranks=[2, 3], store=tmp_path / "other")
    assert first.verdict != "pass"
    merged = cli("merge", first.run_id, tmp_path / "other", "--direct", "--json").json
    assert (merged["verdict"], merged["counts"]) == (whole.verdict, whole.counts)
    if bad:
        assert (merged["first_fault"]["rank"], merged["first_fault"]["kind"]) == (bad, whole.first_fault.kind)
    [run] = sql(f"SELECT kind, parent_run_ids FROM runs WHERE run_id = '{merged['run_id']}'")
    assert run == {"kind": "merge", "parent_run_ids": [first.run_id, second.run_id]}
    name = sql("SELECT min(name) AS name FROM tensors WHERE rank = 3 AND evidence = 'values'")[0]["name"]
    assert "Inspect the run that read the dumps" in cli("inspect", name, "--rank", 3).err


def test_a_forgotten_host_is_incomplete_and_an_overlap_is_refused(write_ranks, compare, cli):
    pair = write_ranks()
    runs = [compare(*pair, ranks=ranks).run_id for ranks in ([0], [1, 2], [2, 3])]
    forgotten, twice = cli("merge", *runs[:2], "--direct"), cli("merge", *runs, "--direct")
    assert (forgotten.code, "None of the runs has rank 3 of step 0" in forgotten.out) == (3, True)
    assert (twice.code, "both hold rank 2 of step 0" in twice.err) == (2, True)


def test_export_writes_every_format(write_ranks, compare, cli, tmp_path):
    run = compare(*write_ranks(bad=1), labels={"host": "a"})
    compare(tmp_path / "golden", tmp_path / "golden")  # a later run
    for suffix in ("csv", "xlsx", "parquet", "duckdb", "duckdb"):
        assert cli("export", run.run_id, "--out", tmp_path / "a b" / f"run.{suffix}").code == 0
    expected, book = list(run.tensors.name), read_xlsx(tmp_path / "a b/run.xlsx")
    shutil.rmtree(tmp_path / "store")
    assert [row["name"] for row in read_csv(tmp_path / "a b/run.csv")] == expected
    assert [row["name"] for row in book["tensors"]] == expected
    assert pq.read_table(tmp_path / "a b/run.parquet")["name"].to_pylist() == expected
    assert (json.loads(book["runs"][0]["labels"]), book["tensors"][0]["shape"]) == ({"host": "a"}, "[8, 64]")
    with duckdb.connect(tmp_path / "a b/run.duckdb", read_only=True) as database:
        query = "SELECT verdict, rank, shape FROM runs JOIN faults USING (run_id) JOIN tensors USING (rank, seq)"
        assert database.execute(query).fetchall() == [("fail", 1, [8, 64])]


def test_export_takes_one_table_and_leaves_the_store_alone(write_ranks, compare, cli, store, tmp_path):
    run = compare(*write_ranks(2, bad=1))
    cli("export", "--table", "faults", "--out", tmp_path / "faults.csv")
    assert [row["rank"] for row in read_csv(tmp_path / "faults.csv")] == ["1"]
    assert "It has: runs, tensors, faults" in cli("export", "--table", "x", "--out", tmp_path / "x.csv").err
    assert cli("export", "--out", store / "runs" / run.run_id / "faults.parquet").code == 2


def test_a_long_table_goes_on_in_further_sheets(tmp_path, monkeypatch):
    monkeypatch.setattr(sheets, "MOST_ROWS", 2)
    cells = [1.5, float("nan"), -float("inf"), 2**60, True]
    sheets.write_xlsx(tmp_path / "long.xlsx", [sheets.Sheet("rows", ["a"], [[cell] for cell in cells])])
    pages = {title: [row["a"] for row in rows] for title, rows in read_xlsx(tmp_path / "long.xlsx").items()}
    assert pages == {"rows": [1.5, "nan"], "rows 2": ["-inf", str(2**60)], "rows 3": [True]}


@pytest.mark.xdist_group("prefect")
def test_the_flow_imports_joins_and_arranges(write_results, server, sql, tmp_path):
    results = write_results(bad=2)
    (tmp_path / "host").mkdir()
    for file in results.glob("*rank[23]_*"):
        file.rename(tmp_path / "host" / file.name)
    (tmp_path / "settings.yaml").write_text("resources: {workers: 0}")
    done = command("merge", results, "host", "--out", "ranks.csv", "--config", "settings.yaml", "--json", cwd=tmp_path)
    assert (done.returncode, json.loads(done.stdout)["first_fault"]["rank"]) == (1, 2), done.stderr
    assert by_name(read_csv(tmp_path / "ranks.csv"))[TERM]["stands_out"] == "2"
    [run] = sql("SELECT flow_run_id FROM runs WHERE kind = 'merge'")
    tasks = server.ended_tasks(run["flow_run_id"], last="side by side")
    assert sorted(task["name"] for task in tasks) == ["import", "import", "join hosts", "side by side"]
