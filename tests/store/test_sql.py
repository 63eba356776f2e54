import json
import math

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tensordrift.store import folders, schema
from tests.dumps import normal, write_npy

A = normal(9)


@pytest.fixture
def sides(tmp_path):
    target = write_npy(tmp_path / "t", {"=1+1": A, "nan": A * np.nan, "zero": A * 0})
    return target, write_npy(tmp_path / "g", {"=1+1": A, "nan": A, "zero": A})


@pytest.fixture
def result(sides, compare):
    return compare(*sides, name="first", labels={"device": "npu"})


def test_the_views_have_the_promised_columns(result, sql):
    for view, columns in schema.TABLES.items():
        assert {row["column_name"]: row["column_type"] for row in sql(f"DESCRIBE {view}")} == columns
    [run] = sql("SELECT run_id, kind, verdict, name, labels['device'] AS device, flow_run_id FROM runs")
    assert list(run.values()) == [result.run_id, "compare", "fail", "first", "npu", None]


def test_nan_is_nan_and_not_computed_is_null(result, sql):
    assert sql("SELECT name, rel_l2 FROM tensors WHERE isnan(cosine)") == [{"name": "nan", "rel_l2": "Infinity"}]
    assert sql("SELECT name FROM tensors WHERE cosine IS NULL") == [{"name": "zero"}]
    assert math.isinf(result.tensors.rel_l2[1])


@pytest.mark.parametrize(
    "query",
    [
        "DROP VIEW runs",
        "COPY runs TO '{file}'",
        "COPY (PIVOT tensors ON rank USING count(*)) TO '{file}'",
        "SELECT 1; COPY runs TO '{file}'",
        "SELECT 1); COPY runs TO '{file}'; FROM (SELECT 1",
        "SET enable_external_access = true",
        "ATTACH '{file}.duckdb'",
        "FROM read_text('{outside}')",
        "SELEKT 1",
        "SELECT nothing FROM runs",
        "",
    ],
)
def test_sql_only_reads_and_only_the_store(result, cli, store, sides, query):
    before = {path: path.read_bytes() for path in store.rglob("*") if path.is_file()}
    output = cli("sql", query.format(file=next(iter(before)), outside=sides[0] / "nan.npy"))
    assert (output.code, output.out) == (2, "")
    assert {path: path.read_bytes() for path in store.rglob("*") if path.is_file()} == before


@pytest.mark.parametrize(
    "query",
    [
        "SELECT '行;' AS a; -- the end",
        "-- first\nFROM runs;;",
        "PIVOT tensors ON rank USING max(rel_l2) GROUP BY name",
        "SUMMARIZE SELECT n FROM tensors",
        "SHOW TABLES",
    ],
)
def test_every_kind_of_query_is_accepted(result, sql, query):
    assert sql(query)


def test_csv_keeps_names_as_text(result, cli):
    output = cli("sql", "SELECT name, -1.5 AS x, '-2' AS y FROM tensors LIMIT 1", "--format", "csv")
    assert output.out == "name,x,y\n'=1+1,-1.5,-2\n"


def test_the_store_may_lie_anywhere_and_move(tmp_path, sides, compare, cli):
    compare(*sides, store=tmp_path / "rank=9")
    moved = (tmp_path / "rank=9").rename(tmp_path / "rank=9 it's [a] 库*")
    assert cli("sql", "SELECT DISTINCT rank FROM tensors", "--store", moved, "--format", "json").json == [{"rank": 0}]


def test_an_empty_store_has_empty_views(store, sql):
    (store / "runs").mkdir(parents=True)
    assert sql("SELECT count(rel_l2) AS n FROM tensors") == [{"n": 0}]


def test_a_missing_or_newer_store_is_named(cli, store, sides, compare):
    assert "no store at" in cli("runs").err
    path = folders.run_folder(store, compare(*sides).run_id) / "runs.parquet"
    table = pq.read_table(path)
    pq.write_table(table.drop_columns("format_version").append_column("format_version", pa.array([99])), path)
    assert "store format 99" in cli("runs").err


def test_runs_lists_the_latest_first(result, sides, compare, cli):
    later = compare(sides[1], sides[1])
    listed = json.loads(cli("runs", "--json").out)
    assert [(run["run_id"], run["verdict"]) for run in listed] == [(later.run_id, "pass"), (result.run_id, "fail")]
    assert result.run_id in cli("runs").out
