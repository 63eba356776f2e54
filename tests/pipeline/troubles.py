"""A format whose files misbehave when their values are read, as those on a failing disk do."""

import errno
import os
import signal
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from tensordrift.formats.records import Dump, Op, Part, Tensor, Trace
from tensordrift.tensors.views import View
from tensordrift.vocabulary import Role


@dataclass(frozen=True)
class Troubled(View):
    """Its file lists what happens on each attempt to read it. The last word repeats."""

    path: Path

    def read(self, box):
        attempts = self.path.parent.with_name(f"{self.path.parent.name}-{self.path.name}.attempts")
        with attempts.open("a") as file:
            words = self.path.read_text().split()
            word = words[min(file.tell(), len(words) - 1)]
            file.write("x")
        if word == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        if word == "hang":
            time.sleep(600)
        if word == "error":
            raise OSError(errno.EIO, "Input/output error")
        return np.ones(3, np.float32)

    def paths(self):
        yield str(self.path)


def find(path, side, settings):
    return Dump(path, "troubles", [Part(path, None, None, partial(_read, Path(path)))])


def _read(folder):
    views = [Troubled("float32", (3,), path) for path in sorted(folder.iterdir())]
    tensors = [Tensor(view.path.name, "", Role.OUTPUT, view.dtype, view.shape, view) for view in views]
    return Trace([Op(tensor.name, tensor.name, [tensor]) for tensor in tensors], ordered=False)
