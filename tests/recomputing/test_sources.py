"""Recomputing under each way of pairing: shards, ranks, a compiled graph, mappings, and ops with no partner."""

import json
import tracemalloc

import numpy as np
import pytest

from tensordrift.ops.calls import Call
from tensordrift.recomputing.jobs import OpJob
from tensordrift.recomputing.own_error import own_error
from tensordrift.tensors.regions import FileRegion
from tensordrift.tensors.views import stored
from tests.ascend import networks
from tests.diagnosis.models import first_op, write_ops
from tests.dumps import BF16, forward, normal, rows_of, write_msprobe

X, W, UP = normal(32, 128), normal(128, 128, seed=1) / 11, normal(128, 128, seed=2) / 11
COLUMN, ROW, REDUCE = "Module.up.Linear.forward.0", "Module.down.Linear.forward.0", "Distributed.all_reduce.0.forward"


def product(x, weight, dtype=BF16):
    return (x.astype("f4") @ weight.astype("f4").T).astype(dtype)


def rough(values, size=0.008):
    return (values.astype("f4") * (1 + size * normal(*values.shape, seed=7))).astype(values.dtype)


def ring(parts):
    total = parts[0]
    for part in parts[1:]:
        total = total + part
    return total


def write_mlp(folder, ranks, faulty=None, reduced_inside=True):
    """A column-parallel layer, then a row-parallel one. `faulty` is an op and a rank."""
    dtype = BF16 if ranks > 1 else np.float32
    x, ups, downs = X.astype(dtype), np.split(UP.astype(dtype), ranks), np.split(W.astype(dtype), ranks, 1)

    def made(op, values):
        return [rough(each, 0.012) if faulty == (op, rank) else each for rank, each in enumerate(values)]

    hidden = made(COLUMN, [product(x, up, dtype) for up in ups])
    parts = list(map(product, hidden, downs, [dtype] * ranks))
    sums = made(ROW if reduced_inside else REDUCE, [ring(parts)] * ranks)
    for rank in range(ranks):
        ops = {COLUMN: forward([x], hidden[rank], weight=ups[rank])}
        ops[ROW] = forward([hidden[rank]], (sums if reduced_inside else parts)[rank], weight=downs[rank])
        if not reduced_inside and ranks > 1:
            ops[REDUCE] = forward([parts[rank]], sums[rank])
        write_msprobe(folder / f"rank{rank}", ops)
    return folder


@pytest.mark.parametrize(
    ("faulty", "inside"),
    [(None, True), (None, False), ((COLUMN, 2), True), ((ROW, 1), True), ((REDUCE, 3), False)],
)
def test_a_sharded_run_is_recomputed_rank_by_rank(tmp_path, compare, cli, faulty, inside):
    result = compare(write_mlp(tmp_path / "t", 4, faulty, inside), write_mlp(tmp_path / "g", 1), shards="auto")
    assert [(row.op, row.rank) for row in result.faults.itertuples()] == [faulty] * bool(faulty)
    assert {*result.tensors.dropna(subset="local_ratio").op} == {COLUMN, ROW, *[REDUCE] * (not inside)}
    assert cli("judge", "--json").json["counts"] == result.counts
    assert not faulty or cli("inspect", faulty[0], "--reproduce", tmp_path / "out").code == 0


@pytest.mark.parametrize("ranks", [2, 8, 20])
@pytest.mark.parametrize("api", ["all_reduce", "reduce_scatter_tensor"])
@pytest.mark.parametrize("is_faulty", [False, True])
def test_a_sum_over_ranks_may_round_at_every_rank(tmp_path, compare, cli, ranks, api, is_faulty):
    op = f"Distributed.{api}.0.forward"

    def ops(dtype, is_target, place):
        parts, rank = [normal(40, 64, seed=each).astype(dtype) for each in range(ranks)], int(place[4:])
        total = rough(ring(parts), 0.016 * is_target * is_faulty)
        own = total if api == "all_reduce" else np.split(total, ranks)[rank]
        return {op: forward([parts[rank]] if api == "all_reduce" else [own * dtype(0), parts[rank]], own)}

    pair = write_ops(tmp_path, ops, places=[f"rank{rank}" for rank in range(ranks)])
    result = compare(*pair)
    assert (first_op(result), result.tensors.local_ratio.count()) == (
        op if is_faulty else "pass",
        {20: 7}.get(ranks, ranks),
    )
    assert cli("inspect", op, "--reproduce", tmp_path / "out").code == 0
    assert compare(*pair, ranks=[0]).tensors.local_ratio.count() == 0


@pytest.mark.parametrize(("gain", "expected"), [(1, "pass"), (1.001, "net/conv.1")])
def test_a_compiled_graph_is_recomputed_in_its_own_layouts(tmp_path, compare, gain, expected):
    networks.compiled(tmp_path / "t", gain=gain, fused=False).rules()
    pair, rules = (tmp_path / "t", networks.framework(tmp_path / "g")), tmp_path / "t.json"
    result = compare(*pair, fusion_rules=rules)
    assert first_op(result) == expected
    assert {*result.tensors.dropna(subset="local_ratio").op} >= {"net/conv.1", "relu2"}
    assert gain == 1 or rows_of(result)[result.first_fault.tensor].failed_check == "local_error"


def with_fused_norm(size):
    def ops(dtype, is_target, _):
        records = {f"Torch.neg.{at}.forward": forward([X.astype(dtype)], -X.astype(dtype)) for at in range(12)}
        x, gain = X.astype(dtype), W[0].astype(dtype)
        normed = x.astype("f4") / np.sqrt(np.square(x.astype("f4")).mean(-1, keepdims=True) + 1e-6) * gain
        fused = {"NPU.npu_rms_norm.0.forward": forward([x, gain], rough(normed, size).astype(dtype))}
        return (fused if is_target else {}) | records

    return ops


def test_an_op_that_only_the_target_has_is_held_to_its_name(tmp_path, compare, cli):
    name = "NPU.npu_rms_norm.0.forward.output.0"
    healthy = compare(*write_ops(tmp_path / "twin", with_fused_norm(0)))
    assert (healthy.verdict, rows_of(healthy)[name].status, rows_of(healthy)[name].evidence) == (
        "pass",
        "only_target",
        "formula",
    )
    faulty = compare(*(pair := write_ops(tmp_path, with_fused_norm(0.012))))
    assert (faulty.first_fault.tensor, rows_of(faulty)[name].status) == (name, "fault")
    assert cli("judge", "--json").json["counts"] == faulty.counts
    (config := tmp_path / "wider.yaml").write_text("rules: {margins: {local: 20}}")
    assert cli("judge", "--config", config, "--json").json["counts"] == healthy.counts
    (mapping := tmp_path / "mapping.yaml").write_text("ignore: ['NPU.*']")
    assert compare(*pair, mapping=mapping).verdict == "pass"


def test_a_result_that_agrees_with_the_golden_was_not_made_from_other_operands(tmp_path, compare):
    """The target stores its weight transposed, and a mapping says so."""

    def ops(dtype, is_target, _):
        x, weight = X.astype(dtype), W.astype(dtype)
        return {ROW: forward([x], product(x, weight, dtype), weight=weight.T.copy() if is_target else weight)}

    name = f"{ROW}.parameters.weight"
    rule = {"target": {"name": name, "steps": [{"transpose": [1, 0]}]}, "golden": name}
    (mapping := tmp_path / "m.yaml").write_text(json.dumps({"tensors": [rule]}))
    assert compare(*write_ops(tmp_path, ops), mapping=mapping).verdict == "pass"


@pytest.mark.parametrize(("shift", "verdict"), [(0, "pass"), (1, "fail")])
@pytest.mark.parametrize("lowest", [-np.inf, np.finfo("f4").min, -1e4])
def test_a_boolean_mask_compares_with_an_additive_one(tmp_path, compare, shift, verdict, lowest):
    def ops(dtype, is_target, _):
        mask = np.tri(32, k=shift, dtype=bool) if is_target else np.where(np.tri(32), 0, lowest).astype("f4")
        return {"Module.a.Attention.forward.0": forward([X.astype(dtype), mask], X.astype(dtype))}

    assert compare(*write_ops(tmp_path, ops)).verdict == verdict


def test_memory_stays_flat_for_a_large_weight(tmp_path):
    def zeros(name, *shape):
        with (path := tmp_path / name).open("wb") as file:
            file.truncate(size := 2 * shape[0] * shape[1])
        return stored(FileRegion(str(path), 0, size), "bfloat16", shape)

    call = Call("Linear", {"input": zeros("x", 16, 8192), "weight": zeros("w", 16384, 8192)}, zeros("y", 16, 16384))
    tracemalloc.start()
    found, (_, peak) = own_error(OpJob((0, 0), call.result, {None: call}, call)), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (found.formula, peak < call.arguments["weight"].nbytes / 8) == ("linear", True)
