"""`tensordrift capture-onnx`."""

from pathlib import Path
from typing import Annotated

from tensordrift.cli import options
from tensordrift.cli.exits import Exit
from tensordrift.errors import InputError
from tensordrift.reports.console import warn

_Local = Annotated[Path, options.Local]


def capture_onnx(model: _Local, /, *, inputs: _Local, out: _Local) -> Exit:
    """Run an ONNX model in ONNX Runtime on the CPU, and write every node's tensors as a dump.

    Parameters
    ----------
    model
        The .onnx file. Its external data lies beside it.
    inputs
        An .npz file with an array for each of the model's inputs, under its name.
    out
        A new or empty folder.
    """
    try:
        from tensordrift.onnx_capture import capturing
    except ModuleNotFoundError as error:
        raise InputError(f"capture-onnx needs {error.name}. Install it: pip install 'tensordrift[onnx]'") from error

    found = capturing.capture_onnx(model, inputs, out)
    print(f"Wrote {found.nodes:,} nodes to {out}.")
    for name, distance in found.optimised.items():
        print(
            f"{name}: the optimised session's is {f'{distance:.2g} off' if distance else 'equal to'} the last node's."
        )
    for text in (*found.notes, *found.problems):
        warn(f"{text[0].upper()}{text[1:]}.")
    return Exit.INCOMPLETE if found.problems else Exit.PASS
