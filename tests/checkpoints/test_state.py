"""What a checkpoint keeps beside its tensors, as PyTorch saves it."""

import argparse
import io
import warnings

import numpy as np
import pytest

torch = pytest.importorskip("torch")


class Common:
    """An object that a distributed checkpoint saves whole, as an entry of bytes."""

    def __init__(self, **state):
        vars(self).update(state)


def state(*, step=100, lr=1e-3, seed=0, scale=1.0, folder="/a", ranks=1, extra=b"fp8"):
    common = Common(args=argparse.Namespace(save=folder, ranks=ranks), scale=torch.full((4,), scale), nan=float("nan"))
    rng = Common(old=np.random.RandomState(seed).get_state(), new=np.random.default_rng(seed).bit_generator.state)
    values = {"step": step, "groups": [{"lr": lr}], "common": common, "rng": rng, "extra": io.BytesIO(extra)}
    return {"weight": torch.ones(4, 4), f"object/shard_0_{ranks}": 1, **values}


@pytest.fixture
def save(tmp_path):
    from torch.distributed import checkpoint

    def call(name, held):
        with warnings.catch_warnings(action="ignore"):
            checkpoint.save(held, checkpoint_id=tmp_path / name, no_dist=True)
        return tmp_path / name

    return call


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        ({"step": 0}, "step"),
        ({"lr": 1e-4}, "groups.0.lr"),
        ({"scale": 2.0}, "common.scale"),
        ({"seed": 1}, "rng.new.state.state"),
        ({"extra": b"FP8"}, "extra.0"),
    ],
)
def test_state_that_differs_is_a_fault(check, save, change, fault):
    checked = check(save("t", state(**change)), save("g", state()))
    assert (checked.code, fault in checked.faults) == (1, True)


def test_equal_state_passes_and_settings_that_differ_are_named(check, save):
    golden = save("g", state())
    assert "beside the tensors" not in check(save("same", state()), golden).text
    checked = check(save("t", state(folder="/b", ranks=2)), golden)
    assert (checked.code, "common.args.ranks is 2 against 1" in checked.text) == (0, True)


def test_a_lost_value_is_missing_unless_the_target_keeps_none(check, save):
    golden = save("g", {"weight": torch.ones(4), "step": 3, "lr": 0.1})
    assert check(save("t", {"weight": torch.ones(4), "step": 3}), golden).faults == {"lr": "missing"}
    checked = check({"weight": np.ones(4, np.float32)}, golden)
    assert (checked.code, "not compared: step, lr" in checked.text) == (0, True)


@pytest.mark.parametrize(("step", "code"), [(3, 0), (4, 1)])
def test_a_single_file_has_values_too(check, save, tmp_path, step, code):
    torch.save({"weight": torch.ones(4), "optimizer": {"step": step}}, tmp_path / "t.pt")
    assert check(tmp_path / "t.pt", save("g", {"weight": torch.ones(4), "optimizer": {"step": 3}})).code == code


def test_a_damaged_entry_is_unreadable(check, save):
    target = save("t", {"weight": torch.ones(4), "name": "a long enough text"})
    [data] = target.glob("*.distcp")
    data.write_bytes(data.read_bytes().replace(b"X\x12\0\0\0a long", b"X\x7f\0\0\0a long"))
    assert check(target, save("g", {"weight": torch.ones(4), "name": "a long enough text"})).code == 3
