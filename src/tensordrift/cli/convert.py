"""`tensordrift convert`."""

import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from tensordrift import startup
from tensordrift.cli import options
from tensordrift.cli.exits import Exit

if TYPE_CHECKING:
    from tensordrift.reports.conversion import ConversionSummary


def convert(
    source: str,
    /,
    *,
    out: Path,
    layout: str | None = None,
    to: Literal["npy", "bin", "safetensors"] = "npy",
    plugin: list[Path] | None = None,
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
    plugin
        A script, convert_<FROM>_to_<TO>.py, that converts a layout. May be repeated.
    """
    from tensordrift.pipeline.convert.conversion import ConvertRequest

    request = ConvertRequest.checked(source, out, layout, to, plugin, config)
    startup.spare_pandas()
    if direct:
        from tensordrift.pipeline.convert.direct import convert as convert_directly

        return present(convert_directly(request, show_progress=True), as_json)
    from tensordrift.flows.server import prefect_server

    with prefect_server():
        from tensordrift.flows.convert import run_request

        return present(run_request(request), as_json)


def present(summary: "ConversionSummary", as_json: bool = False) -> Exit:
    from tensordrift.reports.console import printable

    if as_json:
        print(json.dumps(summary.as_json()), flush=True)
        for failure in summary.failures:
            print(printable(failure), file=sys.stderr)
    else:
        summary.print()
    return Exit.PASS if summary.is_complete else Exit.INCOMPLETE
