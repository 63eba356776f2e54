"""`tensordrift convert`."""

from pathlib import Path
from typing import Literal

from tensordrift.cli import options
from tensordrift.cli.exits import Exit
from tensordrift.cli.presenting import present_conversion
from tensordrift.cli.running import running


def convert(
    source: str,
    /,
    *,
    out: Path,
    layout: str | None = None,
    to: Literal["npy", "bin", "safetensors"] = "npy",
    plugins: options.Plugins = None,
    config: options.Config = None,
    direct: options.Direct = False,
    as_json: options.Json = False,
) -> Exit:
    """Write every tensor of a dump as a plain file. A second run skips what is done.

    Parameters
    ----------
    source
        A dump or a checkpoint, in any format that we read.
    out
        The folder to write to.
    layout
        For a device's tensors: NCHW, NHWC, FRACTAL_NZ and so on, or stored. Default: the framework's own shape.
    to
        The format of the files. Default: npy.
    plugins
        A script, convert_<FROM>_to_<TO>.py, that converts a layout. May be repeated.
    """
    from tensordrift.pipeline.convert import command
    from tensordrift.pipeline.convert.request import ConvertRequest

    request = ConvertRequest.checked(source, out, layout, to, plugins, config)
    with running("convert", command.convert, request, direct=direct) as summary:
        return present_conversion(summary, as_json)
