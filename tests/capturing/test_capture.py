"""The capture writer, on real models. What it stored is read back with json and safetensors alone."""

import copy
import json
import os
import subprocess
import sys
from collections import namedtuple
from contextlib import nullcontext
from dataclasses import dataclass

import pytest

pytest.importorskip("torch")

import torch
from safetensors.torch import load_file
from torch import nn
from torch.utils.checkpoint import checkpoint

from tensordrift.capturing import capture, writer


class Saved:
    """One step of one rank: its ops by name, and each entry's tensor or scalar by name."""

    def __init__(self, root, step=0, rank=0):
        folder = root / f"step{step}" / f"rank{rank}"
        self.manifest = json.loads((folder / "capture.json").read_text())
        self.files = {path.name: load_file(path) for path in folder.glob("*.safetensors")}
        self.ops = {op["name"]: op for op in self.manifest["ops"]}
        self.entries = {entry["name"]: entry for op in self.ops.values() for entry in op["tensors"]}
        assert len(self.ops) == len(self.manifest["ops"]), "op names must be unique"

    def __getitem__(self, name):
        entry = self.entries[f"Module.{name}"]
        return entry["value"] if "value" in entry else self.files[entry["file"]][entry["key"]]

    @property
    def order(self):
        return [name.removeprefix("Module.") for name in self.ops]


class Residual(nn.Module):
    """In-place ops on views, and an input with several consumers."""

    def __init__(self, reentrant=None):
        super().__init__()
        self.branch = nn.Sequential(nn.Linear(8, 8), nn.ReLU(inplace=True), nn.Dropout(0.3), nn.Linear(8, 8))
        self.gate = nn.Linear(8, 8)
        self.reentrant = reentrant

    def forward(self, x):
        if self.reentrant is None:
            y = self.branch(x)
        else:
            y = checkpoint(self.branch, x, use_reentrant=self.reentrant).clone()  # torch forbids += on it
        y += x
        return y * self.gate(x).sigmoid()


class Tied(nn.Module):
    def __init__(self, reentrant=None):
        super().__init__()
        self.embed = nn.Embedding(11, 8)
        self.block = Residual(reentrant)
        self.head = nn.Linear(8, 11, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, ids):
        x = self.embed(ids)
        return self.head(self.block(self.block(x)) + x)


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args, **kwargs):
        return self.function(*args, **kwargs)


IDS = torch.arange(10).view(2, 5)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def record(model, folder, *inputs):
    with capture(model, folder):
        model(*inputs).square().sum().backward()
    return Saved(folder)


def hook_count(model):
    of_modules = sum(len(each._forward_hooks) + len(each._forward_pre_hooks) for each in model.modules())
    return of_modules + sum(len(each._post_accumulate_grad_hooks or ()) for each in model.parameters())


def convolutional():
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.Flatten(), nn.LazyLinear(2))


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize(
    ("build", "batch"),
    [
        (Tied, IDS),
        (lambda: Tied(reentrant=False), IDS),
        (lambda: Tied(reentrant=True), IDS),
        (convolutional, torch.linspace(-1, 1, 150).view(2, 3, 5, 5)),
        (lambda: nn.TransformerEncoderLayer(8, 2, 16), torch.linspace(-1, 1, 80).view(5, 2, 8)),
    ],
)
def test_changes_no_result(tmp_path, build, batch, autocast):
    def train(captured):
        torch.manual_seed(1)
        model = build()
        with capture(model, tmp_path) if captured else nullcontext():
            with torch.autocast("cpu", enabled=autocast):
                output = model(batch)
            output.float().square().sum().backward()
        return [output, torch.get_rng_state(), *model.buffers(), *(each.grad for each in model.parameters())]

    torch.testing.assert_close(train(captured=True), train(captured=False), rtol=0, atol=0)


def test_ops_come_in_order_of_completion(tmp_path):
    model = nn.Sequential(nn.Embedding(11, 4), nn.Dropout(0.0), nn.Sequential(nn.Linear(4, 4), nn.Tanh()))
    saved = record(model, tmp_path, IDS)
    assert saved.order == [
        "0.Embedding.forward.0",
        "1.Dropout.forward.0",
        "2.0.Linear.forward.0",
        "2.1.Tanh.forward.0",
        "2.Sequential.forward.0",
        "Sequential.forward.0",
        "2.1.Tanh.backward.0",
        "2.0.Linear.parameters_grad.0",
        "2.0.Linear.backward.0",
        "2.Sequential.backward.0",
        "1.Dropout.backward.0",
        "0.Embedding.parameters_grad.0",
        "0.Embedding.backward.0",
        "Sequential.backward.0",
    ]
    assert saved.ops["Module.2.0.Linear.forward.0"]["parent"] == "Module.2.Sequential.forward.0"
    assert saved.ops["Module.2.0.Linear.backward.0"]["parent"] == "Module.2.Sequential.backward.0"
    assert saved.ops["Module.Sequential.forward.0"]["parent"] is None
    assert torch.equal(saved["2.0.Linear.parameters_grad.0.bias"], model[2][0].bias.grad)


def test_source_is_the_line_that_called_the_module(tmp_path):
    source = record(Tied(), tmp_path, IDS).ops["Module.embed.Embedding.forward.0"]["source"]
    assert source.startswith(f"{__file__}:")
    assert source.endswith(": x = self.embed(ids)")


def test_produced_gradient_is_the_modules_own_share(tmp_path):
    model, x = Residual(), torch.randn(2, 5, 8, requires_grad=True)
    saved = record(model, tmp_path, x)
    own = saved["gate.Linear.backward.0.input.0"] @ model.gate.weight
    torch.testing.assert_close(saved["gate.Linear.backward.0.output.0"], own)
    assert torch.equal(saved["Residual.backward.0.output.0"], x.grad)


def test_identity_shortcut_does_not_take_the_gradient_of_the_branch(tmp_path):
    model = Function(lambda x: model.after(model.branch(x) + model.shortcut(x)))
    model.branch, model.shortcut, model.after = nn.Tanh(), nn.Identity(), nn.Identity()
    saved = record(model, tmp_path, torch.ones(3, requires_grad=True))
    assert "shortcut.Identity.backward.0" not in saved.order
    assert saved["after.Identity.backward.0.output.0"] is saved["after.Identity.backward.0.input.0"]


def test_in_place_op_on_a_view_keeps_its_input_and_both_gradients(tmp_path):
    saved = record(Residual(), tmp_path, torch.randn(2, 5, 8))
    before = saved["branch.1.ReLU.forward.0.input.0"]
    assert before.min() < 0
    masked = saved["branch.1.ReLU.backward.0.input.0"] * (before > 0)
    assert torch.equal(saved["branch.1.ReLU.backward.0.output.0"], masked)
    assert torch.equal(saved["branch.0.Linear.backward.0.input.0"], masked)


def test_share_is_stored_when_an_output_is_unused(tmp_path):
    model, x = Function(lambda x: (2 * x, 3 * x)), torch.ones(3, requires_grad=True)
    with capture(model, tmp_path):
        model(x=x)[1].sum().backward()
    saved = Saved(tmp_path)
    assert saved["Function.backward.0.output.x"].tolist() == [3, 3, 3]
    assert "Module.Function.backward.0.input.0" not in saved.entries


def test_tied_gradient_is_whole_and_stored_once(tmp_path):
    model = Tied()
    saved = record(model, tmp_path, IDS)
    assert saved["head.Linear.parameters_grad.0.weight"] is saved["embed.Embedding.parameters_grad.0.weight"]
    assert torch.equal(saved["head.Linear.parameters_grad.0.weight"], model.head.weight.grad)
    assert saved.order.index("head.Linear.parameters_grad.0") > saved.order.index("block.Residual.backward.0")
    assert saved.order.index("block.Residual.backward.1") < saved.order.index("block.Residual.backward.0")


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_gives_the_same_capture(tmp_path, reentrant):
    def run(name, reentrant):
        torch.manual_seed(1)
        return record(Tied(reentrant), tmp_path / name, IDS)

    plain, checkpointed = run("plain", None), run("checkpointed", reentrant)
    assert list(checkpointed.entries) == list(plain.entries)
    for name in (name.removeprefix("Module.") for name in plain.entries):
        torch.testing.assert_close(checkpointed[name], plain[name])


def test_accumulation_numbers_each_pass(tmp_path):
    model = nn.Linear(2, 1)
    with capture(model, tmp_path):
        for _ in range(2):
            model(torch.ones(2)).backward()
    saved = Saved(tmp_path)
    assert saved.order == [f"Linear.{kind}.{n}" for n in (0, 1) for kind in ("forward", "parameters_grad", "backward")]
    assert [saved[f"Linear.parameters_grad.{n}.bias"].item() for n in (0, 1)] == [1, 2]


def test_only_the_first_backward_pass_through_a_call_is_kept(tmp_path):
    model, x = nn.Tanh(), torch.zeros(1, requires_grad=True)
    with capture(model, tmp_path):
        y = model(x)
        y.backward(retain_graph=True)
        (5 * y).backward()
    assert Saved(tmp_path)["Tanh.backward.0.output.0"].item() == 1


def test_names_nested_values(tmp_path):
    @dataclass
    class Result:
        pair: tuple
        extra: dict

    pair = namedtuple("Pair", "left right")
    model = Function(lambda x, *_, **__: Result(pair(x + 1, None), {"layers": [x + 2]}))
    looped = [7]
    looped.append(looped)
    with capture(model, tmp_path), torch.no_grad():
        model(torch.zeros(1), looped, object(), scale=0.5, masks={"causal": True})
    saved = Saved(tmp_path)
    assert [name.removeprefix("Module.Function.forward.0.") for name in saved.entries] == [
        "input.0",
        "input.1.0",
        "input.scale",
        "input.masks.causal",
        "output.0.pair.left",
        "output.0.extra.layers.0",
    ]
    assert saved["Function.forward.0.input.scale"] == 0.5


def test_buffers_are_as_before_each_call(tmp_path):
    model = nn.BatchNorm1d(2, momentum=1.0)
    with capture(model, tmp_path), torch.inference_mode():
        for _ in range(2):
            model(torch.ones(3, 2))
    saved = Saved(tmp_path)
    assert [saved[f"BatchNorm1d.forward.{n}.parameters.running_mean"][0] for n in (0, 1)] == [0, 1]


def test_parameters_of_children_that_are_never_called(tmp_path):
    saved = record(nn.TransformerEncoderLayer(8, 2, 16), tmp_path, torch.randn(5, 2, 8))
    assert saved["self_attn.MultiheadAttention.forward.0.parameters.out_proj.weight"].shape == (8, 8)
    assert saved["self_attn.MultiheadAttention.parameters_grad.0.out_proj.weight"].shape == (8, 8)


@pytest.mark.parametrize(
    "tensor",
    [
        torch.tensor(1.5, dtype=torch.bfloat16),
        torch.empty(0, 3),
        torch.arange(6).view(2, 3).T,
        torch.ones(1).expand(4),
        torch.tensor([True, False]),
        torch.tensor([1 + 2j]).conj(),
        torch.eye(2).to_sparse(),
        torch.ones(2).to(torch.float8_e4m3fn),
    ],
)
def test_stores_any_layout(tmp_path, tensor):
    model = nn.Identity()
    with capture(model, tmp_path):
        model(tensor)
    stored = Saved(tmp_path)["Identity.forward.0.output.0"]
    assert (stored.dtype, stored.tolist()) == (tensor.dtype, tensor.to_dense().tolist())


def test_warns_of_a_tensor_with_no_values(tmp_path):
    model = nn.Identity()
    with pytest.warns(UserWarning, match="leaves out a tensor"), capture(model, tmp_path):
        model(torch.empty(2, device="meta"))


def test_files_are_written_as_the_run_goes_and_the_manifest_last(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "FILE_BYTES", 1000)
    model = Tied()
    with capture(model, tmp_path):
        model(IDS)
        assert len(list(tmp_path.rglob("*.safetensors"))) > 2
        assert not list(tmp_path.rglob("*.json"))
    assert torch.equal(Saved(tmp_path)["embed.Embedding.forward.0.input.0"], IDS)


def test_steps_see_updated_weights_and_leave_no_empty_folder(tmp_path):
    model = nn.Linear(1, 1)
    with capture(model=model, folder=tmp_path, step=4) as run:  # these names are promised
        for value in (1.0, 2.0):
            model.weight.data.fill_(value)
            model(torch.ones(1))
            run.step()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["step4", "step5"]
    assert Saved(tmp_path, step=5)["Linear.forward.0.parameters.weight"].item() == 2
    assert hook_count(model) == 0
    with pytest.raises(RuntimeError, match="has ended"):
        run.step()


def test_an_exception_removes_the_hooks_and_leaves_no_manifest(tmp_path):
    model = Tied()
    with pytest.raises(IndexError), capture(model, tmp_path):
        model(IDS + 100)
    assert hook_count(model) == 0
    assert [path.name for path in tmp_path.rglob("*")] == ["step0", "rank0"]


def test_goes_on_after_an_exception_that_was_caught(tmp_path):
    model = Tied()
    with capture(model, tmp_path):
        with pytest.raises(IndexError):
            model(IDS + 100)
        model(IDS)
    assert Saved(tmp_path).ops["Module.Tied.forward.1"]["parent"] is None


def test_a_copy_of_the_model_is_not_recorded(tmp_path):
    model = nn.Linear(1, 1)
    with pytest.warns(UserWarning, match="Nothing was captured"), capture(model, tmp_path):
        copy.deepcopy(model)(torch.ones(1))


def test_adds_later_steps_only_to_its_own_capture(tmp_path, monkeypatch):
    model = nn.Identity()
    for step in (2, 3):
        with capture(model, tmp_path, step=step):
            model(IDS)
    for step in (0, 3):
        with pytest.raises(FileExistsError, match="earlier capture"), capture(model, tmp_path, step=step):
            pass
    monkeypatch.setattr(writer, "_PROCESS", "another process")
    with pytest.raises(FileExistsError, match="earlier capture"), capture(model, tmp_path, step=4):
        pass
    assert hook_count(model) == 0


def test_refuses_what_is_no_module(tmp_path):
    with pytest.raises(TypeError, match="ModuleList"), capture([nn.Identity()], tmp_path):
        pass


RANK_SCRIPT = """
import sys, torch
from tensordrift.capturing import capture

rank, folder = int(sys.argv[1]), sys.argv[2]
torch.distributed.init_process_group("gloo", init_method=f"file://{folder}/rendezvous", rank=rank, world_size=2)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(torch.nn.Linear(1, 1)))
with capture(model, folder):
    model(torch.full((1,), rank + 1.0)).backward()
assert model.module[0].weight.grad.item() == 1.5
torch.distributed.destroy_process_group()
"""


def test_each_rank_writes_its_own_folder_without_the_ddp_prefix(tmp_path):
    loopback = {**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    ranks = [subprocess.Popen([sys.executable, "-c", RANK_SCRIPT, str(n), tmp_path], env=loopback) for n in (0, 1)]
    try:
        assert [rank.wait(timeout=120) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    for rank in (0, 1):
        saved = Saved(tmp_path, rank=rank)
        assert saved.manifest["world_size"] == 2
        assert saved["0.Linear.parameters_grad.0.weight"].item() == rank + 1  # before the all-reduce
