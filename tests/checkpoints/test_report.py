import numpy as np
import pytest

from tensordrift.reports.key_lists import folded
from tests.dumps import normal

W = normal(2, 3)


def test_many_keys_are_counted_first_then_grouped_and_capped(check, sql):
    experts = {f"layers.{layer}.experts.{expert}.w": W for layer in range(20) for expert in range(100)}
    odd = {f"odd{number}": W for number in range(70)}
    found = check(
        {"kept": W} | {f"turned.{n}": W.T for n in range(30)},
        {"kept": W} | experts | odd | {f"turned.{n}": W for n in range(30)},
    )
    lines = [line.strip() for line in found.text.splitlines()]
    assert "31 of the golden's 2,101 matched; shape mismatches 30; missing 2,070" in lines[3]
    assert {"layers.*.experts.*.w  (2,000 keys)", "and 1,997 more", "and 21 more, in 21 groups", "and 10 more"} < set(
        lines
    )
    assert "turned.0: shape [3, 2] against [2, 3]: its transpose would fit" in lines
    assert len(lines) < 100
    assert sql("SELECT count(*) AS n FROM tensors WHERE status = 'only_golden'") == [{"n": 2070}]


def test_mappings_are_classed_and_their_pieces_are_in_sql(check, sql):
    target = {f"e.{n}.w": W + n for n in range(8)} | {"l.1": W, "t.0": W, "t.1": W, "wte": W, "same": W}
    golden = {"all": np.vstack([W + n for n in range(8)]), "l.0": W, "t.0": W.T, "t.1": W.T, "embed": W, "same": W}
    found = check(target, golden, aoa="e.*.w -> all, axis=0\nl.1 -> l.0\nt.$LAYER_ID^T -> t.$LAYER_ID\nwte -> embed")
    assert found.code == 0
    assert "1 rename, 2 transform, 2 structural" in found.text
    assert "1. t.*  (transform, 2 keys, shape [3, 2], permute [1, 0])" in found.text
    assert "all <- e.{0..7}.w  (8 pieces)" in found.text
    piece = {"source": "e.7.w", "start": [14, 0], "stop": [16, 3], "source_stop": [2, 3], "steps": []}
    assert sql(f"SELECT {', '.join(piece)} FROM key_pieces WHERE name = 'all' AND position = 8") == [piece]


@pytest.mark.parametrize(
    "keys",
    [
        ["e.0", "e.1", "e.3"],
        ["e.1", "e.0", "e.2"],
        ["e.0", "e.0", "e.1"],
        ["e.00", "e.01"],
        ["e.0.l.0", "e.1.l.1"],
        ["e.0", "f.1"],
        ["e.0", "e.0"],
    ],
)
def test_sources_are_folded_only_where_that_is_true(keys):
    assert folded(keys) is None


def test_a_key_is_never_markup_or_a_control_code(check):
    text = check({"[red]a\x1b[2J\n": W}, {"b": W}).text
    assert "[red]a\\x1b[2J\\n" in text
