"""An op's kind comes from its exact name or its whole words, and never from letters that it happens to hold."""

from collections import Counter

import numpy as np
import pytest

from tensordrift.ops.catalogue import CATALOGUE
from tensordrift.ops.lookup import is_a, specs
from tensordrift.ops.spec import Trait
from tests.diagnosis.models import first_op, write_ops
from tests.dumps import forward, normal

X = normal(32, 64)


@pytest.mark.parametrize(
    ("op_type", "families"),
    [
        *[(name, {"product"}) for name in ("Linear", "ShardedLinear", "Functional.linear", "MatMulV2", "Torch.addmm")],
        *[(name, {"arithmetic"}) for name in ("Tensor.__add__", "Tensor.add_", "Tensor.__radd__", "Add")],
        *[(name, {"activation"}) for name in ("ReLU", "LeakyReLU", "NewGELUActivation", "Functional.hardtanh")],
        *[(name, {"attention"}) for name in ("GPT2Attention", "Functional.scaled_dot_product_attention")],
        *[(name, {"sorting"}) for name in ("Torch.topk", "NPU.npu_top_k", "TopKGate")],
        ("NPU.npu_apply_adam_w", {"optimizer"}),
        ("Qwen2SparseMoe", {"routing"}),
        ("LinearGelu", {"product", "activation"}),
        # Each holds the letters of another op: adam, hard, loss, sort, exp, relu, sum, gru, moe.
        *[(name, set()) for name in ("Custom.hadamard_transform", "Shard", "YolosSelfOutput", "Resorter")],
        *[(name, set()) for name in ("Tensor.expand", "Prelude", "Summary", "Congruence")],
        ("Qwen2MoeRMSNorm", {"norm"}),
        (None, set()),
    ],
)
def test_the_family_of_an_op(op_type, families):
    assert {spec.family for spec in specs(op_type)} == families


def test_an_exact_name_wins_over_words():
    assert is_a("Distributed.reduce_scatter", "collective")
    assert not is_a("Distributed.reduce_scatter", "reduction")
    assert is_a("Distributed.all_reduce", Trait.CANCELS)


def test_no_name_has_two_entries_and_every_buffer_is_an_argument():
    names = Counter(name.lower() for spec in CATALOGUE for name in spec.names.split())
    assert [name for name, count in names.items() if count > 1] == []
    for spec in CATALOGUE:
        assert {*spec.buffers.split()} <= {*spec.signature.split(), "*inputs", "*outputs"}


@pytest.mark.parametrize("is_faulty", [False, True])
def test_a_hadamard_transform_is_no_adam(tmp_path, compare, is_faulty):
    op = "Custom.hadamard_transform.0.forward"

    def ops(dtype, is_target, _):
        output = normal(32, 64, seed=2 if is_target and is_faulty else 1)  # 140% off
        return {op: forward([X.astype(dtype)], output.astype(dtype))}

    assert first_op(compare(*write_ops(tmp_path, ops))) == (op if is_faulty else "pass")


@pytest.mark.parametrize("kind", ["Linear", "ShardedLinear"])
@pytest.mark.parametrize("is_faulty", [False, True])
def test_a_sharded_linear_is_no_hardtanh(tmp_path, compare, kind, is_faulty):
    def ops(dtype, is_target, _):
        arriving, produced = normal(32, 64, seed=1), normal(32, 64, seed=2)
        produced[:3] *= not (is_target and is_faulty)  # 32% off, in as few elements as a kink may tip
        return {
            f"Module.a.{kind}.forward.0": forward([X.astype(dtype)], (X * 3).astype(dtype)),
            f"Module.a.{kind}.backward.0": {"input": [arriving.astype(dtype)], "output": [produced.astype(dtype)]},
        }

    assert first_op(compare(*write_ops(tmp_path, ops))) == (f"Module.a.{kind}.backward.0" if is_faulty else "pass")


@pytest.mark.parametrize(
    ("choosing", "passing"),
    [(None, ["Router"]), (["*dispatch*"], ["Dispatcher"]), (["builtin", "*dispatch*"], ["Router", "Dispatcher"])],
)
def test_the_settings_add_to_the_catalogue_or_take_its_place(tmp_path, compare, choosing, passing):
    def verdict(kind):
        def ops(dtype, is_target, _):
            gates = np.eye(4, dtype=dtype)[np.arange(32) % 4]
            gates[0] = np.roll(gates[0], is_target)
            return {f"Module.gate.{kind}.forward.0": forward([X.astype(dtype)], gates)}

        return compare(*write_ops(tmp_path / kind, ops), choosing and {"rules": {"ops": {"choosing": choosing}}})

    assert [kind for kind in ("Router", "Dispatcher") if verdict(kind)] == passing


@pytest.mark.parametrize(("keyword", "verdict"), [("output_tensor", "pass"), ("input_tensor", "fail")])
def test_a_buffer_is_known_by_its_keyword_too(tmp_path, compare, keyword, verdict):
    def ops(dtype, is_target, _):
        arguments = dict.fromkeys(("output_tensor", "input_tensor"), X.astype(dtype))
        arguments[keyword] = normal(32, 64, seed=1 + is_target).astype(dtype)
        record = forward([], X.astype(dtype)) | {"input_kwargs": arguments}
        return {"Distributed.all_gather_into_tensor.0.forward": record}

    assert compare(*write_ops(tmp_path, ops)).verdict == verdict
