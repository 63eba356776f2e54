"""The entry point: the commands, and the one place where an error becomes a message and an exit code."""

import gc
import os
import signal
import sys
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NoReturn

from cyclopts import App, Parameter

from tensordrift import startup
from tensordrift.cli import (
    capture_onnx,
    check,
    checkpoint,
    compare,
    convert,
    diagnose,
    history,
    merge,
    msaccucmp,
    msprobe,
    nightly,
    queries,
    streams,
    usage,
    writing,
)
from tensordrift.cli.exits import Exit
from tensordrift.errors import InputError
from tensordrift.reports.console import warn


def _version() -> str:
    from importlib.metadata import version

    return version("tensordrift")


app = App(
    name="tensordrift",
    help="Compare the tensor dumps of two runs of a model, and name the first op that went wrong.",
    help_epilogue="Exit codes: 0 pass, 1 a fault, 2 could not run, 3 incomplete, 4 a bug of ours, 130 interrupted.",
    help_format="plaintext",
    version=_version,
    default_parameter=Parameter(negative=(), show_default=False),
)
_COMMANDS: list[App | Callable[..., Exit | None]] = [
    compare.demo,
    compare.compare,
    check.check,
    checkpoint.checkpoint,
    capture_onnx.capture_onnx,
    convert.convert,
    merge.merge,
    diagnose.judge,
    diagnose.inspect,
    nightly.nightly,
    nightly.serve,
    history.baseline,
    writing.report,
    writing.export,
    history.prune,
    queries.runs,
    queries.sql,
    msprobe.app,
    msaccucmp.app,
]
for order, command in enumerate(_COMMANDS):
    if isinstance(command, App):
        command.sort_key = order
        app.command(command)
    else:
        app.command(command, sort_key=order)


def run(arguments: Sequence[str]) -> int:
    try:
        code = _dispatch(arguments)
        sys.stdout.flush()
        return int(code)
    except InputError as error:
        return _complain(str(error), Exit.CANNOT_RUN)
    except KeyboardInterrupt:
        return _complain("Interrupted.", Exit.INTERRUPTED)
    except BrokenPipeError:  # the reader has gone, as after `| head`
        return Exit.BROKEN_PIPE
    except SystemExit as error:
        if isinstance(error.__context__, BrokenPipeError):  # rich would exit with 1, which here means a fault
            return Exit.BROKEN_PIPE
        raise
    except OSError as error:
        return _complain(f"Stopped by an I/O error: {error}. Check the disk and the paths.", Exit.CANNOT_RUN)
    except Exception:
        return _complain(f"{traceback.format_exc()}This is a bug in tensordrift. Please report it.", Exit.BUG)


def main() -> NoReturn:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # clean up as after Ctrl-C
    startup.claim_process()
    streams.prepare()
    code = run(sys.argv[1:])
    streams.finish()
    if startup.is_abandoned():
        os._exit(code)
    gc.freeze()  # a last collection is not worth waiting for
    sys.exit(code)


def _dispatch(arguments: Sequence[str]) -> Exit:
    function, bound = usage.parse(app, arguments)
    code: Exit | None = function(*bound.args, **bound.kwargs)
    lacks_command = function == app.help_print and set(arguments).isdisjoint(app.help_flags)
    return Exit.CANNOT_RUN if lacks_command else code or Exit.PASS


def _complain(message: str, code: Exit) -> Exit:
    with suppress(OSError):
        warn(message)
    return code
