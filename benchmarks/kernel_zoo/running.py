"""Carry out a run. This changes the model and patches torch, so do it in a process of its own."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import lru_cache
from pathlib import Path

import torch
import transformers
from msprobe.pytorch import PrecisionDebugger
from torch import Tensor, nn

from benchmarks.zoo.architectures import loss
from tensordrift.capturing import capture

from .calls import Handler, Interceptor
from .catalogue import ARCHITECTURES, Run
from .devices import DEVICES
from .models import Batch

DTYPES = {"fp32": torch.float32, "autocast": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@lru_cache(maxsize=1)
def load(architecture: str) -> tuple[nn.Module, Batch, Tensor | None]:
    """Return the model in float32 and eval mode, its inputs, and random labels if it has logits."""
    torch.manual_seed(0)
    with torch.no_grad():
        model, inputs = ARCHITECTURES[architecture].build()
        logits = model.eval()(**inputs).get("logits")
    for module in model.modules():
        if getattr(module, "inplace", False):
            module.inplace = False  # msprobe's backward hooks forbid it
    return model, inputs, None if logits is None else torch.randint(logits.shape[-1], logits.shape[:-1])


def autocast(run: Run) -> AbstractContextManager[object]:
    return torch.autocast("cpu", torch.bfloat16, enabled=run.precision == "autocast")


def device(run: Run) -> AbstractContextManager[object]:
    return DEVICES[run.device] if run.device else nullcontext()


def dump(run: Run, folder: Path, handler: Handler | None = None) -> None:
    """Dump one forward and backward pass. `handler` makes each call at which a fault could lie."""
    model, inputs, labels = load(run.architecture)
    dtype = DTYPES[run.precision]
    for tensor in model.state_dict(keep_vars=True).values():  # as loading does: rotary tables stay float32
        if tensor.is_floating_point():
            tensor.data = tensor.data.to(dtype)
    inputs = {name: tensor.to(dtype) if tensor.is_floating_point() else tensor for name, tensor in inputs.items()}
    for module in model.modules():
        if run.sdpa and isinstance(module, transformers.PreTrainedModel):
            module.set_attn_implementation("sdpa")
    intercepting = Interceptor(model, handler, apis=run.records_apis).active() if handler else nullcontext()

    with _dumping(run, model, folder), device(run):
        with autocast(run), intercepting:
            output = model(**inputs)
        total = loss(output, labels)
        total.backward()
    gradients = [parameter.grad for parameter in model.parameters() if parameter.grad is not None]
    if not all(tensor.isfinite().all() for tensor in [total, *gradients]):
        raise ArithmeticError(f"{run.name} has a loss or a gradient that is not finite.")


@contextmanager
def _dumping(run: Run, model: nn.Module, folder: Path) -> Iterator[None]:
    if run.level == "capture":
        with capture(model, folder):
            yield
        return
    debugger = PrecisionDebugger(task="tensor", level=run.level, dump_path=str(folder))
    debugger.start(model=model)
    yield
    debugger.stop()
    debugger.step()
