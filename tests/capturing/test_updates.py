"""Updates of a small model: weights that stand still, gradients that are partly noise, and optimizers' settings."""

from functools import partial

import pytest

pytest.importorskip("torch")

import torch
from torch import nn, optim

import tensordrift

WIDTH = 64


class Attention(nn.Module):
    """Only a quarter of each key is turned by its position. The softmax takes no notice of the rest of its bias."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.norm, self.q, self.k = nn.LayerNorm(WIDTH, bias=False), nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        x, turns = self.norm(x), torch.ones(len(x), WIDTH)
        turns[:, : WIDTH // 4] = torch.arange(len(x)).cos()[:, None]
        return (self.q(x) @ (self.k(x) * turns.to(x.dtype)).T / 8).softmax(-1) @ x


def train(folder, make, *, steps=2, recorded=False, autocast=False, dtype=torch.float32, zeroing=True, hook=None):
    model = Attention().to(dtype)
    optimizer = make(model.parameters())
    with tensordrift.capture(model, folder, optimizer=optimizer if recorded else None) as run:
        for step, (x, weights) in enumerate(torch.randn(steps, 2, 32, WIDTH).to(dtype)):
            if hook and step:
                model.q.weight.register_hook(hook)
            with torch.autocast("cpu", enabled=autocast):
                loss = (model(x) * weights).sum()
            loss.backward()
            optimizer.step()
            if zeroing:
                model.zero_grad()
            run.step()
    return folder


def adam(rate, leaves_norm=False):
    return lambda weights: optim.Adam(list(weights)[leaves_norm:], rate)


@pytest.mark.parametrize("is_left", [False, True])
@pytest.mark.parametrize(("rate", "options"), [(1e-4, {"autocast": True}), (4e-3, {"dtype": torch.bfloat16})])
def test_a_weight_of_ones_that_the_optimizer_lacks(tmp_path, compare_only, rate, options, is_left):
    result = compare_only(train(tmp_path / "t", adam(rate, is_left), **options), train(tmp_path / "g", adam(rate)))
    found = [(each.tensor[:11], each.detail[:23]) for each in result.faults.itertuples()]
    assert found == [("Module.norm", "this weight never moved")] * is_left
    assert result.verdict == ("fail" if is_left else "pass")


def test_a_weight_of_ones_that_only_the_target_trains(tmp_path, compare_only):
    result = compare_only(train(tmp_path / "t", adam(1e-4), autocast=True), train(tmp_path / "g", adam(1e-4, True)))
    assert result.first_fault.detail.startswith("this weight moved, and the golden's did not")


def test_a_step_that_bfloat16_rounds_away_gets_a_note(tmp_path, compare_only, sql):
    result = compare_only(train(tmp_path / "t", adam(1e-3), dtype=torch.bfloat16), train(tmp_path / "g", adam(1e-3)))
    assert result.verdict == "pass"
    assert "never moved, such as Module.norm.LayerNorm.weight" in str(sql("SELECT notes FROM runs"))


@pytest.mark.parametrize(("recorded", "factor"), [(True, 1), (False, 1), (False, 2)])
def test_a_bias_whose_gradient_is_mostly_noise(tmp_path, compare_only, recorded, factor):
    def make(factor, weights):
        *others, bias = weights
        return optim.Adam([{"params": others}, {"params": [bias], "lr": 0.02 * factor}], 0.02)

    golden = train(tmp_path / "g", partial(make, 1), recorded=recorded)
    result = compare_only(train(tmp_path / "t", partial(make, factor), recorded=recorded, autocast=True), golden)
    if factor == 1:
        assert (result.verdict, "stepped_noise" in set(result.tensors.allowance)) == ("pass", True)
    else:
        assert (result.first_fault.tensor[-4:], result.first_fault.detail[:18]) == ("bias", "its update is 2.00")


def test_noise_does_not_excuse_a_leap(tmp_path, compare_only):
    def leaping(weights):
        *others, bias = weights
        optimizer = optim.Adam([*others, bias], 1e-3)
        optimizer.register_step_post_hook(lambda *_: bias.data[WIDTH // 4 :].add_(0.2))
        return optimizer

    result = compare_only(train(tmp_path / "t", leaping, autocast=True), train(tmp_path / "g", adam(1e-3)))
    assert result.first_fault.tensor == "Module.k.Linear.forward.0.parameters.bias"


@pytest.mark.parametrize("hook", [None, lambda gradient: 2 * gradient])
def test_gradients_that_neither_side_zeroes_are_no_missing_zero_grad(tmp_path, compare_only, hook):
    sides = (train(tmp_path / side, adam(1e-3), zeroing=False, hook=own) for side, own in (("t", hook), ("g", None)))
    result = compare_only(*sides)
    assert list(result.faults.op) == ["Module.q.Linear.parameters_grad.0"] * bool(hook)
    assert (result.verdict, "optimizer" in set(result.faults.kind)) == ("fail" if hook else "pass", False)


class Own(optim.Optimizer):
    """Its settings tell only in later steps. It keeps a statistic among them, as Prodigy does."""

    def __init__(self, weights, **settings):
        super().__init__(weights, {"lr": 1e-3, **settings})

    def step(self):
        [group] = self.param_groups
        group["largest"] = max(float(weight.grad.norm()) for weight in group["params"])
        for weight in group["params"]:
            weight.data -= group["lr"] * weight.grad


def grouped(**keys):
    return lambda weights: optim.AdamW([{"params": list(weights), **keys}])


@pytest.mark.parametrize(
    ("target", "golden", "words"),
    [
        (
            partial(optim.NAdam, momentum_decay=5e-3),
            optim.NAdam,
            "momentum_decay is 0.005, where the golden's is 0.004",
        ),
        (partial(optim.Adagrad, lr_decay=0.1), optim.Adagrad, "lr_decay is 0.1"),
        (partial(optim.RMSprop, centered=True), optim.RMSprop, "centered is True"),
        (partial(optim.Rprop, etas=(0.5, 1.3)), optim.Rprop, "etas is (0.5, 1.3), where the golden's is (0.5, 1.2)"),
        (partial(optim.Adamax, lr=1e-3), optim.Adam, "the optimizer is Adamax, where the golden's is Adam"),
        (partial(Own, mode="linear"), partial(Own, mode="cosine"), "mode is 'linear'"),
        (partial(Own, trust=0.5), Own, "trust is 0.5, where the golden's is not set"),
        (grouped(scale=2), grouped(scale=1), "scale is 2"),
        (partial(Own, mode="linear", limits=[0, None]), partial(Own, mode="linear", limits=(0, None)), None),
        (partial(optim.NAdam, foreach=True), partial(optim.NAdam, foreach=False), None),
        (grouped(fused=True, name="all", initial_lr=0.1, scale=1), grouped(name="decay", initial_lr=0.2), None),
        (optim.Adam, partial(optim.AdamW, weight_decay=0), None),
    ],
)
def test_every_setting_that_may_change_an_update_is_compared(tmp_path, compare_only, target, golden, words):
    once = partial(train, steps=1, recorded=True)
    result = compare_only(once(tmp_path / "t", target, autocast=True), once(tmp_path / "g", golden))
    assert result.verdict == ("fail" if words else "pass")
    assert not words or result.first_fault.detail.startswith(words)
