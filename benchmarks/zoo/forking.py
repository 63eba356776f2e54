"""Call a function in a forked process, which inherits the loaded model and may change what it likes."""

import multiprocessing
import pickle
import tempfile
from collections.abc import Callable
from contextlib import redirect_stdout
from io import StringIO
from typing import TypeVar

T = TypeVar("T")


def forked(function: Callable[[], T]) -> T:
    with tempfile.TemporaryFile() as answer:

        def work() -> None:
            with redirect_stdout(StringIO()):  # msprobe logs each step at length
                pickle.dump(function(), answer)
            answer.flush()

        process = multiprocessing.get_context("fork").Process(target=work)
        process.start()
        process.join()
        if process.exitcode:
            raise RuntimeError(f"its process ended with code {process.exitcode}")
        answer.seek(0)
        return pickle.load(answer)
