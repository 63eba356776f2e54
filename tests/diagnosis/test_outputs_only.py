import numpy as np
import pytest

from tests.dumps import BF16, normal, write_npy, write_safetensors

G = normal(32, 64)


@pytest.mark.parametrize(
    ("target", "kind"), [(2 * G, "scaled"), (G + 1, "offset"), (np.ones_like(G), "constant"), (G * (1 + 1e-7), None)]
)
def test_one_pair_fails_with_its_kind(tmp_path, compare, target, kind):
    fault = compare(write_npy(tmp_path / "t", {"x": target}), write_npy(tmp_path / "g", {"x": G})).first_fault
    assert (fault and fault.kind) == kind


def layers(path, names, dtype, faulty=None):
    x, outputs = G, {}
    for at, name in enumerate(names):
        x = (x @ (normal(64, 64, seed=at + 1) / 8) * (1.5 if at == faulty else 1)).astype(dtype).astype(np.float32)
        outputs[name] = x.astype(dtype)
    return write_safetensors(path.with_suffix(".safetensors"), outputs)


def test_numbered_names_give_an_order(tmp_path, compare):
    names = [f"layer{at}" for at in range(12)]
    golden = layers(tmp_path / "g", names, np.float32)
    assert compare(layers(tmp_path / "twin", names, BF16), golden).verdict == "pass"
    result = compare(layers(tmp_path / "t", names, BF16, faulty=9), golden)
    assert list(result.faults.op) == ["layer9"]
    assert result.counts == {"ok": 9, "fault": 1, "inherited": 2}


def test_with_no_order_each_tensor_stands_alone(tmp_path, compare, cli):
    names = ["embed", "attention", "mlp", "logits"]
    result = compare(layers(tmp_path / "t", names, BF16, faulty=2), layers(tmp_path / "g", names, np.float32))
    assert list(result.faults.op) == ["logits", "mlp"]
    assert "which came first is not known" in cli("judge").out


@pytest.mark.parametrize(("size", "verdict"), [(1e-12, "pass"), (1e-6, "fail")])
def test_a_tensor_that_is_nothing_beside_the_others(tmp_path, compare, size, verdict):
    others = dict.fromkeys(("a", "b"), G * 0.01)
    target, golden = (write_npy(tmp_path / f"x{k}", others | {"c": G * k * size}) for k in (3, 1))
    assert compare(target, golden).verdict == verdict


@pytest.mark.parametrize("dtype", [BF16, np.float16])
@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (1.05, "fail")])
def test_narrow_values_saved_as_float32_are_judged_as_what_they_are(tmp_path, compare, dtype, factor, verdict):
    widened = (G * factor).astype(dtype).astype(np.float32)
    golden = write_npy(tmp_path / "g", {"x": G})
    assert compare(write_npy(tmp_path / "t", {"x": widened}), golden).verdict == verdict
    as_far_off = G + (widened - G)[::-1]
    assert compare(write_npy(tmp_path / "other", {"x": as_far_off}), golden).verdict == "fail"
