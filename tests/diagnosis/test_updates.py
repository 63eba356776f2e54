"""Updates in dumps that are no captures: msprobe's, and loose weights."""

import ml_dtypes
import numpy as np
import pytest

from tests.dumps import forward, normal, write_msprobe, write_npy


def weights(step, rate, dtype=np.float32, noise=0):
    """Four matrices after Adam's first steps, each of which is the sign of a gradient."""
    found = []
    for layer in range(4):
        gradients = (normal(32, 32, seed=10 * at + layer + 50) + noise * normal(32, 32, seed=at) for at in range(step))
        found.append(
            (normal(32, 32, seed=layer) / 50 - rate * sum(map(np.sign, gradients))).astype(dtype).astype(np.float32)
        )
    return found


def write(folder, mode, *arguments):
    for step in range(2):
        own = weights(step, *arguments)
        if mode == "loose":
            write_npy(folder / f"step{step}", {f"layers.{at}.weight": each for at, each in enumerate(own)})
            continue
        x = normal(8, 32)
        ops = {f"Module.{at}.Linear.forward.0": forward([x], x @ each.T, weight=each) for at, each in enumerate(own)}
        write_msprobe(folder / f"step{step}/rank0", ops, mode=mode)
    return folder


@pytest.mark.parametrize(
    ("mode", "rate", "words"),
    [
        *((mode, 2e-4, None) for mode in ("tensor", "loose", "statistics")),
        *((mode, 0, "this weight never moved") for mode in ("tensor", "loose", "statistics")),
        *((mode, 4e-4, "its update is 2.0") for mode in ("tensor", "loose")),
    ],
)
def test_any_dump_with_weights_in_successive_steps(tmp_path, compare_only, mode, rate, words):
    target, golden = write(tmp_path / "t", mode, rate, np.float32, 0.01), write(tmp_path / "g", mode, 2e-4)
    result = compare_only(target, golden, config={"rules": {"precision": "bfloat16"}})
    fault = result.first_fault
    assert (fault and (fault.kind, fault.step, fault.detail[: len(words or "")])) == (words and ("optimizer", 1, words))


@pytest.mark.parametrize(("dtype", "verdict"), [(ml_dtypes.bfloat16, "pass"), (np.float32, "fail")])
def test_the_other_weights_tell_whether_still_ones_were_saved_wider(tmp_path, compare_only, dtype, verdict):
    for step in range(2):
        for side, own, rate in ("t", dtype, 0), ("g", np.float32, 2e-4):
            tensors = {f"layers.{at}.weight": each for at, each in enumerate(weights(step, 2e-4, own))}
            write_npy(
                tmp_path / side / f"step{step}", tensors | {"gate.weight": np.full((8, 8), 1 - step * rate, "f4")}
            )
    assert compare_only(tmp_path / "t", tmp_path / "g").verdict == verdict


@pytest.mark.parametrize(("rate", "verdict"), [(2e-5, "pass"), (0, "fail")])
def test_a_step_that_16_bits_mostly_round_away(tmp_path, compare_only, rate, verdict):
    target = write(tmp_path / "t", "loose", rate, ml_dtypes.bfloat16)
    assert compare_only(target, write(tmp_path / "g", "loose", 2e-5)).verdict == verdict
