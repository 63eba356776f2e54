import json
import shutil
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

import tensordrift
from benchmarks.synthetic_store import write_run
from tensordrift import sample
from tensordrift.reports.html import figures
from tests.browsers import CLOSING, MARKUP
from tests.conftest import IN_PROCESS
from tests.diagnosis.models import write_pair
from tests.dumps import SAMPLES, forward, normal, write_msprobe, write_npy, write_safetensors
from tests.nightly.sites import SECOND
from tests.sharding import write_mlps
from tests.store.nights import write_night

pytestmark = pytest.mark.xdist_group("browser")


def traces(page, chart):
    return {trace.get("name"): trace for trace in page.evaluate(f"document.getElementById('{chart}').data")}


def cells_of(page, rows):
    return [row.locator("td").all_inner_texts() for row in page.locator(rows).all()]


def column(page, name):
    at = page.locator("#table th").all_inner_texts().index(name) + 1
    return page.locator(f"#table td:nth-child({at})").all_inner_texts()


def test_the_chart_shows_which_op_adds_the_error(report, compare, cli, tmp_path, in_process):
    target, golden = write_pair(tmp_path, {(2, "output"): lambda y: y * 1.02})
    fault = compare(target, golden).first_fault
    order = traces(report(), "order")
    assert order["own error, at fault"]["customdata"] == [fault.tensor]
    assert order["own error, at fault"]["y"] == [pytest.approx(0.02, rel=0.1)]
    assert max(order["own error"]["y"]) < 0.003 < max(order["inherited"]["y"])
    assert cli("check", target, *in_process).code == 1
    assert traces(report(), "order")["own error, at fault"]["customdata"]


def test_the_verdict_comes_first_then_the_charts_then_the_table(report, compare):
    folder = Path(sample.__file__).parent
    fault = compare(folder / "target", folder / "golden").first_fault
    page = report()
    header = page.inner_text("header")
    assert page.inner_text("h1").startswith("FAIL")
    assert all(" ".join(fact.split()) in header for fact in (fault.op, fault.detail, fault.source))
    order = traces(page, "order")
    assert fault.tensor in order["fault"]["customdata"]
    band = dict(zip(order["noise band"]["x"], order["noise band"]["y"], strict=True))
    quiet = order["within noise"]
    assert quiet["x"]
    assert all(error <= band[place] for place, error in zip(quiet["x"], quiet["y"], strict=True))
    assert "Torch.addmm.3.forward.output.0" in order["own error"]["customdata"]
    heat, crosses = page.evaluate("document.getElementById('heat').data")
    assert len(heat["z"]) == 4
    assert (fault.rank, fault.op) in zip(crosses["y"], crosses["customdata"], strict=True)

    assert column(page, "name")[0] == fault.tensor
    assert f"(check: {column(page, 'failed_check')[0]}" in fault.detail
    page.click("th:has-text('max_abs_err')")
    errors = [float(text) for text in column(page, "max_abs_err") if text]
    assert errors == sorted(errors, reverse=True)
    page.fill("#search", "ALL_REDUCE.0.forward.input bfloat16")
    assert sorted(column(page, "rank")) == ["0", "1", "2", "3"]
    page.locator("#order").scroll_into_view_if_needed()
    page.locator("#order .trace:last-child .point").first.click(force=True)
    assert set(column(page, "name")) == {order["fault"]["customdata"][0]}


def test_the_trend_shows_the_jobs_nights(report, site):
    nights = [site.night(flips={SECOND: 9}), site.night({SECOND: 2}), site.night({SECOND: 2})]
    page = report()
    trend = traces(page, "trend")
    assert (trend["pass"]["x"], trend["fail"]["x"], trend["fail"]["y"]) == ([0], [1, 2], [1, 1])
    assert nights[1]["run_id"] in page.inner_text("h1")
    assert cells_of(page, "#changes tr:has(.fault)") == [[SECOND, "agrees, 0.00037", "✕ fault, 1"]]


def test_it_says_what_changed_since_the_last_good_night(report, cli, store, tmp_path):
    def night(age, verdict, commit, triton, margin, golden="/golden", **labels):
        environment = {"commit": commit, "python": "3.11", "triton": triton, **labels}
        run = {"target_environment": list(environment.items()), "labels": list(labels.items()), "golden": golden}
        run["settings"] = json.dumps({"rules": {"margin": margin}})
        return write_night(store, age, verdict, error=margin * 1e-3, log="reports/logs/x.log", run=run)

    night(4, "pass", "0" * 40, "3.3", 1)
    good = night(3, "pass", "a" * 40, "3.4", 4, device="npu", gone=MARKUP)
    night(2, "fail", CLOSING, "3.5", 4)
    night(1, "fail", "c" * 40, "3.5", 5, "/other", device=CLOSING)
    page = report()
    assert cells_of(page, "#changes tr:has(td)") == [
        ["commit", "a" * 10, "c" * 10],
        ["triton", "3.4", "3.5"],
        ["label device", "npu", CLOSING],
        ["golden", "/golden", "/other"],
        ["label gone", MARKUP, "not set"],
        ["rules.margin", "4", "5"],
        ["op", "agrees, 0.004", "✕ fault, 0.005"],
    ]
    assert (page.inner_text(".commit"), page.inner_text(".labels")) == ("c" * 40, f"device={CLOSING}")
    assert page.inner_text(".commits").startswith("aaaaaaaaaa..")
    assert [link.get_attribute("href") for link in page.locator("header a").all()] == ["index.html", "logs/x.log"]
    assert page.locator("img, #changes a").count() == 0
    assert cli("report", good, "--out", tmp_path / "mailed.html").code == 0
    mailed = (tmp_path / "mailed.html").read_text().partition("<script")[0]
    assert ("agrees, 0.001" in mailed, "<a " in mailed, "Commits" in mailed) == (True, False, False)


def test_the_tree_opens_at_the_fault_and_the_picture_shows_its_place(report, compare, tmp_path):
    modules = [f"Module.layers.{layer}.{part}.forward.0" for layer in range(3) for part in ("attn.Mix", "mlp.Mix")]
    function = "Torch.roll.0.forward"
    for side in ("t", "g"):
        values, ops = normal(2, 40, 256), {}
        for op in modules:
            output = np.roll(values, 1)
            if op == modules[3]:
                output[:, 32:, 160:192] *= -1 if side == "t" else 1
                ops[function] = forward([values], output)
            ops[op], values = forward([values], output), output
        write_msprobe(tmp_path / side, ops, parents={function: modules[3]})
    compare(tmp_path / "t", tmp_path / "g")
    for side in ("t", "g"):
        shutil.rmtree(tmp_path / side)
    page = report()
    shown = ["layers", "0", "1", "attn › Mix.forward.0", "mlp", function, "Mix.forward.0", "2"]
    assert page.locator("#tree .label:visible").all_inner_texts() == shown
    assert "".join(page.locator("#tree .sign:visible").all_inner_texts()) == "✕✓✕✓✕✕↓↓"
    page.click("#tree .label:text-is('2')")
    page.click(f"#tree [title='{modules[-1]}']")
    assert {name.rsplit(".", 2)[0] for name in column(page, "name")} == {modules[-1]}

    def dark():
        drawn = page.evaluate("document.getElementById('map').data[0]")
        rows, columns = np.nonzero(np.array(drawn["z"]) > drawn["zmin"])
        return (
            drawn["y"][rows.min()],
            drawn["y"][rows.max() + 1],
            drawn["x"][columns.min()],
            drawn["x"][columns.max() + 1],
        )

    assert dark() == (31.5, 39.5, 159.5, 191.5)
    page.select_option("#axes", "axes 0 and 2")
    assert dark() == (-0.5, 1.5, 159.5, 191.5)


def test_many_names_that_are_not_modules_are_grouped(report, tmp_path):
    names = [f"h{number}{['_out', '.weight', '/x.0'][number % 3]}" for number in range(230)]
    golden = {name: normal(9, seed=seed) for seed, name in enumerate(names)}
    faulty = {name: golden[name].copy() for name in names[170:172]}
    for at, values in enumerate(faulty.values()):
        values[at] = np.nan
    write_safetensors(tmp_path / "t.safetensors", golden | faulty)
    write_safetensors(tmp_path / "g.safetensors", golden)
    tensordrift.checkpoint(tmp_path / "t.safetensors", tmp_path / "g.safetensors", config=IN_PROCESS)
    page = report()
    shown = page.locator("#tree .label").all_inner_texts()
    assert (shown[:5], len(shown)) == (
        ["h0_out … h99_out", "h100 … h199", "h100 › weight", "h101 › x.0", "h102_out"],
        103,
    )
    tree, culprit = (page.locator(part).bounding_box() for part in ("#tree", ".culprit"))
    assert tree["y"] < culprit["y"] < tree["y"] + tree["height"]
    assert page.get_attribute(".culprit", "title") == names[170]
    page.select_option("#fault", index=1)
    assert page.inner_text("#cells") == "Crosses mark 1 NaN and 0 Inf, the first in [1]."


def test_a_run_of_the_first_release_is_drawn(report, store, sql):
    shutil.copytree(SAMPLES / "store-v1", store)
    page = report(sql("FROM nights WHERE verdict = 'fail'")[0]["run_id"])
    assert (page.is_visible(".culprit"), page.locator("#map").count()) == (True, 0)


def test_names_stay_text_and_infinity_is_drawn(report, compare, tmp_path):
    values = normal(8, 8)
    for side, output in (("t", values * np.nan), ("g", values)):
        write_msprobe(tmp_path / side, {f"Module.{MARKUP}.forward.0": forward([values], output)})
    compare(tmp_path / "t", tmp_path / "g", name=CLOSING)
    page = report()
    assert (MARKUP in page.inner_text(".first-fault"), CLOSING in page.inner_text(".run")) == (True, True)
    assert MARKUP in column(page, "name")[0]
    assert "Infinity" in column(page, "rel_l2")
    page.locator("#order .point").last.hover(force=True)
    assert MARKUP in page.text_content("#order .hovertext")
    assert (MARKUP in page.inner_text(".culprit"), MARKUP in page.text_content("#fault")) == (True, True)
    assert page.locator("img, b:not(.run > b), a:not(.modebar *)").count() == 0


@pytest.mark.parametrize("kind", ["identical", "unpaired", "statistics"])
def test_a_run_with_little_to_draw(report, compare, tmp_path, kind):
    ops = {"Torch.add.0.forward": forward([normal(9)], normal(9))}
    target = write_msprobe(tmp_path / "t", ops, mode="statistics" if kind == "statistics" else "tensor")
    result = compare(target, write_npy(tmp_path / "g", {"other": normal(9)}) if kind == "unpaired" else target)
    page = report()
    assert page.inner_text(".verdict") == result.verdict.upper()
    assert len(column(page, "name")) == sum(result.counts.values())


def test_a_large_run_is_summarised_and_keeps_its_one_fault(store, monkeypatch):
    monkeypatch.setattr(figures, "OPS", 5)
    run_id, fault = write_run(store, rows=40_000, ranks=128 + 2, faulty=True)
    drawn = figures.figures(store, run_id, fault)
    assert (len(drawn["table"]["name"]), len(set(drawn["heat"]["band"]))) == (figures.ROWS, figures.CELLS[1])
    assert (drawn["tree"]["op"][2], drawn["tree"]["status"]) == (fault.op, ["ok", "ok", "fault", *["inherited"] * 2])
    for figure in ("order", "heat", "table"):
        found = zip(drawn[figure]["status"], drawn[figure]["rank"], strict=True)
        assert [rank for status, rank in found if status == "fault"] == [fault.rank]


def test_junit_for_one_run(site, cli, tmp_path):
    site.night({SECOND: 2})
    assert cli("report", "gpt", "--format", "junit", "--out", tmp_path / "junit.xml").code == 0
    failure = ElementTree.parse(tmp_path / "junit.xml").find("testsuite/testcase[@name='gpt']/failure")
    assert failure.get("message").startswith(SECOND)
    assert "Cannot write" in cli("report", "--out", tmp_path).err


def test_logits_are_drawn_by_position(compare, report, tmp_path):
    golden = 3 * normal(2, 20, 50)
    target = np.where(np.arange(20)[:, None] == 13, -golden, golden + 1e-3 * normal(2, 20, 50, seed=1))
    compare(write_npy(tmp_path / "t", {"logits": target}), write_npy(tmp_path / "g", {"logits": golden}))
    drawn = traces(report(), "tokens")
    assert (np.argmax(drawn["KL"]["y"]), drawn["another top token"]["x"]) == (13, [13])


def test_the_heat_map_has_each_rank_s_part_of_a_joined_output(compare, report, tmp_path):
    write_mlps(tmp_path / "target", {"tp": 2})
    write_mlps(tmp_path / "golden")
    compare(tmp_path / "target", tmp_path / "golden", shards="auto")
    assert report().evaluate("document.getElementById('heat').layout.yaxis.ticktext") == ["all", "0", "1"]
