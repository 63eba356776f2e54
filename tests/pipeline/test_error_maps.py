import shutil

import numpy as np
import pytest

from tensordrift.inspection import error_maps
from tensordrift.inspection.error_maps import CELLS
from tensordrift.reports.html.figures import figures
from tests.dumps import forward, normal, write_msprobe, write_npy, write_safetensors
from tests.sharding import write_mlps


@pytest.fixture
def cells(compare, sql, tmp_path):
    def of_pair(target, golden):
        compare(write_npy(tmp_path / "t", {"x": target}), write_npy(tmp_path / "g", {"x": golden}))
        return sql("FROM error_maps")

    return of_pair


def covered(cells, side):
    return sorted({index for cell in cells for index in range(cell[f"{side}_start"], cell[f"{side}_stop"])})


@pytest.mark.parametrize(
    ("shape", "where", "axis", "rows", "columns"),
    [
        ((2, 48, 96), np.s_[1, 7], 1, [7], range(96)),
        ((2, 48, 96), np.s_[..., 32:64], 1, range(48), range(32, 64)),
        ((2, 6, 48, 32), np.s_[:, 4], 1, [4], range(32)),
        ((1030, 1100), np.s_[1024:, 1088:], 0, range(1024, 1030), range(1088, 1100)),
        ((2, 48, 96), np.s_[:], 1, range(48), range(96)),
        ((1, 600_000, 1), np.s_[:, 1 << 19 :], None, [0], range(1 << 19, 600_000)),
    ],
    ids=["token", "head in channels", "head", "tail tile", "scale", "vector"],
)
def test_the_cells_that_are_off_are_those_of_the_fault(cells, shape, where, axis, rows, columns):
    golden = normal(*shape)
    target = golden * (1 + 1e-7 * normal(*shape, seed=1))
    target[where] *= 1.5
    grid = [cell for cell in cells(target, golden) if cell["row_axis"] == axis]
    off = [cell for cell in grid if cell["rel_l2"] > 1e-4]
    assert len(grid) <= CELLS**2
    assert (covered(off, "row"), covered(off, "column")) == (list(rows), list(columns))
    assert max(cell["rel_l2"] for cell in off) == pytest.approx(0.5, rel=0.01)


def test_each_cell_holds_what_numpy_finds_in_its_box(cells):
    golden = 3 + normal(3, 2, 2, 5, 70, 1, 260)  # more than one chunk
    target = golden + 0.1 * normal(*golden.shape, seed=1)
    found = cells(target, golden)
    assert len({cell["row_axis"] for cell in found}) == 4
    for cell in found[::37]:
        box = [slice(None)] * golden.ndim
        for side in ("row", "column"):
            box[cell[f"{side}_axis"]] = slice(cell[f"{side}_start"], cell[f"{side}_stop"])
        error = target[*box] - golden[*box]
        expected = np.linalg.norm(error) / np.linalg.norm(golden[*box]), np.abs(error).max()
        assert (cell["rel_l2"], cell["max_abs_err"]) == pytest.approx(expected, rel=1e-4)


def test_nan_and_inf_are_counted_unless_both_sides_have_them(cells):
    golden = normal(8, 8)
    golden[0, 0], golden[0, 1] = np.nan, -np.inf
    target = golden.copy()
    target[2, 3], target[5, 6] = np.nan, np.inf
    found = cells(target, golden)
    for count, place in (("n_nan", (2, 3)), ("n_inf", (5, 6))):
        assert [(cell["row_start"], cell["column_start"]) for cell in found if cell[count]] == [place]
    assert {cell["rel_l2"] for cell in found} == {0}


@pytest.mark.parametrize("wrong", [1e4, np.nan, np.inf])
def test_the_sample_of_a_large_tensor_holds_its_worst_element(cells, monkeypatch, wrong):
    monkeypatch.setattr(error_maps, "MOST_CHUNKS", 1)
    golden = np.ones((6, 300_000), np.float32)
    target = golden.copy()
    target[2, 5] = wrong
    found = cells(target, golden)
    assert sum(cell["n"] for cell in found) == 2 * 300_000
    off = [cell for cell in found if cell["rel_l2"] or cell["n_nan"] or cell["n_inf"]]
    assert [(cell["row_start"], cell["column_start"]) for cell in off] == [(2, 0)]


@pytest.mark.parametrize(
    ("golden", "target", "count"),
    [
        (np.float32(1), np.float32(2), 0),
        (np.zeros((2, 3), np.float32), np.ones((2, 3), np.float32), 6),
        (np.ones((2, 3), np.float32), np.full((2, 3), np.nan, np.float32), 6),
        (np.full((2, 3), 1e300), np.full((2, 3), -1e300), 6),
        (np.arange(6), np.arange(6) + 1, 6),
        (np.ones(6, bool), np.zeros(6, bool), 6),
        (np.ones(6, np.complex64), np.full(6, 1j, np.complex64), 6),
    ],
    ids=["scalar", "zeros", "all NaN", "huge", "integers", "flags", "complex"],
)
def test_unusual_values_are_drawn_as_off(cells, golden, target, count):
    assert [bool(0 < cell["rel_l2"] < np.inf or cell["n_nan"]) for cell in cells(target, golden)] == [True] * count


def test_a_sharded_tensor_is_drawn_whole(compare, sql, store, tmp_path):
    write_mlps(tmp_path / "g")
    write_mlps(tmp_path / "t", {"dp": 2}, tamper=lambda op, rank, y: y * (1 + (op == "0.act.SwiGLU") * rank))
    result = compare(tmp_path / "t", tmp_path / "g", shards="auto")
    grid = sql(f"FROM error_maps WHERE name = '{result.first_fault.tensor}' AND row_axis = 0")
    assert figures(store, result.run_id, result.first_fault)["maps"]["name"][0] == result.first_fault.tensor
    assert (covered(grid, "row"), covered([c for c in grid if c["rel_l2"] > 0.1], "row")) == ([0, 1, 2, 3], [2, 3])


def test_a_passing_run_has_none(cells):
    assert cells(normal(8, 8) * (1 + 1e-7), normal(8, 8)) == []


def test_only_the_first_keys_of_a_checkpoint_are_drawn(cli, sql, in_process, tmp_path):
    for side, scale in (("t", 2), ("g", 1)):
        write_safetensors(tmp_path / f"{side}.safetensors", {f"w{n}": scale * normal(4, 4, seed=n) for n in range(7)})
    assert cli("checkpoint", tmp_path / "t.safetensors", tmp_path / "g.safetensors", *in_process).code == 1
    assert [row["name"] for row in sql("SELECT DISTINCT name FROM error_maps ORDER BY 1")] == [
        f"w{n}" for n in range(5)
    ]


def test_they_outlive_the_dumps_through_judging_and_merging(compare, cli, sql, in_process, tmp_path):
    values, dumps = normal(8, 8), tmp_path / "dumps"
    for side, rank in np.ndindex(2, 2):
        ops = {"Torch.roll.0.forward": forward([values], values * (1 + side * rank))}
        write_msprobe(dumps / str(side) / "step0" / f"rank{rank}", ops)
    hosts = [compare(dumps / "1", dumps / "0", ranks=[rank]).run_id for rank in range(2)]
    shutil.rmtree(dumps)
    assert (cli("merge", *hosts, *in_process).code, cli("judge").code) == (1, 1)
    counts = sql("SELECT kind, rank, count(*) AS cells FROM error_maps JOIN runs USING (run_id) GROUP BY ALL")
    assert {tuple(row.values()) for row in counts} == {(kind, 1, 64) for kind in ("compare", "merge", "judge")}
