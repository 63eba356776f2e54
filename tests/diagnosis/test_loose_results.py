"""Losses, ids and whole files among loose tensors."""

import ml_dtypes
import numpy as np
import pytest

from tests.dumps import normal, rows_of, write_npy


def rounded(array):
    return np.asarray(array, np.float32).astype(ml_dtypes.bfloat16).astype(np.float32)


def with_loss(tmp_path, size, scale):
    """The target's logits are 1% off."""
    golden = {f"layers.{at}": normal(16, 64, seed=at) for at in range(4)} | {"logits": size * normal(16, 64, seed=9)}
    target = {name: rounded(each * (1 + 0.01 * normal(16, 64, seed=7))) for name, each in golden.items()}
    write_npy(tmp_path / "target", target | {"loss": np.array(0.1 * scale, np.float32)})
    write_npy(tmp_path / "golden", golden | {"loss": np.array(0.1, np.float32)})
    return tmp_path / "target", tmp_path / "golden"


@pytest.mark.parametrize(("size", "scale", "tensor"), [(1, 1.02, None), (1, 0.8, "loss"), (10, 0.7, "loss")])
def test_a_loss_is_held_to_the_error_of_the_logits(tmp_path, compare, size, scale, tensor):
    fault = compare(*with_loss(tmp_path, size, scale)).first_fault
    assert (fault and fault.tensor) == tensor


def test_a_small_loss_of_large_logits_may_be_far_off(tmp_path, compare):
    result = compare(*with_loss(tmp_path, 10, 1.15))
    assert (result.verdict, rows_of(result)["loss"].allowance) == ("pass", "small_loss")


@pytest.mark.parametrize("suffix", ["npy", "txt"])
@pytest.mark.parametrize("is_cast", [False, True])
def test_ids_that_both_sides_saved_as_floats_must_be_equal(tmp_path, compare, suffix, is_cast):
    ids, save = np.arange(1000, 1040, dtype=np.float32), {"npy": np.save, "txt": np.savetxt}[suffix]
    for side, own, logits in ("target", rounded(ids) if is_cast else ids, rounded), ("golden", ids, np.asarray):
        write_npy(tmp_path / side, {"logits": logits(normal(40, 16))})
        save(tmp_path / side / f"input_ids.{suffix}", own)
    fault = compare(tmp_path / "target", tmp_path / "golden").first_fault
    assert (fault and fault.kind) == ("inputs_differ" if is_cast else None)


@pytest.mark.parametrize(
    ("name", "verdict"), [("acts_rank{}", "incomplete"), ("step_{}", "incomplete"), ("h{}", "pass")]
)
def test_a_lost_file_of_a_rank_or_a_step_is_no_inner_tensor(tmp_path, compare, name, verdict):
    arrays = {name.format(at): normal(8, 8, seed=at) for at in range(16)}
    write_npy(tmp_path / "golden", arrays)
    write_npy(tmp_path / "target", {key: each for key, each in arrays.items() if key != name.format(5)})
    result = compare(tmp_path / "target", tmp_path / "golden")
    assert result.verdict == verdict
    assert all(name.format(5) in problem for problem in result.problems)
