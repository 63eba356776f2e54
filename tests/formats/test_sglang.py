import os
import random
import shutil

import numpy as np
import pytest

from tensordrift.errors import InputError
from tensordrift.formats.sglang.dims import cuts_of
from tensordrift.tensors.placements import spell_layout
from tests.dumps import call, normal, plain, rows_of, unpack_sample, write_npy, write_pt
from tests.formats.sglang_dumps import Dumper

X = normal(8, 12)


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    return unpack_sample("sglang", tmp_path_factory.mktemp("sglang"))


@pytest.mark.parametrize(
    ("layout", "op"),
    [
        ("annotated", "mlp_out___layer_id=1"),
        ("hooked", "non_intrusive__model.layers.1.1"),
        ("passes", "model.layers.1.1"),
    ],
)
def test_real_dumps(real, compare, layout, op):
    healthy = compare(real / layout / "healthy", real / layout / "golden")
    assert (healthy.verdict, healthy.counts.keys() - {"identical", "skipped"}) == ("pass", {"ok"})
    faulty = compare(real / layout / "faulty", real / layout / "golden")
    assert (faulty.verdict, faulty.first_fault.step, faulty.first_fault.op) == ("fail", 0, op)


def test_dims_become_placements(real, compare):
    rows = compare(real / "annotated/healthy", real / "annotated/golden").tensors
    whole = {row.name: row for row in rows.itertuples() if not isinstance(row.check_kind, str)}
    packed = "cp: shard 0 sections 2 1 zigzag"
    assert whole["mlp_inner___layer_id=0"].placement == f"{packed}, tp: shard 1"
    assert whole["mlp_out___layer_id=0"].placement == f"{packed}, tp: partial"
    assert (whole["hidden___layer_id=0"].placement, list(whole["hidden___layer_id=0"].shape)) == (packed, [12, 8])
    assert whole["rids"].status == "skipped"
    assert rows["rank"].isna().all()


def test_either_side_or_both_may_be_sharded(real, compare):
    assert compare(real / "annotated/golden", real / "annotated/healthy").verdict == "pass"
    assert compare(real / "annotated/faulty", real / "annotated/healthy").first_fault.op == "mlp_out___layer_id=1"


def test_what_hooks_dumped_of_a_call_is_one_op(real, compare):
    rows = rows_of(compare(real / "hooked/healthy", real / "hooked/golden"))
    first, last = (
        rows["non_intrusive__model.layers.0.inputs.0___layer_id=0"],
        rows["non_intrusive__model.layers.0.output"],
    )
    assert (first.op, first.role, first.parent) == (last.op, "input", "non_intrusive__model")
    assert rows["param__model.layers.0.0.weight"].role == "parameter"
    gradient = rows["grad__param__model.layers.0.0.weight"]
    assert (gradient.role, gradient.phase) == ("gradient", "backward")


def test_a_module_called_twice_and_one_that_returns_nothing(tmp_path, compare):
    dump = Dumper(tmp_path / "run")
    for name in [
        "a.inputs.0",
        "a.b.inputs.0",
        "a.b.output.0",
        "a.b.output.1",
        "a.b.inputs.0",
        "a.output",
        "c.output",
        "c.output",
    ]:
        dump(f"non_intrusive__{name}", X)
    rows = compare(tmp_path / "run", tmp_path / "run").tensors
    ops = [op.removeprefix("non_intrusive__") for op in rows.op]
    assert ops == [*["a.b"] * 3, "a.b___repeat=1", "a", "a", "c", "c___repeat=1"]
    assert rows.name.is_unique


@pytest.mark.parametrize(
    ("layout", "pattern"),
    [
        ("annotated", "*___rank=3*mlp_inner*layer_id=1*"),
        ("annotated", "*___rank=0*mlp_out*layer_id=0*"),
        ("annotated", "*___rank=3*hidden*layer_id=0*"),
        ("hooked", "*layers.1.0.output*"),
        ("passes", "*/Pass00001.pt"),
    ],
)
def test_a_cut_file_is_unreadable(real, tmp_path, compare, layout, pattern):
    target = shutil.copytree(real / layout / "healthy", tmp_path / "target")
    [file] = target.glob(pattern)
    for size in (file.stat().st_size - 30, 100, 0):
        os.truncate(file, size)
        result = compare(target, real / layout / "golden")
        assert (result.verdict, result.counts["ok"] > 0) == ("incomplete", True)
        assert f"{file.name}: the file is cut short" in result.problems[0]


@pytest.mark.parametrize(
    "lost",
    ["*rank=3___dump*", "*rank=0___dump*", "*___rank=[123]_*", "*rank=3___dump_index=4_*", "*___rank=0_*cu_seqlens*"],
)
def test_missing_shards_are_no_fault_and_no_pass(real, tmp_path, compare, lost):
    target = shutil.copytree(real / "annotated/healthy", tmp_path / "target")
    for file in target.glob(lost):
        file.unlink()
    assert compare(target, real / "annotated/golden").verdict == "incomplete"


@pytest.mark.parametrize(("drift", "fault"), [(0, None), (0.1, ("replica_drift", 1))])
def test_replicas_must_agree(tmp_path, compare, drift, fault):
    Dumper(tmp_path / "g")("hidden", X)
    for rank in range(3):
        Dumper(tmp_path / "t", rank, 3, tp=(rank, 3))("hidden", X + drift * (rank == 1), "t h # tp:replicated")
    result = compare(tmp_path / "t", tmp_path / "g")
    assert (result.first_fault and (result.first_fault.kind, result.first_fault.rank)) == fault
    assert result.verdict == ("fail" if fault else "pass")


@pytest.mark.parametrize("split", [8, 0, 3])
def test_data_parallel_ranks_hold_other_requests_or_none(tmp_path, compare, split):
    Dumper(tmp_path / "g")("hidden", X)
    for rank, tokens in enumerate(np.split(X, [split])):
        Dumper(tmp_path / "t", rank, 2, attn_dp=(rank, 2))("hidden", tokens, "t h # dp:=attn_dp")
    assert compare(tmp_path / "t", tmp_path / "g").counts == {"identical": 1}


@pytest.mark.parametrize(("scale", "op"), [(1, None), (2, "hidden___layer_id=2")])
def test_pipeline_stages(tmp_path, compare, scale, op):
    golden = Dumper(tmp_path / "g")
    for layer in range(4):
        golden("hidden", X + layer, layer_id=layer)
    for rank in range(4):
        stage, at = divmod(rank, 2)
        dump = Dumper(tmp_path / "t", rank, 4, tp=(at, 2), pp=(stage, 2))
        for layer in (2 * stage, 2 * stage + 1):
            piece = np.split((X + layer) * (scale if layer >= 2 else 1), 2, 1)[at].copy()
            dump("hidden", piece, "t h[tp]", layer_id=layer, pp_rank=stage)
    result = compare(tmp_path / "t", tmp_path / "g")
    assert (result.verdict, result.first_fault and result.first_fault.op) == ("fail" if op else "pass", op)


@pytest.mark.parametrize("annotated", [False, True])
@pytest.mark.parametrize(("scale", "verdict"), [(1, "pass"), (2, "fail")])
def test_partial_sums_with_no_dims_in_runs_of_one_layout(tmp_path, compare, annotated, scale, verdict):
    for side, factor in ("t", scale), ("g", 1):
        for rank in range(2):
            dump = Dumper(tmp_path / side, rank, 2, tp=(rank, 2))
            dump("hidden", X, "t h" if annotated else None)
            dump("non_intrusive__mlp.down.output", normal(8, 12, seed=rank + 1) * factor**rank)
    assert compare(tmp_path / "t", tmp_path / "g").verdict == verdict


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("scale", [1, 1.1])
def test_a_recomputed_value_is_held_against_the_original(tmp_path, compare, ranks, scale):
    golden = Dumper(tmp_path / "g")
    for batch in (1, 2):
        golden("hidden", X * batch)
    for rank, piece in enumerate(np.split(X, ranks)):
        dump = Dumper(tmp_path / "t", rank, ranks, tp=(rank, ranks))
        for status, factor in (
            ("original", 1),
            ("original", 2),
            ("recompute", 1),
            ("recompute", 2 * scale ** (rank + 2 - ranks)),
        ):
            dump("hidden", piece * np.float32(factor), "t[tp] h", status)
    result = compare(tmp_path / "t", tmp_path / "g")
    if scale == 1:
        assert result.counts == {"identical": 2 + 2 * ranks}
    else:
        fault = result.first_fault
        assert (fault.op, fault.rank, "recomputed" in fault.detail) == ("hidden___repeat=1", ranks - 1, True)


def test_other_prompts_are_no_fault_of_an_op(tmp_path, compare):
    for side, seed in ("t", 1), ("g", 2):
        dump = Dumper(tmp_path / side)
        dump("input_ids", np.arange(8) * seed)
        dump("hidden", normal(8, 12, seed=seed))
    assert list(compare(tmp_path / "t", tmp_path / "g").faults.kind) == ["inputs_differ"]


def test_order_is_no_identity_and_odd_names_are_kept(tmp_path, compare):
    arrays = {name: normal(4, seed=seed) for seed, name in enumerate(["a___b", "blocks/0/out", "x=1", "param___w"])}
    dump = Dumper(tmp_path / "t")
    for name in reversed(arrays):
        dump(name, arrays[name])
    assert compare(tmp_path / "t", write_npy(tmp_path / "g", arrays)).counts == {"identical": 4}


def test_values_that_are_no_tensors(tmp_path, compare):
    for side, size in ("t", 3), ("g", 4):
        dump = Dumper(tmp_path / side)
        dump("sizes", [2, size])
        dump("command", call("os.system", plain(f"touch {tmp_path}/ran")))
        dump("nothing", [])
        write_pt(dump("bare", X), X)
    statuses = {name: row.status for name, row in rows_of(compare(tmp_path / "t", tmp_path / "g")).items()}
    skipped = dict.fromkeys(["command", "nothing"], "skipped")
    assert statuses == {"sizes.0": "identical", "sizes.1": "fault", "bare": "identical", **skipped}
    assert not (tmp_path / "ran").exists()


def test_one_file_is_its_value(real, tmp_path, compare):
    np.save(tmp_path / "g.npy", X)
    assert compare(Dumper(tmp_path / "t")("hidden", X), tmp_path / "g.npy").counts == {"identical": 1}
    [target], [golden] = (real.glob(f"passes/{side}/*/Pass00001.pt") for side in ("faulty", "golden"))
    assert compare(target, golden).first_fault.step == 1


@pytest.mark.parametrize("layout", ["annotated", "passes"])
def test_several_runs_in_a_folder_are_refused(real, compare, layout):
    with pytest.raises(InputError, match="holds more than one run"):
        compare(real / layout, real / layout / "golden")


META = {"megatron_parallel_info": {"tp_size": 2, "tp_rank": 1, "cp_size": 2, "cp_rank": 0, "sp_size": 2, "sp_rank": 1}}


@pytest.mark.parametrize(
    ("dims", "layout"),
    [
        ("b s[cp:zigzag, sp] h # tp:replicated", "cp: shard 1 zigzag, sp: shard 1"),
        ("1 t[cp:natural] (heads * d)[tp]", "cp: shard 1, tp: shard 2"),
        ("1 t[cp:zigzag,sp] h", "cp: shard 1 sections 3 1 zigzag, sp: shard 1"),
        ("b s h[tp:partial,ep]", "tp: partial"),
    ],
)
def test_dims(dims, layout):
    assert spell_layout([cut[:2] for cut in cuts_of(dims, (1, 8, 4), META, [24, 8])]) == layout


def test_parallel_info_that_failed_is_ignored():
    assert (
        cuts_of("h[tp]", (4,), {"sglang_parallel_info": {"tp_size": 2, "tp_rank": 1, "distributed_error": True}}) == ()
    )


@pytest.mark.parametrize(
    ("dims", "cause"),
    [
        ("t", "it names 1 axes"),
        ("t h[pt]", "'pt' is none of tp"),
        ("t h[tp:parital]", "'parital' is none of"),
        ("t h[tp] # tp:replicated", "twice"),
        ("t h[tp", "is not an axis"),
        ("t[tp:zigzag] h", "the ranks hold 16 tokens"),
    ],
)
def test_wrong_dims_name_their_cause(tmp_path, compare, dims, cause):
    for rank in range(2):
        dump = Dumper(tmp_path / "t", rank, 2, tp=(rank, 2))
        dump("seq_lens", np.array([4, 8]))
        dump("hidden", X, dims)
    result = compare(tmp_path / "t", tmp_path / "t")
    assert (result.verdict, cause in result.problems[0]) == ("incomplete", True)


def test_any_dims_give_cuts_or_a_clear_error():
    chance, outcomes = random.Random(0), set()
    words = [
        "t",
        "b",
        " ",
        " ",
        "1",
        "[",
        "]",
        "[cp:zigzag]",
        "[tp]",
        ":partial",
        ",",
        "(",
        ")",
        "*",
        "#",
        "dp:=",
        "sp",
        "+",
    ]
    for _ in range(5000):
        try:
            outcomes.add(len(cuts_of("".join(chance.choices(words, k=5)), (4, 4), META, [4, 4])))
        except ValueError:
            outcomes.add(None)
    assert outcomes >= {None, 0, 2}


def test_dumps_convert(real, tmp_path, cli, in_process, compare):
    for layout, count in ("annotated", 7), ("passes", 9):
        assert cli("convert", real / layout / "golden", "--out", tmp_path / layout, *in_process).code == 0
        assert compare(tmp_path / layout, real / layout / "golden").counts["identical"] == count
    assert compare(real / "annotated/healthy", tmp_path / "annotated").verdict == "pass"
