"""`check` on one dump, and `inspect --reproduce`."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn

import tensordrift
from tests.dumps import forward, normal, write_msprobe, write_npy
from tests.recomputing.apis import noisy
from tests.recomputing.models import TOKENS, build, deep, exact, kernel, summed_in, write
from tests.recomputing.test_modules import Mystery

X = normal(16, 64).astype("f2")
FAULT = kernel(summed_in(torch.bfloat16, 2), 13)


@pytest.fixture
def check(cli, in_process):
    return lambda *arguments: cli("check", *arguments, *in_process, "--json")


def test_a_check_finds_a_faulty_op_and_stores_a_run(tmp_path, check, cli, sql):
    assert check(write(tmp_path / "twin", deep(), torch.bfloat16)).code == 0
    found = check(write(tmp_path / "dump", deep(), torch.bfloat16, FAULT))
    assert (found.code, found.json["first_fault"]["op"]) == (1, "Module.13.Linear.forward.0")
    assert "sums in bfloat16" in found.json["first_fault"]["detail"]
    assert sql("SELECT DISTINCT kind, golden FROM runs") == [{"kind": "check", "golden": None}]
    assert cli("judge", "--json").json["first_fault"] == found.json["first_fault"]
    assert [cli(*command).code for command in (["report"], ["runs"], ["export", "--out", tmp_path / "a.csv"])] == [
        0,
        0,
        0,
    ]


@pytest.mark.parametrize(("is_tied", "size", "code"), [(False, 0, 0), (False, 0.02, 1), (True, 0, 0)])
def test_a_weights_gradient_is_held_to_its_peers_unless_other_calls_add_to_it(tmp_path, check, is_tied, size, code):
    def change(model):
        model[13].weight.register_hook(lambda gradient: noisy(gradient, size))
        if is_tied:  # the later use has the larger input, and so nearly all of the gradient
            model[16].weight = model[13].weight
            model[15].weight.data *= 20

    assert check(write(tmp_path / "dump", deep(), torch.bfloat16, change)).code == code


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_the_parts_of_a_weight_are_not_taken_for_it(tmp_path, check):
    model = nn.Sequential(nn.utils.weight_norm(nn.Conv1d(32, 32, 3, padding=1)))
    with tensordrift.capture(model, tmp_path / "dump"):
        model(TOKENS)
    assert check(tmp_path / "dump").code == 0


def test_a_class_that_only_shares_its_name_is_not_guessed_at(tmp_path, check):
    own = type("Linear", (nn.Linear,), {"forward": lambda self, x: exact(self, x).to(x.dtype) * 1.05})
    assert check(write(tmp_path / "dump", build(lambda: own(128, 128)), torch.bfloat16)).code == 0


@pytest.mark.parametrize(("count", "code"), [(1, 0), (4, 1)])
def test_an_unknown_class_is_held_to_what_its_peers_compute(tmp_path, check, count, code):
    def make():
        (module := Mystery()).eps = 1e-3
        return module

    change = kernel(lambda module, x: noisy(Mystery.forward(module, x), 0.02), 0)
    assert check(write(tmp_path / "dump", build(*[make] * count), torch.bfloat16, change)).code == code


def broken(value):
    values = X.copy()
    values[3, 4] = value
    return values


def opaque(*tensors):
    return forward(tensors[:-1], tensors[-1])


@pytest.mark.parametrize("mode", ["tensor", "statistics"])
def test_the_first_nan_is_traced_to_the_rank_and_op_of_its_inf(tmp_path, check, mode):
    for rank in range(3):
        given = broken(np.inf) if rank == 2 else X
        ops = {f"Custom.wait.{at}.forward": opaque(X, X) for at in range(5 * rank)}
        ops["Torch.pow.0.forward"], ops["Torch.tanh.0.forward"] = (
            opaque(X, broken(np.inf)),
            opaque(broken(np.inf), np.tanh(broken(np.inf))),
        )
        ops["Custom.kernel.0.forward"] = opaque(X, given)
        ops["Distributed.all_gather_object.0.forward"] = opaque(given, broken(np.inf))
        ops["Custom.norm.0.forward"] = opaque(broken(np.inf), broken(np.nan))
        write_msprobe(tmp_path / "dump" / f"rank{rank}", ops, mode=mode)
    fault = check(tmp_path / "dump").json["first_fault"]
    assert (fault["op"], fault["rank"], fault["kind"]) == ("Custom.kernel.0.forward", 2, "nonfinite")


@pytest.mark.parametrize(
    ("inside", "last", "code"), [(-np.inf, 1, 0), (np.inf, 1, 0), (np.inf, np.inf, 1), (np.nan, 1, 1)]
)
def test_a_mask_or_an_inf_that_goes_nowhere_is_no_fault(tmp_path, check, inside, last, code):
    ops = {"Custom.a.0.forward": opaque(X, broken(inside)), "Custom.b.0.forward": opaque(broken(inside), broken(last))}
    found = check(write_msprobe(tmp_path / "dump", ops))
    assert (found.code, (found.json["first_fault"] or {}).get("op")) == (code, "Custom.a.0.forward" if code else None)


@pytest.mark.parametrize(("value", "code"), [(1, 0), (np.nan, 1), (np.inf, 1), (-np.inf, 0)])
def test_loose_files_are_searched_for_nan_and_inf(tmp_path, check, value, code):
    assert check(write_npy(tmp_path / "dump", {"a": broken(value), "b": X})).code == code


def test_a_damaged_or_empty_dump_does_not_pass(tmp_path, check):
    folder = write_msprobe(tmp_path / "cut", {"Torch.neg.0.forward": forward([X], -X)})
    next((folder / "dump_tensor_data").glob("*output*")).write_bytes(b"PK")
    assert check(folder).code == 3
    assert check(write_msprobe(tmp_path / "plain", {"Tensor.size.0.forward": forward([1], 2)})).code == 3
    assert check(tmp_path / "none").code == 2


def test_the_script_runs_by_itself_and_keeps_names_as_text(tmp_path, check, cli):
    model = nn.Sequential()
    model.add_module('a"""\nraise SystemExit(7) #', deep()[13])
    check(write(tmp_path / "dump", model, torch.bfloat16, kernel(summed_in(torch.bfloat16, 2))))
    name = cli("judge", "--json").json["first_fault"]["op"]
    out = tmp_path / "到 他们"
    assert cli("inspect", name, "--reproduce", out).code == 0
    assert {path.name for path in out.iterdir()} == {
        "input.npy",
        "weight.npy",
        "bias.npy",
        "result.npy",
        "reproduce.py",
    }
    shown = subprocess.run([sys.executable, out / "reproduce.py"], capture_output=True, text=True, check=True).stdout
    assert "times as much" in shown
    again = cli("inspect", name, "--reproduce", out)
    assert (again.code, "exists" in again.err) == (2, True)
    whole = cli("inspect", "Module.Sequential.forward.0", "--reproduce", tmp_path / "whole")
    assert (whole.code, "was not recomputed" in whole.err) == (2, True)
