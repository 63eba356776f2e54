import json
import shutil

import numpy as np
import pytest

from tensordrift.errors import InputError
from tensordrift.tensors.placements import Shard
from tests.dumps import BF16, forward, normal, write_msprobe
from tests.sharding import cut, write_cut, write_mlps

RULES = {"*.gate_up.*.weight": {"tp": "shard 0 groups 2"}, "*.down.local.*.output.0": {"tp": "partial"}}
MESHES = [{"tp": 4}, {"tp": 3, "dp": 2}, {"pp": 2, "dp": 2, "tp": 2}]
TP2 = 'mesh: {tp: 2}\ntensors:\n  "*.proj.local.*.forward.*.output.0": partial\n'
TP2 += '  "*.fc2.local.*.forward.*.output.0": partial\n  "*.qkv.local.*.backward.*.output.0": partial\n'
TP2 += '  "*.fc1.local.*.backward.*.output.0": partial\n'


@pytest.fixture(scope="module")
def golden(tmp_path_factory):
    return write_mlps(tmp_path_factory.mktemp("golden"))


@pytest.fixture
def declare(tmp_path):
    def write(mesh, tensors=RULES, **more):
        path = tmp_path / "shards.yaml"
        path.write_text(json.dumps({"mesh": mesh, "tensors": tensors, **more}))
        return path

    return write


@pytest.fixture(params=["declared", "auto"])
def shards(request, declare):
    return declare if request.param == "declared" else lambda *_, **__: "auto"


def placements(result):
    rows = result.tensors[result.tensors.check_kind.isna()]
    return dict(zip(rows.name, rows.placement.fillna(""), strict=True))


@pytest.mark.parametrize("mesh", MESHES, ids=str)
def test_a_healthy_run_passes_and_a_missing_all_reduce_is_named(tmp_path, compare, golden, shards, mesh):
    healthy = compare(write_mlps(tmp_path / "healthy", mesh), golden, shards=shards(mesh))
    assert healthy.verdict == "pass", healthy
    assert healthy.counts.keys() <= {"ok", "identical"}
    assert healthy.tensors["rank"].isna().all()
    fault = compare(write_mlps(tmp_path / "faulty", mesh, unreduced=1), golden, shards=shards(mesh)).first_fault
    assert (fault.tensor, fault.kind) == ("Module.layers.1.down.RowParallel.forward.0.output.0", "missing_reduction")


def test_shards_are_suggested_where_shapes_call_for_them(tmp_path, cli, in_process, golden):
    assert "give --shards auto" in cli("compare", write_mlps(tmp_path / "target", {"tp": 2}), golden, *in_process).out
    assert "--shards" not in cli("compare", golden, golden, *in_process).out


def test_what_was_inferred_can_be_pinned(tmp_path, store, compare, golden):
    mesh = {"dp": 2, "tp": 2}
    target = write_mlps(tmp_path / "target", mesh)
    inferred = compare(target, golden, shards="auto")
    pinned = store / "runs" / inferred.run_id / "shards.yaml"
    assert (
        '"Module.layers.{n}.gate_up.Linear.forward.{n1}.parameters.weight": {y: shard 0 groups 2}' in pinned.read_text()
    )
    again = compare(target, golden, shards=pinned)
    assert again.verdict == "pass"
    assert placements(again) == placements(inferred)
    assert compare(write_mlps(tmp_path / "faulty", mesh, unreduced=0), golden, shards=pinned).verdict == "fail"


@pytest.mark.parametrize(("mesh", "golden_mesh"), [({"tp": 4}, {"tp": 2}), ({"dp": 2, "tp": 2}, {"pp": 2, "tp": 3})])
def test_two_parallel_layouts_compare(tmp_path, compare, shards, mesh, golden_mesh):
    golden, given = write_mlps(tmp_path / "golden", golden_mesh), shards(mesh, golden_mesh=golden_mesh)
    healthy = compare(write_mlps(tmp_path / "healthy", mesh), golden, shards=given)
    assert healthy.verdict == "pass", healthy
    assert healthy.tensors.golden_rank.isna().all()
    fault = compare(write_mlps(tmp_path / "faulty", mesh, unreduced=0), golden, shards=given).first_fault
    assert fault.op == "Module.layers.0.down.RowParallel.forward.0"


@pytest.mark.parametrize(("mesh", "bad"), [({"tp": 2}, 0), ({"tp": 2}, 1), ({"tp": 4}, 0), ({"dp": 2, "tp": 2}, 2)])
def test_a_replica_that_drifts_names_its_rank(tmp_path, compare, golden, shards, mesh, bad):
    def tamper(op, rank, output):
        return output * 1.01 if (op, rank) == ("1.norm.Norm", bad) else output

    fault = compare(write_mlps(tmp_path / "target", mesh, tamper=tamper), golden, shards=shards(mesh)).first_fault
    assert (fault.op, fault.kind, fault.rank) == ("Module.layers.1.norm.Norm.forward.0", "replica_drift", bad)


@pytest.mark.parametrize("bad", [0, 1])
def test_drift_in_one_element_of_a_large_replica_names_its_rank(tmp_path, compare, declare, bad):
    array = normal(400, 500)
    for rank in (0, 1):
        copy = array.copy()
        copy[123, 45] += 50 * (rank == bad)
        write_msprobe(tmp_path / "target" / f"rank{rank}", {"Module.a.Layer.forward.0": forward([], copy)})
    golden = write_cut(tmp_path / "golden", {"a": (array, [])})
    fault = compare(tmp_path / "target", golden, shards=declare({"tp": 2}, {})).first_fault
    assert (fault.kind, fault.rank) == ("replica_drift", bad)


def test_a_fault_in_one_ranks_term_is_no_missing_reduction(tmp_path, compare, golden, shards):
    def tamper(op, rank, output):
        return output * 2 if (op, rank) == ("0.down.local.Linear", 1) else output

    fault = compare(write_mlps(tmp_path / "t", {"tp": 2}, tamper=tamper), golden, shards=shards({"tp": 2})).first_fault
    assert fault.op == "Module.layers.0.down.local.Linear.forward.0"
    assert fault.kind not in ("missing_reduction", "replica_drift")


def test_copies_at_half_the_golden_are_not_taken_for_terms(tmp_path, compare):
    target = write_cut(tmp_path / "target", {"a": (normal(8, 8) / 2, [])}, {"tp": 2})
    assert compare(target, write_cut(tmp_path / "golden", {"a": (normal(8, 8), [])}), shards="auto").verdict == "fail"


@pytest.mark.parametrize(("consumed", "verdict"), [(False, "incomplete"), (True, "fail")])
def test_a_partial_sum_at_the_end_of_the_dump_does_not_pass(tmp_path, compare, consumed, verdict):
    def write(folder, value):
        ops = {"Module.a.Layer.forward.0": forward([], value), "Module.b.Scale.forward.0": forward([value], 2 * value)}
        return write_msprobe(folder, dict(list(ops.items())[: 1 + consumed]))

    for rank in (0, 1):
        write(tmp_path / "target" / f"rank{rank}", normal(8, 8, seed=rank))
    result = compare(
        tmp_path / "target", write(tmp_path / "golden", normal(8, 8) + normal(8, 8, seed=1)), shards="auto"
    )
    assert result.verdict == verdict
    assert "Module.a.Layer.forward.0.output.0" in (result.first_fault.tensor if consumed else result.problems[0])


@pytest.mark.parametrize("lost", [0, 3])
def test_a_missing_rank_is_incomplete_with_its_range(tmp_path, compare, golden, shards, lost):
    target = write_mlps(tmp_path / "target", {"tp": 4})
    shutil.rmtree(target / "step0" / f"rank{lost}")
    result = compare(target, golden, shards=shards({"tp": 4}))
    assert result.verdict == "incomplete", result
    assert f"missing rank {lost} " in result.problems[0]
    reasons = dict(zip(result.tensors.name, result.tensors.reason, strict=True))
    lacking = f"[0:16, {6 * lost}:{6 * lost + 6}] of shape [16, 24], which rank {lost} should hold"
    assert lacking in reasons["Module.layers.0.down.local.Linear.forward.0.parameters.weight"]


def test_a_lost_file_is_incomplete_with_its_range(tmp_path, compare, golden, declare):
    target = write_mlps(tmp_path / "target", {"tp": 2})
    (target / "step0/rank1/dump_tensor_data/Module.layers.1.gate_up.Linear.forward.0.parameters.weight.pt").unlink()
    result = compare(target, golden, shards=declare({"tp": 2}))
    assert result.verdict == "incomplete"
    assert "lacks [12:24 + 36:48, 0:16] of shape [48, 16], which rank 1 should hold" in result.problems[0]


def test_statistics_of_shards_make_those_of_the_whole(tmp_path, compare, shards):
    mesh, golden = {"dp": 2, "tp": 2}, write_mlps(tmp_path / "golden", mode="statistics")
    healthy = compare(write_mlps(tmp_path / "healthy", mesh, mode="statistics"), golden, shards=shards(mesh))
    assert healthy.verdict == "pass", healthy
    assert healthy.counts["skipped"] == 2  # the partial sums
    faulty = compare(write_mlps(tmp_path / "faulty", mesh, unreduced=0, mode="statistics"), golden, shards=shards(mesh))
    assert faulty.first_fault.op == "Module.layers.0.down.RowParallel.forward.0"


def test_inference_finds_uneven_co_sharded_and_strided_tensors(tmp_path, compare):
    layouts = {
        "uneven": ((5, 7), [("x", Shard(0)), ("y", Shard(1))]),
        "co_shard": ((16, 3), [("x", Shard(0)), ("y", Shard(0))]),
        "other_order": ((3, 16), [("y", Shard(1)), ("x", Shard(1))]),
        "qkv": ((48, 5), [("y", Shard(0, sections=(4, 1, 1)))]),
        "two_strides": ((2, 16, 12), [("x", Shard(1, zigzag=True)), ("y", Shard(2, groups=3))]),
        "large": ((600, 400), [("y", Shard(0, groups=2)), ("x", Shard(1))]),
        "near_constant": ((40,), [("x", Shard(0, groups=2))]),
    }
    arrays = {name: (normal(*shape).astype(BF16), layout) for name, (shape, layout) in layouts.items()}
    arrays["near_constant"] = 1 + normal(40) / 1000, layouts["near_constant"][1]
    target = write_cut(tmp_path / "target", arrays, {"x": 2, "y": 2})
    result = compare(target, write_cut(tmp_path / "golden", arrays), shards="auto")
    assert result.counts.keys() == {"identical"}, placements(result)


def test_shards_in_the_wrong_order_fail(tmp_path, compare, golden, shards):
    target = write_mlps(tmp_path / "target", {"tp": 2})
    for old, new in (("0", "2"), ("1", "0"), ("2", "1")):
        (target / f"step0/rank{old}").rename(target / f"step0/rank{new}")
    assert (
        compare(target, golden, shards=shards({"tp": 2})).first_fault.op == "Module.layers.0.gate_up.Linear.forward.0"
    )


def test_a_placement_that_cannot_fit_is_incomplete(tmp_path, compare, golden, declare):
    given = declare({"tp": 2}, {"*.table": "shard 5", "*.typo": "partial"} | RULES)
    result = compare(write_mlps(tmp_path / "target", {"tp": 2}), golden, shards=given)
    assert result.verdict == "incomplete"
    assert "does not fit {tp: shard 5}: shape [9, 16] has no axis 5" in result.problems[0]


def test_a_mesh_too_small_and_a_choice_of_ranks_are_refused(tmp_path, compare, golden, declare):
    target = write_mlps(tmp_path / "target", {"tp": 4})
    with pytest.raises(InputError, match="has rank 0-3, but the mesh of --shards holds ranks 0 to 1"):
        compare(target, golden, shards=declare({"tp": 2}))
    with pytest.raises(InputError, match="Leave out --rank"):
        compare(target, golden, shards="auto", ranks=[0])


def test_a_step_that_the_golden_lacks_is_incomplete(tmp_path, compare, golden):
    target = write_mlps(tmp_path / "target", {"tp": 2})
    shutil.copytree(target / "step0", target / "step1")
    result = compare(target, golden, shards="auto")
    assert result.verdict == "incomplete"
    assert "step 1" in result.problems[0]


def test_sizes_and_calls_between_ranks_are_no_faults_but_other_arguments_are(tmp_path, compare):
    def write(folder, x, scale):
        ops = {"Tensor.view.0.forward": forward([x, 4, x.shape[1] // 2, 2], x.reshape(4, -1, 2))}
        ops["Torch.mul.0.forward"] = forward([x, scale], x * np.float32(scale))
        if x.shape[1] < 8:
            ops["Distributed.broadcast.0.forward"] = forward([x], x)
        return write_msprobe(folder, ops)

    golden = write(tmp_path / "golden", normal(4, 8), 2.0)
    for name, scales in (("healthy", (2.0, 2.0)), ("faulty", (2.0, 3.0))):
        for rank, scale in enumerate(scales):
            write(tmp_path / name / f"rank{rank}", normal(4, 8)[:, 4 * rank : 4 * rank + 4], scale)
    assert compare(tmp_path / "healthy", golden, shards="auto").verdict == "pass"
    fault = compare(tmp_path / "faulty", golden, shards="auto").first_fault
    assert (fault.op, fault.kind) == ("Torch.mul.0.forward", "argument")


@pytest.mark.parametrize("groups", [1, 2])
def test_the_megatron_preset(tmp_path, compare, groups):
    shards = {"self_attention.linear_qkv": Shard(0), "mlp.linear_fc1": Shard(0, groups), "mlp.linear_fc2": Shard(1)}

    def write(folder, size, rank):
        ops = {}
        for name, shard in shards.items():
            weight = cut(normal(16, 8), [("tp", shard)], {"tp": size}, {"tp": rank})
            output = normal(3, 8) @ weight.T if shard.dim == 0 else normal(3, 16)
            ops[f"Module.decoder.layers.0.{name}.Linear.forward.0"] = forward([], output, weight=weight)
        return write_msprobe(folder, ops)

    for rank in range(4):
        write(tmp_path / "target" / f"rank{rank}", 4, rank)
    assert compare(tmp_path / "target", write(tmp_path / "golden", 1, 0), shards="megatron").verdict == "pass"


@pytest.mark.parametrize("given", ["auto", TP2], ids=["auto", "declared"])
@pytest.mark.parametrize("name", ["tp2_healthy", "tp2_fault"])
def test_conformance(tmp_path, cases, compare, name, given):
    folder = cases / "sharding" / name
    case = json.loads((folder / "case.json").read_text())
    (tmp_path / "tp2.yaml").write_text(given)
    result = compare(folder / "target", folder / "golden", shards=given if given == "auto" else tmp_path / "tp2.yaml")
    if name == "tp2_fault":
        assert result.first_fault.tensor == case["expected"]["first_differing"]
        return
    assert result.verdict == "pass"
    spellings = {"replicate": "", "partial": "partial", "shard": "shard {dim}"}
    spellings["strided_shard"] = "shard {dim} groups {groups}"
    expected = {tensor: spellings[how["kind"]].format(**how) for tensor, how in case["placements"].items()}
    assert {tensor: text.partition(": ")[2] for tensor, text in placements(result).items()} == expected
