"""Updates: of a recorded optimizer, and from the weights of successive steps."""

import json
import shutil
from functools import partial

import pytest

pytest.importorskip("torch")

import torch
from torch import nn

import tensordrift
from tests.capturing.llama import Llama, adamw, batch, clip, loss_of, train
from tests.dumps import rows_of

HEAD = "Module.head.Linear.update.0"


@pytest.fixture(scope="module")
def golden(tmp_path_factory):
    return train(tmp_path_factory.mktemp("golden"))


@pytest.fixture(scope="module")
def short_golden(tmp_path_factory):
    return train(tmp_path_factory.mktemp("golden"), steps=1)


def clip_by_stage(model):
    for stage in (model.embed, model.layers[0]), (model.layers[1], model.norm, model.head):
        nn.utils.clip_grad_norm_(nn.ModuleList(stage).parameters(), 0.3)


def with_adamw(**settings):
    return {"make": partial(adamw, **settings)}


class OwnAdamW(torch.optim.Optimizer):
    """A port of AdamW, with the slips that such ports have."""

    def __init__(self, parameters, slip=None):
        super().__init__(parameters, {"lr": 1e-3, "betas": (0.9, 0.95), "eps": 1e-8, "weight_decay": 0.1})
        self.slip = slip

    @torch.no_grad()
    def step(self):
        [group] = self.param_groups
        (beta1, beta2), decay = group["betas"], group["weight_decay"] * (self.slip != "no decay")
        for weight in group["params"]:
            state = self.state[weight] or self.state[weight].update(step=0, exp_avg=0 * weight, exp_avg_sq=0 * weight)
            state = self.state[weight]
            state["step"] += 1
            state["exp_avg"].lerp_(weight.grad, 1 - beta1)
            state["exp_avg_sq"].lerp_(weight.grad**2, 1 - beta2)
            first, second = (1 if self.slip == "uncorrected" else 1 - beta ** state["step"] for beta in (beta1, beta2))
            step = state["exp_avg"] / first / ((state["exp_avg_sq"] / second).sqrt() + group["eps"]) + decay * weight
            if self.slip == "tail":
                step.view(-1)[-3:] = 0
            weight -= group["lr"] * step


@pytest.mark.parametrize("recorded", [True, False])
@pytest.mark.parametrize("autocast", [False, True])
def test_healthy_training_passes(tmp_path, compare_only, golden, recorded, autocast):
    target = train(tmp_path / "t", Llama(fused=False), autocast=autocast, recorded=recorded, **with_adamw(fused=True))
    result = compare_only(target, golden)
    assert result.verdict == "pass"
    assert result.tensors.update_rel_l2.count() == 29 * (2 + 3 * recorded)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ({"stepping": False}, "this weight never moved: optimizer.step() was not called; 29 of the 29"),
        (
            {"make": lambda weights: adamw(list(weights)[1:])},
            "this weight never moved: the optimizer does not hold it (",
        ),
        (with_adamw(lr=2e-3), "the learning rate is 0.002, where the golden's is 0.001"),
        (with_adamw(weight_decay=0), "no weight decay"),
        (with_adamw(betas=(0.9, 0.999)), "beta2 is 0.999, where the golden's is 0.95"),
        ({"make": partial(torch.optim.Adam, betas=(0.9, 0.95), weight_decay=0.1)}, "weight decay is added to the grad"),
        ({"clip": None}, "gradients were not clipped where the golden's were by 0.24"),
        ({"clip": clip_by_stage}, "gradients were clipped by 0."),
        ({"clip": lambda model: model.zero_grad()}, "this weight never moved: it had no gradient"),
        ({"clip": lambda model: model.zero_grad(set_to_none=False)}, "gradients were set to zero"),
    ],
)
def test_a_recorded_fault_is_named_in_one_step(tmp_path, compare_only, short_golden, fault, words, autocast):
    result = compare_only(train(tmp_path / "t", steps=1, autocast=autocast, **fault), short_golden)
    found = result.first_fault
    assert (len(result.faults), found.kind, found.source, found.op[-9:]) == (1, "optimizer", None, ".update.0")
    assert found.detail.startswith(words)


@pytest.mark.parametrize(
    ("fault", "autocast", "words"),
    [
        ({"stepping": False}, True, "this weight never moved"),
        (with_adamw(lr=2e-3), True, "its update is 2.00 times the golden's"),
        (with_adamw(weight_decay=0), True, "no weight decay"),
        (with_adamw(weight_decay=0.09), False, "no weight decay, or too little: the golden's step takes 1.0e-05 more"),
        (with_adamw(betas=(0.9, 0.999)), False, "the betas"),
        ({"clip": None}, False, "look at clipping"),
        ({"clip": clip_by_stage}, False, "look at clipping"),
    ],
)
def test_the_next_steps_weights_show_a_fault(tmp_path, compare_only, golden, fault, autocast, words):
    result = compare_only(train(tmp_path / "t", recorded=False, autocast=autocast, **fault), golden)
    found = result.first_fault
    assert (len(result.faults), found.kind, found.op, found.source) == (1, "optimizer", None, None)
    assert words in found.detail


@pytest.mark.parametrize(
    ("slip", "words"),
    [
        (None, None),
        ("no decay", "no weight decay was applied, though it is set"),
        ("uncorrected", "no bias correction was applied"),
        ("tail", "its own error against adamw"),
    ],
)
def test_a_port_is_recomputed_from_its_own_gradients(tmp_path, compare, golden, slip, words):
    """Under autocast, whose noise would hide the first and the last from a comparison."""
    result = compare(train(tmp_path / "t", make=partial(OwnAdamW, slip=slip), autocast=True), golden)
    assert rows_of(result)[f"{HEAD}.after.weight"].formula == "adamw"
    assert result.verdict == ("fail" if slip else "pass")
    assert not slip or (result.first_fault.kind, result.first_fault.detail[: len(words)]) == ("optimizer", words)


@pytest.mark.parametrize(
    ("make", "formula"),
    [
        (partial(torch.optim.SGD, lr=0.1), "sgd"),
        (partial(torch.optim.SGD, lr=0.1, momentum=0.9, nesterov=True, weight_decay=0.01), "sgd"),
        (partial(torch.optim.SGD, lr=0.1, momentum=0.9, dampening=0.5, maximize=True), "sgd"),
        (partial(torch.optim.Adam, weight_decay=0.01, amsgrad=True), "adam"),
        (partial(torch.optim.AdamW, lr=torch.tensor(1e-3), fused=True), "adamw"),
        (torch.optim.RMSprop, None),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_torchs_optimizers_fit_their_formulas(tmp_path, compare, make, formula, dtype):
    def run(side, dtype):
        torch.manual_seed(0)
        model, x = nn.Linear(64, 64).to(dtype), torch.randn(3, 16, 64).to(dtype)
        optimizer = make(model.parameters())
        with tensordrift.capture(model, tmp_path / side, optimizer=optimizer) as capture:
            for each in x:
                optimizer.step(lambda each=each: model(each).square().mean().backward())
                optimizer.zero_grad()
                capture.step()
        return tmp_path / side

    result = compare(run("target", dtype), run("golden", torch.float32))
    updates = result.tensors[result.tensors.name.str.contains(".after.")]
    assert (result.verdict, len(updates), set(updates.formula.dropna())) == ("pass", 6, {formula} - {None})
    assert not (updates.local_ratio > 1.5).any()


@pytest.mark.parametrize(("unscales", "fused"), [(True, False), (False, False), (None, True)])
def test_a_loss_scale_is_undone(tmp_path, compare_only, unscales, fused):
    """To clip before unscaling is a common slip. With None, nothing is clipped, and the fused kernel unscales."""
    model, scaler = Llama(), torch.amp.GradScaler("cpu", init_scale=1024)
    optimizer = adamw(model.parameters(), fused=fused)
    with tensordrift.capture(model, tmp_path / "t", optimizer=optimizer):
        scaler.scale(loss_of(model, batch())).backward()
        if unscales:
            scaler.unscale_(optimizer)
        if unscales is not None:
            clip(model)
        scaler.step(optimizer)
    fault = compare_only(tmp_path / "t", train(tmp_path / "g", steps=1, clip=None if fused else clip)).first_fault
    assert (fault and fault.detail[:33]) == ("gradients were clipped by 0.00023" if unscales is False else None)


@pytest.mark.parametrize(("rate", "step"), [(1e-3, None), (2e-3, 1)])
def test_the_capture_may_step_before_the_optimizer(tmp_path, compare_only, rate, step):
    for side, own in ("t", rate), ("g", 1e-3):
        model = Llama()
        matrices, others = ([each for each in model.parameters() if (each.ndim == 2) == kind] for kind in (True, False))
        optimizers = [adamw(matrices, lr=own), torch.optim.SGD(others, lr=0.1)]
        with tensordrift.capture(model, tmp_path / side, optimizer=optimizers) as run:
            for number in range(2):
                loss_of(model, batch(number)).backward()
                run.step()
                for optimizer in optimizers:
                    optimizer.step()
                model.zero_grad()
    result = compare_only(tmp_path / "t", tmp_path / "g")
    assert (result.verdict, list(result.faults.step)) == (("fail", [step]) if step else ("pass", []))


def test_a_fault_of_the_backward_pass_is_not_the_optimizers(tmp_path, compare_only, golden):
    model = Llama()
    model.head.weight.register_hook(lambda gradient: 3 * gradient)
    result = compare_only(train(tmp_path / "t", model), golden)
    assert result.first_fault.op == "Module.head.Linear.parameters_grad.0"
    assert "optimizer" not in set(result.faults.kind)


def test_lost_state_is_named(tmp_path, compare_only, golden):
    def forgetful(weights):
        optimizer = adamw(weights)
        optimizer.register_step_pre_hook(lambda *_: optimizer.state.clear())
        return optimizer

    fault = compare_only(train(tmp_path / "t", make=forgetful), golden).first_fault
    assert (fault.step, fault.detail[:55]) == (1, "this is the optimizer's step 1, and the golden's step 2")


@pytest.mark.parametrize("recorded", [True, False])
def test_a_missing_zero_grad_is_named(tmp_path, compare, golden, recorded):
    result = compare(train(tmp_path / "t", zeroing=False, recorded=recorded, autocast=recorded), golden)
    found = result.first_fault
    assert (len(result.faults), result.counts["fault"], found.step, found.kind) == (1, 1, 1, "optimizer")
    assert found.detail.startswith("zero_grad() is missing")


def test_it_changes_no_result_and_leaves_no_hook(tmp_path):
    model, plain = Llama(), Llama()
    optimizers = [adamw(each.parameters()) for each in (model, plain)]
    train(tmp_path, model, make=lambda _: optimizers[0], steps=1, level="functions")
    loss_of(plain, batch()).backward()
    clip(plain)
    optimizers[1].step()
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)
    assert not optimizers[0]._optimizer_step_pre_hooks | optimizers[0]._optimizer_step_post_hooks
    assert not torch._C._len_torch_function_stack()


def test_a_stored_run_is_judged_again(tmp_path, compare, cli, short_golden):
    first = compare(train(tmp_path / "t", steps=1, make=partial(OwnAdamW, slip="no decay")), short_golden)
    again = cli("judge", first.run_id, "--json").json
    assert (again["counts"], again["first_fault"]["detail"]) == (first.counts, first.first_fault.detail)
    (tmp_path / "rules.yaml").write_text(json.dumps({"rules": {"overrides": [{"match": "*.after.*", "rel_l2": 0.1}]}}))
    assert cli("judge", first.run_id, "--config", tmp_path / "rules.yaml").code == 0
    assert "Update" in cli("inspect", f"{HEAD}.after.weight").out


def test_a_lost_file_of_the_update_is_no_pass(tmp_path, compare_only, short_golden):
    manifest = shutil.copytree(short_golden, tmp_path / "t") / "step0/rank0/capture.json"
    records = json.loads(manifest.read_text())
    records["ops"][-1]["tensors"][-1]["file"] = "lost.safetensors"
    manifest.write_text(json.dumps(records))
    assert "lost.safetensors: the file is missing" in compare_only(tmp_path / "t", short_golden).problems[0]


def test_what_is_no_optimizer_is_refused(tmp_path):
    with pytest.raises(TypeError, match="not a str"), tensordrift.capture(Llama(), tmp_path, optimizer="adam"):
        pass
