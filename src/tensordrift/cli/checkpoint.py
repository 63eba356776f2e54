"""`tensordrift checkpoint`."""

from pathlib import Path
from typing import TYPE_CHECKING

from tensordrift import startup
from tensordrift.cli import options
from tensordrift.cli.exits import Exit

if TYPE_CHECKING:
    from tensordrift.reports.summary import Summary


def checkpoint(
    target: str,
    golden: str,
    /,
    *,
    aoa: Path | None = None,
    aoa_reverse: bool = False,
    keys_only: bool = False,
    config: options.Config = None,
    name: options.Name = None,
    label: options.Labels = None,
    store: options.Store = None,
    direct: options.Direct = False,
    dask: options.Dask = None,
    as_json: options.Json = False,
) -> Exit:
    """Check the keys and the weights of a checkpoint against another, across frameworks and shardings.

    Parameters
    ----------
    target
        The checkpoint under test, a folder or a file: Paddle's, PyTorch's or safetensors.
    golden
        The trusted checkpoint, in any of those formats.
    aoa
        A file of AOA statements that say how the target's tensors become the golden's.
    aoa_reverse
        The AOA file maps the golden to the target: run it backwards.
    keys_only
        Check keys, shapes and dtypes, and read no values.
    """
    from tensordrift.pipeline.checkpoint import CheckpointRequest, check
    from tensordrift.settings import with_dask

    shared = {"store": store, "config": with_dask(config, dask), "name": name, "labels": options.parse_labels(label)}
    request = CheckpointRequest.checked(target, golden, aoa=aoa, aoa_reverse=aoa_reverse, keys_only=keys_only, **shared)
    startup.spare_pandas()
    if direct:
        return _present(check(request, show_progress=True), as_json)
    from tensordrift.flows.server import prefect_server

    with prefect_server():
        from tensordrift.flows.checkpoint import run_request

        return _present(run_request(request), as_json)


def _present(summary: "Summary", as_json: bool) -> Exit:
    if as_json:
        return options.present(summary, as_json)
    from tensordrift.reports.keys import print_keys

    print_keys(summary)
    return Exit.of(summary.verdict)
