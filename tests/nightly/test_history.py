import re
from pathlib import Path

import duckdb

from tests.nightly.sites import FIRST, SECOND, THIRD

DOCS = Path(__file__).parents[2] / "docs"


def test_an_op_is_new_then_still_failing_then_fixed(site, sql):
    site.night({SECOND: 2})
    site.night({SECOND: 2, THIRD: 9})
    (site.dump({THIRD: 9}) / "dump_tensor_data" / f"{SECOND}.output.0.pt").unlink()
    site.outcome()
    site.dump({THIRD: 9})
    fourth = site.run().out
    site.night({SECOND: 2})
    site.night()
    rows = sql(
        "SELECT op, list(night || ' ' || change || ' ' || first ORDER BY night) AS story FROM changes "
        "JOIN (SELECT run_id AS since_run_id, night AS first FROM nights) USING (since_run_id) GROUP BY op"
    )
    assert {row["op"]: row["story"] for row in rows} == {
        SECOND: ["1 new 1", "2 still failing 1", "3 hidden 1", "4 fixed 1", "5 new 5", "6 fixed 5"],
        THIRD: ["2 new 2", "3 still failing 2", "4 still failing 2", "5 fixed 2"],
    }
    assert re.search(f"Still faulty +{THIRD}\nFixed +{SECOND}\n", fourth)
    errors = sql(f"SELECT rel_l2, faulty FROM op_history WHERE op = '{SECOND}' ORDER BY night")
    assert [tuple(row.values()) for row in errors] == [(1, 1), (1, 1), (None, 0), (0, 0), (1, 1), (0, 0)]


def test_an_incomplete_night_does_not_end_a_failure(site):
    first = site.night({SECOND: 2})
    (site.dump() / "dump_tensor_data" / f"{SECOND}.output.0.pt").unlink()
    assert site.outcome()["code"] == 3
    assert site.night({SECOND: 2})["since_run_id"] == first["run_id"]


def test_the_first_passing_nights_measure_the_noise(site, sql):
    site.configure(site.job(noise_nights=2))
    nights = [
        site.night(flips={SECOND: 40}),
        site.night({FIRST: 2, SECOND: 9}),
        *(site.night(flips={SECOND: n}) for n in (10, 60, 60)),
    ]
    assert [night["code"] for night in nights] == [0, 1, 0, 0, 0]
    query = f"FROM tensors JOIN nights USING (run_id) WHERE op = '{SECOND}' AND role = 'output' ORDER BY night"
    rows = sql(query)
    assert [row["noise_rel_l2"] for row in rows] == [None] * 3 + [rows[0]["rel_l2"]] * 2
    assert rows[3]["rel_l2"] > rows[0]["rel_l2"], "the noise does not follow the error"


def test_pruning_keeps_baselines_and_what_the_next_night_needs(site, cli, sql, store, compare):
    site.configure(site.job(noise_nights=1))
    old, baseline = site.night(), site.night({FIRST: 2})
    cli("baseline", "accept", "gpt", "--why", "meant")
    noise, between, last_pass = (site.night({FIRST: 2}) for _ in range(3))
    failing = [site.night(), site.night()]
    by_hand = compare(site.folder / "golden", site.folder / "golden").run_id
    assert "Removed 0 runs" in cli("prune", "--keep-days", 1).out
    assert cli("prune", "--keep-days", "nan").code == 2
    going = [old["run_id"], between["run_id"], by_hand]
    assert cli("prune", "--keep-days", 0, "--dry-run").out.splitlines() == [*going, "Would remove 3 runs."]
    assert cli("prune", "--keep-days", 0).out.splitlines() == [*going, "Removed 3 runs."]
    kept = {night["run_id"] for night in (baseline, noise, last_pass, *failing)}
    assert {row["run_id"] for row in sql("FROM runs")} == kept == {path.stem for path in (store / "reports").glob("2*")}
    assert site.night()["since_run_id"] == failing[0]["run_id"]


def test_a_suite_prunes_only_its_own_nights(site, sql, compare):
    site.configure(keep_days=1e-9)
    by_hand = compare(site.folder / "golden", site.folder / "golden", name="gpt").run_id
    site.night()
    latest = site.night()["run_id"]
    assert {row["run_id"] for row in sql("FROM runs")} == {by_hand, latest}


def test_one_runs_summary(site, cli):
    night = site.night({SECOND: 2})
    assert cli("runs", "gpt", "--json").json == {
        key: night[key] for key in ("run_id", "verdict", "counts", "first_fault")
    }
    assert cli("runs", "latest").out.startswith("FAIL")
    assert cli("runs", "nothing").code == 2


def test_slow_drift_is_found_and_every_recipe_answers(site, sql, store, monkeypatch):
    site.configure(site.job(labels={"device": "npu"}))
    for growing, varying in zip((9, 12, 10, 60, 90, 120), (30, 20, 40, 90, 25, 120), strict=True):
        site.dump(flips={SECOND: growing, THIRD: varying})
        output = site.run()
        assert output.code == 0
    assert [row["op"] for row in sql("FROM drift")] == [SECOND]
    assert re.search(f"Drifting +{SECOND}", output.out)

    site.night({SECOND: 2})
    (site.dump({SECOND: 2}) / "dump_tensor_data" / f"{FIRST}.output.0.pt").unlink()
    site.outcome()
    ours, without_us = (DOCS / "sql.md").read_text().split("## Without tensordrift")
    recipes = re.findall(r"```sql\n(.*?)```", ours, re.DOTALL)
    assert len(recipes) >= 10
    for recipe in recipes:
        assert sql(recipe) or re.search("FROM (tokens|rank_errors)", recipe), recipe  # test_data_parallel.py has those

    monkeypatch.chdir(store)
    [script] = re.findall(r"```sql\n(.*?)```", without_us, re.DOTALL)
    with duckdb.connect() as database:
        assert database.execute(script).fetchall()
        database.execute((DOCS.parent / "src/tensordrift/store/history.sql").read_text())
        assert len(database.execute("FROM nights").fetchall()) == 8
    [program] = re.findall(r"```python\n(.*?)```", without_us, re.DOTALL)
    exec(program, found := {})
    assert len(found["tensors"]) == 6
