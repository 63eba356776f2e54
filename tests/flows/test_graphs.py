"""Each flow has the right edges in Prefect's graph, and gives the tables that --direct gives."""

import json
import shutil
from itertools import pairwise

import numpy as np
import pytest

from tensordrift.store import parquet, published
from tests.ascend.networks import compiled, framework
from tests.diagnosis.models import write_run
from tests.dumps import BF16, SAMPLES, normal, write_safetensors
from tests.nightly.sites import SECOND, Site, write_model
from tests.servers import command

pytestmark = pytest.mark.xdist_group("prefect")

# A tiny budget makes a batch of each tensor.
SETTINGS = {"resources": {"workers": 0, "memory_mb": 0.01}}
BATCH = "convert and compare"


def edges(server, flow_run_id, last):
    tasks = server.ended_tasks(flow_run_id, last)
    names = {task["id"]: task["name"] for task in tasks}
    inputs = ((task["name"], given) for task in tasks for each in task["task_inputs"].values() for given in each)
    return {(names[given["id"]], name) for name, given in inputs}


def stored(store, run_id):
    tables = {name: parquet.read(store, run_id, name) for name in parquet.stored_tables(store, run_id)}
    tables["runs"] = tables["runs"].drop_columns(["started_at", "seconds", "flow_run_id"])
    return {name: repr(table.drop_columns("run_id").to_pylist()) for name, table in tables.items()}


def modules(folder, _cli):
    return ["compare", write_model(folder / "t", {SECOND: 2}), write_model(folder / "g")], []


def graph(folder, _cli):
    compiled(folder / "t", gain=1.05).rules()
    framework(folder / "g")
    rules = "--fusion-rules", folder / "t.json"
    return ["compare", folder / "t", folder / "g", *rules], ["parse rules"]


def checkpoint(folder, _cli):
    sides = [write_safetensors(folder / f"{k}.safetensors", {"a": normal(8, 8) * k, "b": normal(9)}) for k in (2, 1)]
    return ["checkpoint", *sides], []


def one_dump(folder, _cli):
    return ["check", write_run(folder / "t", BF16, {(2, "gradient"): lambda d: d * np.nan})], []


def night(folder, cli):
    site = Site(folder, cli)
    site.configure(site.job(settings=SETTINGS))
    site.dump({SECOND: 2})
    return ["nightly", site.suite], []


def test_a_night_measures_updates(server, tmp_path, sql):
    golden = SAMPLES / "capture-v1/golden"
    job = {"name": "gpt", "target": str(shutil.copytree(golden, tmp_path / "target")), "golden": str(golden)}
    (tmp_path / "suite.yaml").write_text(json.dumps({"jobs": [{**job, "settings": {"resources": {"workers": 0}}}]}))
    assert command("nightly", tmp_path / "suite.yaml").returncode == 0
    assert sql("SELECT count(update_rel_l2) AS n FROM tensors") == [{"n": 7}]


@pytest.mark.parametrize("make", [modules, graph, checkpoint, one_dump, night])
def test_the_batches_feed_the_merge_and_direct_gives_the_same_tables(make, server, tmp_path, cli, store, sql):
    arguments, before_pairing = make(tmp_path, cli)
    if make is not night:
        (tmp_path / "settings.yaml").write_text(json.dumps(SETTINGS))
        arguments += ["--config", tmp_path / "settings.yaml"]
    finished = command(*arguments)
    assert finished.returncode == 1, finished.stderr
    assert cli(*arguments, "--direct", "--store", direct := tmp_path / "direct").code == 1
    [run] = sql("SELECT run_id, flow_run_id FROM runs")
    assert stored(store, run["run_id"]) == stored(direct, *published.names(direct))

    found = edges(server, run["flow_run_id"], "notify" if make is night else "publish")
    batches = {name for _, name in found if name.startswith(BATCH)}
    assert len(batches) > 1 or make is one_dump  # whose own statistics tell of NaN
    assert {(a, b) for a, b in found if batches & {a, b}} == {
        edge for batch in batches for edge in (("split", batch), (batch, "merge ranks"))
    }
    of_ops = {name for _, name in found if name.startswith("recompute")}
    assert bool(of_ops) == (make is not checkpoint)
    assert found >= {edge for batch in of_ops for edge in (("split ops", batch), (batch, "merge ranks"))}
    head, tail = ["discover", *before_pairing, "pair", "split"], ["merge ranks", "judge", "publish"]
    if make is night:
        head, tail = ["find the dump", *head], [tail[0], "add history", *tail[1:], "report", "notify"]
    assert found >= {*pairwise(head), *pairwise(tail)}
