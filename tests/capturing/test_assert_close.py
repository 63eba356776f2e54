import tempfile

import pytest

pytest.importorskip("torch")

import torch
from torch import nn

import tensordrift
from tests.capturing.llama import Llama, batch


class Port(Llama):
    pass


class Scaled(nn.Linear):
    def forward(self, x):
        return 1.1 * super().forward(x)


@pytest.fixture(autouse=True)
def leaves_no_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    yield
    assert not list(tmp_path.iterdir())


def test_a_port_of_another_class_and_dtype_is_close():
    target = Port(fused=False).to(torch.bfloat16)
    assert tensordrift.assert_close(target, Llama(), batch(), start=0) is None
    assert all(each.grad is None for each in target.parameters())


def test_it_raises_with_the_summary():
    target = Port()
    target.layers[1].attn.v_proj.__class__ = Scaled
    with pytest.raises(AssertionError) as raised:
        tensordrift.assert_close(target, Llama(), batch())
    lines = str(raised.value).splitlines()
    assert lines[0] == "FAIL: 1 fault"
    assert lines[1].split()[:3] == ["First", "fault", "Module.layers.1.attn.v_proj.Scaled.forward.0"]
    assert "scaled by 1.1" in lines[3]


@pytest.mark.parametrize("activation", [nn.ReLU, nn.SiLU])
def test_models_of_other_parts_are_held_to_their_results(activation):
    first, last = nn.Linear(32, 32), nn.Linear(32, 32)
    golden = nn.Sequential(nn.ReLU(inplace=True), first, nn.ReLU(), nn.Dropout(0.5), last)
    target = nn.Sequential(nn.ReLU(inplace=True), nn.Sequential(first, activation(), nn.Dropout(0.5)), last)
    x = torch.randn(8, 32, dtype=torch.float64)
    state, before = torch.get_rng_state(), x.clone()
    if activation is nn.ReLU:
        tensordrift.assert_close(target, golden, x)
    else:
        with pytest.raises(AssertionError, match=r"First fault +Module\.Sequential\.forward"):
            tensordrift.assert_close(target, golden, x)
    assert torch.equal(x, before)
    assert torch.equal(torch.get_rng_state(), state)


def test_results_that_cannot_be_paired_are_no_pass():
    class Named(nn.Tanh):
        def forward(self, x):
            return {"logits": super().forward(x)}

    with pytest.raises(AssertionError, match="INCOMPLETE"):
        tensordrift.assert_close(Named(), nn.Tanh(), torch.randn(8, 8))


def test_what_is_no_module_is_refused():
    with pytest.raises(TypeError, match="Wrap a function"):
        tensordrift.assert_close(torch.tanh, nn.Tanh(), torch.ones(1))
