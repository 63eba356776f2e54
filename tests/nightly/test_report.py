from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

from benchmarks.synthetic_store import write_run
from tensordrift import sample
from tensordrift.reports.html import figures
from tests.browsers import CLOSING, MARKUP
from tests.diagnosis.models import write_pair
from tests.dumps import forward, normal, write_msprobe, write_npy
from tests.nightly.sites import SECOND
from tests.sharding import write_mlps

pytestmark = pytest.mark.xdist_group("browser")


def traces(page, chart):
    return {trace.get("name"): trace for trace in page.evaluate(f"document.getElementById('{chart}').data")}


def column(page, name):
    at = page.locator("th").all_inner_texts().index(name) + 1
    return page.locator(f"tbody td:nth-child({at})").all_inner_texts()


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
    assert page.locator("img, b, a:not(.modebar *)").count() == 0


@pytest.mark.parametrize("kind", ["identical", "unpaired", "statistics"])
def test_a_run_with_little_to_draw(report, compare, tmp_path, kind):
    ops = {"Torch.add.0.forward": forward([normal(9)], normal(9))}
    target = write_msprobe(tmp_path / "t", ops, mode="statistics" if kind == "statistics" else "tensor")
    result = compare(target, write_npy(tmp_path / "g", {"other": normal(9)}) if kind == "unpaired" else target)
    page = report()
    assert page.inner_text(".verdict") == result.verdict.upper()
    assert len(column(page, "name")) == sum(result.counts.values())


def test_a_large_run_is_summarised_and_keeps_its_one_fault(store):
    run_id, fault = write_run(store, rows=40_000, ranks=128 + 2, faulty=True)
    drawn = figures.figures(store, run_id, fault.op)
    assert (len(drawn["table"]["name"]), len(set(drawn["heat"]["band"]))) == (figures.ROWS, figures.CELLS[1])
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
