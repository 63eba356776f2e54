"""Carry out a run. This changes the model and patches torch, so do it in a process of its own."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path

import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional

from tensordrift.capturing import capture

from .architectures import load, loss
from .faults import OTHER_TOKENS
from .planting import Site
from .runs import Run
from .samples import Batch
from .small_models import Attention

_DTYPES = {"fp32": torch.float32, "autocast": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_OPTIMIZERS = {
    "sgd": lambda parameters: torch.optim.SGD(parameters, lr=1e-3, momentum=0.9),
    "adam": lambda parameters: torch.optim.Adam(parameters, lr=1e-4),
}


class Trainer:
    """A run's model, set up as the run says, with the site of its fault."""

    def __init__(self, run: Run, *, faulty: bool = True) -> None:
        torch.set_num_threads(2 if run.two_threads else 1)
        torch.manual_seed(0)
        self._run, self._faulty = run, faulty and run.fault is not None
        self._subject = load(run.architecture)
        self.model = self._subject.model.train(run.training)
        for tensor in self.model.state_dict(keep_vars=True).values():  # as loading does: rotary tables stay fp32
            tensor.data = self._cast(tensor.data)
        if run.sdpa:
            _use_sdpa(self.model)
        if run.split_sums:
            _split_sums()
        self.site = Site(self.model, run.fault, faulty=faulty) if run.fault else None
        self._optimizer = _OPTIMIZERS[run.optimizer](self.model.parameters()) if run.optimizer else None

    def step(self, step: int, dumping: AbstractContextManager[object], *, backward: bool) -> None:
        """The dumper sees the forward and backward passes, but neither the batch's making nor the optimizer."""
        inputs = self._batch(step)
        labels = inputs.pop("labels")
        if self.site:
            self.site.begin_step(step)
        with dumping, torch.set_grad_enabled(backward):
            with torch.autocast("cpu", torch.bfloat16, enabled=self._run.precision == "autocast"):
                output = self.model(**inputs)
            total = loss(output, labels)
            if backward:
                total.backward()
        if not self._faulty:
            _check_finite(total, self.model)
        if self._optimizer:
            self._optimizer.step()
            self._optimizer.zero_grad()

    def _batch(self, step: int) -> Batch:
        batch = {name: self._cast(tensor) for name, tensor in self._subject.batch(step, self._run.padded).items()}
        if self._faulty and self._run.fault.defect is OTHER_TOKENS:
            batch["input_ids"][0, 3:6] += 1
        return batch

    def _cast(self, tensor: Tensor) -> Tensor:
        return tensor.to(_DTYPES[self._run.precision]) if tensor.is_floating_point() else tensor


def dump(run: Run, folder: Path) -> None:
    trainer = Trainer(run)
    dumping = _dumper(run, trainer.model, folder)
    for step in range(run.steps):
        trainer.step(step, dumping(step), backward=not run.forward_only)


def observe(run: Run, *, faulty: bool) -> tuple[Tensor, int | None]:
    """With no dumper: the result of the op at the fault's site, and which call of its API that is."""
    trainer, fault = Trainer(run, faulty=faulty), run.fault
    observed = trainer.site.observe()
    for step in range(fault.step + 1):
        trainer.step(step, nullcontext(), backward=bool(run.optimizer) or fault.defect.record != "forward")
    return observed["api" if run.records_apis and fault.api else fault.defect.record], trainer.site.api_number


def _dumper(run: Run, model: nn.Module, folder: Path) -> Callable[[int], AbstractContextManager[object]]:
    if run.dumper == "capture":
        return lambda step: capture(model, folder, step=step)

    from msprobe.pytorch import PrecisionDebugger  # only now, so that it wraps the functions that we have patched

    debugger = PrecisionDebugger(
        task="statistics" if run.statistics else "tensor", level=run.level, dump_path=str(folder)
    )

    @contextmanager
    def dumping(_: int) -> Iterator[None]:
        debugger.start(model=model)
        yield
        debugger.stop()
        debugger.step()

    return dumping


def _check_finite(total: Tensor, model: nn.Module) -> None:
    gradients = [parameter.grad for parameter in model.parameters() if parameter.grad is not None]
    if not all(tensor.isfinite().all() for tensor in [total, *gradients]):
        raise ArithmeticError("A run with no planted fault has a loss or a gradient that is not finite.")


def _use_sdpa(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, transformers.PreTrainedModel):
            module.set_attn_implementation("sdpa")
        elif isinstance(module, Attention):
            module.fused = True


def _split_sums() -> None:
    """Sum each half of the inner axis apart, as another device's kernels might."""
    linear, addmm, conv2d = functional.linear, torch.addmm, functional.conv2d

    def split_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        (x0, x1), (w0, w1) = x.chunk(2, -1), weight.chunk(2, 1)
        return linear(x1, w1) + linear(x0, w0, bias)

    def split_addmm(bias: Tensor, x: Tensor, weight: Tensor) -> Tensor:
        (x0, x1), (w0, w1) = x.chunk(2, 1), weight.chunk(2, 0)
        return addmm(addmm(bias, x1, w1), x0, w0)

    def split_conv2d(x: Tensor, weight: Tensor, bias: Tensor | None, *geometry: object) -> Tensor:
        (x0, x1), (w0, w1) = x.chunk(2, 1), weight.chunk(2, 1)
        return conv2d(x1, w1, None, *geometry) + conv2d(x0, w0, bias, *geometry)

    functional.linear, torch.addmm, functional.conv2d = split_linear, split_addmm, split_conv2d
