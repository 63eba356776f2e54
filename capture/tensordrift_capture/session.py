"""The `capture` context manager: which step is being recorded, and what its manifest says of the run."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from . import compiled, environment, parallelism
from .accumulation import Accumulation
from .functions import FunctionLog, FunctionMode
from .naming import unwrap
from .optimizers import UpdateRecorder, optimizers_of
from .outline import Outline
from .recorder import StepRecorder
from .selection import Selection
from .writer import StepWriter, check_unused, local_folder

_LEVELS = ("modules", "functions")
_NEVER_CALLED = (
    "the model got gradients, but none of its calls could be recorded. Call model(...), and not model.forward(...). "
    "Under torch.compile, compile the model and not a function that calls it, and do so before the capture begins"
)


class Capture:
    """A capture in progress, as `capture` yields it."""

    def __init__(
        self,
        model: nn.Module,
        folder: Path,
        step: int,
        optimizers: list[torch.optim.Optimizer],
        selection: Selection,
        mode: FunctionMode | None,
        labels: dict[str, str],
    ) -> None:
        self._model, self._folder, self._step = model, folder, step
        self._optimizers, self._selection, self._mode, self._labels = optimizers, selection, mode, labels
        self._rank, self._world_size = environment.place()
        check_unused(folder, step, self._rank)
        self._code, self._wrappers = environment.of_code(), compiled.wrappers()
        self._traced_modules, self._traced_optimizers = compiled.Traces(), compiled.Traces()
        self._accumulation, self._wrote = Accumulation(), False
        self._writer: StepWriter | None = None
        self._updates: UpdateRecorder | None = None
        self._hooks: ExitStack | None = None

    def step(self) -> None:
        """Finish this step and begin the next. A step in which nothing ran leaves no folder."""
        self._finish()
        self._step += 1
        self._begin()

    def _begin(self) -> None:
        self._outline = outline = Outline(self._model, self._selection)
        self._writer = writer = StepWriter(self._folder, self._step, self._rank, self._writer)
        self._recorder = recorder = StepRecorder(
            outline, writer, self._wrappers, self._traced_modules, self._accumulation
        )
        self._parallelism = parallelism.kinds([self._model, *(w for w in self._wrappers if unwrap(w) in outline.names)])
        recorder.gradients.is_data_parallel |= parallelism.DDP in self._parallelism
        self._hooks = ExitStack()
        self._hooks.callback(recorder.unhook)
        recorder.hook()
        if self._optimizers:
            self._updates = UpdateRecorder(
                self._optimizers, outline, writer, recorder, self._traced_optimizers, self._updates
            )
            self._hooks.callback(self._updates.unhook)
            self._updates.hook()
        if self._mode:
            self._mode.log = recorder.functions = FunctionLog(
                self._mode, outline, writer, recorder.ops, recorder.running
            )
            self._hooks.callback(setattr, self._mode, "log", None)

    def _finish(self) -> None:
        if self._hooks is None or self._writer is None:
            raise RuntimeError("This capture has ended. Call step() inside its `with` block.")
        self._unhook()
        recorder, updates = self._recorder, self._updates
        recorder.close_backward()
        recorder.ops.extend(recorder.gradients.take_reduced_ops())
        if updates:
            if recorder.ops:
                updates.add_idle_weights()
            updates.add_ops()
        if recorder.ops:
            self._writer.publish(self._manifest())
            self._wrote = True

    def _unhook(self) -> None:
        if self._hooks is not None:
            self._hooks.close()
            self._hooks = None

    def _manifest(self) -> dict[str, Any]:
        recorder, names = self._recorder, self._outline.names
        device = next((each.device for each in self._model.parameters()), torch.device("cpu"))
        kinds = {parallelism.DDP: self._world_size} if recorder.gradients.is_data_parallel else {}
        is_unseen = not any(map(recorder.was_called, names)) and any(op["phase"] == "backward" for op in recorder.ops)
        if is_unseen:
            warnings.warn(f"In step {self._step}, {_NEVER_CALLED}.", stacklevel=4)
        return {
            "world_size": self._world_size,
            "parallelism": self._parallelism
            if self._parallelism.keys() & {parallelism.FSDP2}
            else kinds | self._parallelism,
            "environment": {**self._code, **environment.of_libraries(), **environment.of_device(device)},
            "labels": self._labels,
            "loss_scale": self._updates.loss_scale if self._updates else None,
            "left_out": [*self._outline.left_out(), *(name for each, name in names.items() if each in recorder.unseen)],
            "notes": list(self._notes()),
            "problems": [_NEVER_CALLED] if is_unseen else [],
            "ops": recorder.ops,
        }

    def _notes(self) -> Iterator[str]:
        """Yield what the capture lacks, in words that follow "In the target,"."""
        recorder, outline = self._recorder, self._outline
        if recorder.regions:
            yield f"what was compiled is recorded at its boundary, with its weights: {_some(recorder.regions)}"
        if scripted := [name for each, name in outline.names.items() if isinstance(each, torch.jit.ScriptModule)]:
            yield f"only the weights of scripted modules are recorded: {_some(scripted)}"
        never_called = [
            name for each, name in outline.names.items() if outline.is_leaf(each) and not recorder.was_called(each)
        ]
        if self._traced_modules.count and (
            lost := set(never_called) - {outline.names[each] for each in recorder.unseen}
        ):
            yield f"modules that a compiled function calls are not recorded, which may be these: {_some(sorted(lost))}"
        if left_out := list(outline.left_out()):
            yield f"include and exclude leave out {_some(left_out)}"
        if any(type(each).__name__ == "FullyShardedDataParallel" for each in self._model.modules()):
            yield "FullyShardedDataParallel has flat parameters, so no weight's own gradient or update is recorded"
        if self._updates and self._updates.is_bypassed:
            yield "weights moved past the optimizer's hooks, as when it is compiled: only the next step shows how"
        elif self._updates and (count := self._updates.strangers()):
            yield f"{count:,} tensors of the optimizer are not the model's, and their updates are not recorded"


def _some(names: Iterable[str]) -> str:
    first, *others = names
    return f"{first} and {len(others):,} more" if others else first


@contextmanager
def capture(
    model: nn.Module,
    folder: str | os.PathLike[str],
    step: int = 0,
    optimizer: torch.optim.Optimizer | Iterable[torch.optim.Optimizer] | None = None,
    level: str = "modules",
    include: str | Iterable[str] | None = None,
    exclude: str | Iterable[str] | None = None,
    labels: Mapping[str, object] | None = None,
) -> Iterator[Capture]:
    """Yield a capture of the inputs, outputs, parameters and gradients of every module call in the block.

        with capture(model, "dumps/target", optimizer=optimizer) as run:
            for batch in batches:
                model(batch).sum().backward()
                optimizer.step()
                optimizer.zero_grad()
                run.step()

    Each step goes to `folder/step<N>/rank<N>`, numbered from `step`. With `optimizer`, its steps are recorded too, and
    with `level="functions"` the torch functions. `include` and `exclude` are patterns over the paths and classes of
    modules, and the paths of parameters. `labels` are stored with the run.

    If the block raises, the step in progress gets no manifest, so that it cannot pass for a whole one. Raises
    FileExistsError if `folder` holds an earlier capture.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"capture takes a torch.nn.Module, not a {type(model).__name__}. Put several in a ModuleList.")
    if step < 0:
        raise ValueError(f"Steps are numbered from 0, not from {step}.")
    if level not in _LEVELS:
        raise ValueError(f"level is 'modules' or 'functions', not {level!r}.")
    if not isinstance(labels, (Mapping, type(None))):
        raise TypeError("labels takes a dict, such as {'job': 'llama'}.")
    optimizers = [] if optimizer is None else optimizers_of(optimizer)
    selection, mode = Selection(model, include, exclude), FunctionMode() if level == "functions" else None
    texts = {str(key): str(value) for key, value in (labels or {}).items()}
    run = Capture(model, local_folder(folder), step, optimizers, selection, mode, texts)
    try:
        run._begin()
        with mode or ExitStack():
            yield run
        run._finish()
    finally:
        run._unhook()
    if not run._wrote:
        advice = "compile the model before the block, and not a function that calls it"
        advice = advice if run._traced_modules.count else "call the model inside the `with` block"
        warnings.warn(f"Nothing was captured in {folder}: {advice}.", stacklevel=3)
