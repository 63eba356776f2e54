"""The `capture` context manager: which step is being recorded, and where it may be written."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from torch import distributed, nn

from tensordrift.capturing.recorder import StepRecorder
from tensordrift.capturing.writer import StepWriter, check_unused


class Capture:
    """A capture in progress, as `capture` yields it."""

    def __init__(self, model: nn.Module, folder: Path, step: int) -> None:
        self._model, self._folder, self._step = model, folder, step
        joined = distributed.is_available() and distributed.is_initialized()
        self._rank = distributed.get_rank() if joined else 0
        self._world_size = distributed.get_world_size() if joined else 1
        self._wrote = False
        self._recorder: StepRecorder | None = None
        check_unused(folder, step, self._rank)
        self._begin()

    def step(self) -> None:
        """Finish this step and begin the next. A step in which the model never ran leaves no folder."""
        self._finish()
        self._step += 1
        self._begin()

    def _begin(self) -> None:
        self._writer = StepWriter(self._folder, self._step, self._rank)
        self._recorder = StepRecorder(self._model, self._writer)

    def _finish(self) -> None:
        if self._recorder is None:
            raise RuntimeError("This capture has ended. Call step() inside its `with` block.")
        ops = self._recorder.ops()
        self._unhook()
        if ops:
            self._writer.publish(ops, self._world_size)
            self._wrote = True

    def _unhook(self) -> None:
        if self._recorder is not None:
            self._recorder.unhook()
            self._recorder = None


@contextmanager
def capture(model: nn.Module, folder: str | os.PathLike[str], *, step: int = 0) -> Iterator[Capture]:
    """Record the inputs, outputs, parameters and gradients of every module call in the block.

        with capture(model, "dumps/target") as run:
            for batch in batches:
                model(batch).sum().backward()
                run.step()

    Each step goes to `folder/step<N>/rank<N>`, numbered from `step`. If the block raises, the step in progress gets
    no manifest, so that it cannot pass for a whole one. Raises FileExistsError if `folder` holds an earlier capture.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"capture takes a torch.nn.Module, not a {type(model).__name__}. Put several in a ModuleList.")
    if step < 0:
        raise ValueError(f"Steps are numbered from 0, not from {step}.")
    run = Capture(model, Path(folder).absolute(), step)
    try:
        yield run
        run._finish()
    finally:
        run._unhook()
    if not run._wrote:
        warnings.warn(f"Nothing was captured in {folder}: call the model inside the `with` block.", stacklevel=3)
