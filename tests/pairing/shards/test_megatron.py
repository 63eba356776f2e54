"""The preset, on captures of Megatron-Core itself."""

import pytest

from tests.dumps import unpack_sample

LAYER = "Module.decoder.layers.0."


@pytest.fixture(scope="module")
def dumps(tmp_path_factory):
    return unpack_sample("megatron", tmp_path_factory.mktemp("megatron"))


@pytest.mark.parametrize(
    ("target", "golden", "op", "kind", "rank"),
    [
        ("sequence_2", "plain_1", f"{LAYER}mlp.linear_fc2.", "unexplained", None),
        ("gated_2", "gated_1", f"{LAYER}mlp.linear_fc1.", "reordered", None),
        ("grouped_4", "grouped_1", f"{LAYER}self_attention.core_attention.", "replica_drift", 3),
        ("masked_2", "masked_1", "Module.output_layer.", "localised", None),
    ],
)
def test_a_layout_passes_and_its_fault_is_named(compare, dumps, target, golden, op, kind, rank):
    healthy = compare(dumps / target, dumps / golden, shards="megatron")
    assert healthy.verdict == "pass", healthy
    assert healthy.counts.keys() <= {"ok", "identical"}
    fault = compare(dumps / f"{target}_faulty", dumps / golden, shards="megatron").first_fault
    assert fault.op.startswith(op)
    assert (fault.kind, fault.rank) == (kind, rank)


def test_the_golden_may_be_the_sharded_side(compare, dumps):
    assert compare(dumps / "grouped_1", dumps / "grouped_4", shards="megatron").verdict == "pass"
    assert compare(dumps / "masked_1", dumps / "masked_2", shards="megatron").verdict == "pass"
    assert compare(dumps / "masked_1", dumps / "masked_2_faulty", shards="megatron").verdict == "fail"


def test_float32_gradients_are_held_to_float32(compare, dumps):
    rows = compare(dumps / "sequence_2", dumps / "plain_1", shards="megatron").tensors
    assert 0 < rows.limit_rel_l2.max() < 1e-4


def test_padding_that_counts_in_the_loss_is_no_fault_and_no_pass(cli, in_process, dumps):
    output = cli("compare", dumps / "padded_2", dumps / "plain_1", "--shards", "megatron", *in_process)
    assert output.code == 3
    assert "pads the vocabulary to 44 and the golden to 32" in output.out
    assert "--make-vocab-size-divisible-by" in output.out
