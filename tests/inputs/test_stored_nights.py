"""A store that the second release wrote, with its nights, logs and error maps, must open in every later one."""

import shutil

import pyarrow.parquet as pq
import pytest

from tensordrift.store.sql import connect, damage
from tests.dumps import SAMPLES
from tests.nightly.sites import SECOND


@pytest.fixture(autouse=True)
def stored(store):
    shutil.copytree(SAMPLES / "store-v1-nights", store)


def test_every_stored_column_is_in_its_view_with_its_values(store):
    paths = list(store.glob("runs/*/*.parquet"))
    assert ({path.stem for path in paths} >= {"error_maps", "tokens", "rank_errors"}, damage(store)) == (True, [])
    with connect(store) as database:
        for path in paths:
            kept = pq.read_table(path)
            shown = database.sql(f"FROM {path.stem} WHERE run_id = '{path.parent.name}'").to_arrow_table()
            assert repr(shown.select(kept.column_names).to_pylist()) == repr(kept.to_pylist())


def test_the_nights_are_as_they_were(cli, sql, store):
    good, bad = sql("FROM nights ORDER BY night")
    assert (good["verdict"], bad["first_fault"], bad["last_good_commit"]) == ("pass", SECOND, "a" * 40)
    assert [baseline["run_id"] for baseline in cli("baseline", "list", "--json").json] == [bad["run_id"]]
    [missed] = sql("FROM missed_nights")
    assert (missed["outcome"], (store / missed["log"]).read_text()) == ("error", "out of memory\n")
    assert cli("report", "--overview").code == 0
    assert missed["log"].removeprefix("reports/") in (store / "reports/index.html").read_text()


@pytest.mark.parametrize(
    ("name", "op"),
    [("gpt", SECOND), ("training", "Module.0.Embedding.update.0"), ("sharded", None), ("logits", "logits")],
)
def test_a_run_is_reported_and_judged_as_it_was(cli, tmp_path, name, op):
    assert cli("report", name, "--out", tmp_path / "x.html").code == 0
    judged = cli("judge", name, "--json").json
    assert (judged["verdict"], judged["first_fault"] and judged["first_fault"]["op"]) == ("fail" if op else "pass", op)
